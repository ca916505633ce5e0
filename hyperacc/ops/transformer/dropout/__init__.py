"""Dropout without a stored mask."""

import torch
from torch import Tensor

from hyperacc.hardware.backends import is_plain
from hyperacc.hardware.native import Kernel
from hyperacc.ops.core import layout
from hyperacc.ops.core.arguments import widened
from hyperacc.ops.core.operator import Grads, Kernels, Needs, Operator, Tensors, like_input

__all__ = ["dropout", "dropout_add"]

_LOW = 0xFFFFFFFF


def threshold(p: float) -> int:
    return min(round(p * 2**31), 2**31 - 1)


def reference(x: Tensor, residual: Tensor | None, seed: Tensor, p: float) -> Tensor:
    """A value's hash multiplies its index three times, with the constants of Chris Wellons' `triple32`.

    Half of the 64-bit seed enters at the start and half in the middle: with the first alone, the masks of two
    seeds would be the same sequence in another order.
    """
    index = torch.arange(x.numel(), device=x.device).view(x.shape)
    h = (((index ^ seed) & _LOW) * 0xED5AD4BB) & _LOW
    h = (((h ^ (h >> 16)) + (seed >> 32) + (index >> 32)) * 0xAC4C1B51) & _LOW
    hashed = ((h ^ (h >> 15)) * 0x31848BAB) & _LOW
    wide = widened(x)
    dropped = wide * (hashed >> 1 >= threshold(p)) * (1 / (1 - p))
    return (dropped if residual is None else dropped + residual).to(x.dtype)


_kernel = Kernel("ha_dropout")


def _cpu_forward(outputs: Tensors, x: Tensor, residual: Tensor | None, seed: Tensor, p: float) -> None:
    added = None if residual is None else residual.contiguous()
    _kernel(x.contiguous(), added, outputs[0], seed, x.numel(), threshold(p), 1 / (1 - p), x.dtype)


def _cpu_backward(
    grad: Tensor, stash: Tensors, needs: Needs, x: Tensor, residual: None, seed: Tensor, p: float
) -> Grads:
    results = [grad.new_empty(grad.shape)]
    _cpu_forward(results, grad, None, seed, p)
    return results


#: Binds csrc/transformer/dropout.cpp.
cpu = Kernels(_cpu_forward, _cpu_backward)
_operator = Operator("dropout", reference, like_input, cpu, linear=True, residual=True)


def draw_seed(device: torch.device) -> Tensor:
    """From the device's generator, so that `manual_seed` and activation checkpointing replay the mask."""
    return torch.randint(2**63 - 1, (), device=device)


def seeded(x: Tensor, residual: Tensor | None, seed: Tensor, p: float) -> Tensor:
    if residual is not None and (residual.shape, residual.dtype) == (x.shape, x.dtype):
        return layout.elementwise(lambda a, b: _operator(a, b, seed, p), x, residual)
    dropped = layout.elementwise(lambda a: _operator(a, None, seed, p), x)
    return dropped if residual is None else dropped + residual


def _dropout(x: Tensor, residual: Tensor | None, p: float, training: bool) -> Tensor:
    if not 0 <= p <= 1:
        raise ValueError(f"p must be between 0 and 1, got {p}")
    if training and 0 < p < 1 and not torch.compiler.is_compiling() and is_plain((x, residual)):
        if not x.is_floating_point():
            raise ValueError(f"x must be floating-point, got {x.dtype}")
        return seeded(x, residual, draw_seed(x.device), float(p))
    dropped = torch.dropout(x, p, training)
    return dropped if residual is None else dropped + residual


def dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """A fused `F.dropout`: zeroes each value of `x` with probability `p`, and divides the rest by `1 - p`.

    Returns a tensor like `x`, with the values unchanged unless `training`. The mask differs from torch's for
    the same seed, and does not depend on the number of threads.
    """
    return _dropout(x, None, p, training)


def dropout_add(x: Tensor, residual: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """Returns `dropout(x, p, training) + residual`, computed in one pass over memory."""
    return _dropout(x, residual, p, training)
