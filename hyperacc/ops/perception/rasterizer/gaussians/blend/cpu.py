"""Binds csrc/perception/gaussian_blend.cpp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hyperacc.hardware.native import Kernel, struct

_BAD_LISTS = "the tiles' lists disagree with the splats"
_forward = Kernel("ha_gaussian_blend_forward", "pppp", _BAD_LISTS)
_backward = Kernel("ha_gaussian_blend_backward", "pppppppp", _BAD_LISTS)


def _run(kernel: Kernel, tensors: Sequence[Tensor], arguments: Sequence[Any]) -> None:
    inputs = [t.contiguous() for t in arguments[:4]]
    kernel(struct(*(t.data_ptr() for t in inputs), len(inputs[0]), len(inputs[3]), *arguments[4:]), *tensors)


def forward(outputs: Sequence[Tensor], *arguments: Any) -> None:
    _run(_forward, outputs, arguments)


def backward(grad: Tensor, stash: Any, needs: Any, *arguments: Any) -> Any:
    splats, colors, offsets, ids = arguments[:4]
    scratch = grad.new_empty((len(ids), 10)), offsets.new_empty(len(offsets))
    results = splats.new_zeros(splats.shape), colors.new_zeros(colors.shape)
    _run(_backward, [*(t.contiguous() for t in (grad, *stash)), *scratch, *results], arguments)
    return results
