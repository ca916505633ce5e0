"""Binds csrc/perception/gaussian_blend.cpp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hyperacc.hardware.native import Kernel, struct
from hyperacc.ops.core.types import Grads, Needs, Tensors

_BAD_LISTS = "the tiles' lists disagree with the splats"
_forward = Kernel("ha_gaussian_blend_forward", _BAD_LISTS)
_backward = Kernel("ha_gaussian_blend_backward", _BAD_LISTS)


def _run(kernel: Kernel, tensors: Tensors, arguments: Sequence[Any]) -> None:
    splats, colors, offsets, ids, width, height = arguments
    inputs = [t.contiguous() for t in (splats, colors, offsets, ids)]
    kernel(struct(*(t.data_ptr() for t in inputs), len(splats), len(ids), width, height), *tensors)


def forward(outputs: Tensors, *arguments: Any) -> None:
    _run(_forward, outputs, arguments)


def backward(grad: Tensor, stash: Tensors, needs: Needs, *arguments: Any) -> Grads:
    splats, colors, offsets, ids, _, _ = arguments
    scratch = grad.new_empty((len(ids), 10)), offsets.new_empty(len(offsets))  # `sums` and `taken`
    results = splats.new_zeros(splats.shape), colors.new_zeros(colors.shape)
    _run(_backward, [*(t.contiguous() for t in (grad, *stash)), *scratch, *results], arguments)
    return results
