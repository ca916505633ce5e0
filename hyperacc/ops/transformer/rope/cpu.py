"""Binds csrc/transformer/rope.cpp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hyperacc.hardware import native
from hyperacc.ops.transformer.rope.reference import geometry

_kernel = native.Kernel("ha_rope", "pppppiii")


def forward(
    outputs: Sequence[Tensor],
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    transposed: bool = False,
) -> None:
    inputs, sizes = geometry(x, cos.float(), sin.float())
    _kernel(*inputs, outputs[0], native.struct(*sizes), interleaved, transposed, x.dtype)


def backward(
    grad: Tensor, stash: Any, needs: Any, _: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> Any:
    forward(results := [grad.new_empty(grad.shape)], grad, cos, sin, interleaved, transposed=True)
    return results
