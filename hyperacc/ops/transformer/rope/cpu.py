"""Binds csrc/transformer/rope.cpp."""

from __future__ import annotations

from torch import Tensor

from hyperacc.hardware import native
from hyperacc.ops.core.types import Grads, Needs, Tensors
from hyperacc.ops.transformer.rope.reference import geometry

_kernel = native.Kernel("ha_rope")


def forward(
    outputs: Tensors, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, transposed: bool = False
) -> None:
    inputs, sizes = geometry(x, cos.float(), sin.float())
    _kernel(*inputs, outputs[0], native.struct(*sizes), interleaved, transposed, x.dtype)


def backward(
    grad: Tensor, stash: Tensors, needs: Needs, _: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> Grads:
    results = [grad.new_empty(grad.shape)]
    forward(results, grad, cos, sin, interleaved, transposed=True)
    return results
