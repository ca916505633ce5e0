"""Adds up each token's results from its experts, in a fixed order and without atomics."""

import torch
from torch import Tensor

from hyperacc.hardware.native import Kernel
from hyperacc.ops.core.arguments import widened
from hyperacc.ops.core.operator import Grads, Kernels, Needs, Operator, Tensors


def reference(rows: Tensor, weights: Tensor | None, positions: Tensor, count: Tensor) -> Tensor:
    """`positions` [tokens, choices] names each row once. Rows from `count` on may hold anything."""
    chosen = widened(rows[positions])
    chosen = torch.where((positions < count)[..., None], chosen, 0)
    return (chosen if weights is None else chosen * weights[..., None]).sum(1).to(rows.dtype)


def allocate(rows: Tensor, weights: Tensor | None, positions: Tensor, count: Tensor) -> tuple[Tensor]:
    return (rows.new_empty((positions.shape[0], rows.shape[1])),)


_forward_kernel = Kernel("ha_combine_forward")
_backward_kernel = Kernel("ha_combine_backward")


def _routing(weights: Tensor | None, positions: Tensor, count: Tensor) -> tuple[Tensor | None, Tensor, int]:
    return None if weights is None else weights.float().contiguous(), positions.contiguous(), int(count)


def _cpu_forward(
    outputs: Tensors, rows: Tensor, weights: Tensor | None, positions: Tensor, count: Tensor
) -> None:
    sizes = *positions.shape, rows.shape[1]
    _forward_kernel(rows.contiguous(), *_routing(weights, positions, count), outputs[0], *sizes, rows.dtype)


def _cpu_backward(
    grad: Tensor,
    stash: Tensors,
    needs: Needs,
    rows: Tensor,
    weights: Tensor | None,
    positions: Tensor,
    count: Tensor,
) -> Grads:
    drows = rows.new_empty(rows.shape)
    dweights = rows.new_empty(positions.shape, dtype=torch.float32) if needs[1] else None
    inputs = grad.contiguous(), rows.contiguous(), *_routing(weights, positions, count)
    _backward_kernel(*inputs, drows, dweights, *positions.shape, rows.shape[1], rows.dtype)
    return drows, None if dweights is None or weights is None else dweights.to(weights.dtype)


#: Binds csrc/transformer/experts.cpp.
cpu = Kernels(_cpu_forward, _cpu_backward)
combine = Operator("expert_combine", reference, allocate, cpu)
