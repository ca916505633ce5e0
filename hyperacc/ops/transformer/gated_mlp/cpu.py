"""Binds csrc/transformer/gated_mlp.cpp. Without `up` it computes the activation alone."""

from __future__ import annotations

from torch import Tensor

from hyperacc.hardware.native import Kernel
from hyperacc.ops.core.layout import as_rows
from hyperacc.ops.core.types import Grads, Needs, Tensors

_forward = Kernel("ha_activation_forward")
_backward = Kernel("ha_activation_backward")


def operands(gate: Tensor, up: Tensor | None) -> tuple[tuple[Tensor, Tensor | None], tuple[int, ...]]:
    """The two inputs as rows, and their rows, width and row strides."""
    if up is None:
        (x,) = as_rows(gate)
        return (x, None), (*x.shape, x.stride(0), 0)
    x, other = as_rows(gate, up)
    return (x, other), (*x.shape, x.stride(0), other.stride(0))


def forward(outputs: Tensors, gate: Tensor, up: Tensor | None, gelu: bool) -> None:
    inputs, sizes = operands(gate, up)
    _forward(*inputs, outputs[0], *sizes, gelu, gate.dtype)


def backward(
    grad: Tensor, stash: Tensors, needs: Needs, gate: Tensor, up: Tensor | None, gelu: bool
) -> Grads:
    inputs, sizes = operands(gate, up)
    results = gate.new_empty(gate.shape), None if up is None else up.new_empty(up.shape)
    _backward(grad.contiguous(), *inputs, *results, *sizes, gelu, gate.dtype)
    return results
