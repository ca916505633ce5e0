"""Binds csrc/perception/gaussian_project.cpp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hyperacc.hardware.native import Kernel, struct

_forward = Kernel("ha_gaussian_project_forward", "pppiiiffi")
_backward = Kernel("ha_gaussian_project_backward", "ppppiiiffi")


def _pointers(tensors: Sequence[Tensor | None]) -> Any:
    return struct(*(0 if t is None else t.data_ptr() for t in tensors))


def forward(outputs: Sequence[Tensor], *arguments: Any) -> None:
    inputs = [t if t is None else t.contiguous() for t in arguments[:7]]
    _forward(*outputs, _pointers(inputs), len(outputs[0]), *arguments[7:])


def backward(grad: Tensor, stash: Any, needs: Any, *arguments: Any) -> Any:
    inputs = [t if t is None else t.contiguous() for t in arguments[:7]]
    results = [t if t is None else t.new_empty(t.shape) for t in inputs[:5]]
    visible = stash[0].contiguous()
    _backward(grad.contiguous(), visible, _pointers(results), _pointers(inputs), len(grad), *arguments[7:])
    return results
