"""Binds csrc/perception/gaussian_project.cpp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hyperacc.hardware.native import Kernel, Struct, struct
from hyperacc.ops.core.types import Grads, Needs, Tensors

_forward = Kernel("ha_gaussian_project_forward")
_backward = Kernel("ha_gaussian_project_backward")


def _pointers(tensors: Sequence[Tensor | None]) -> Struct:
    return struct(*(0 if t is None else t.data_ptr() for t in tensors))


def _split(arguments: Sequence[Any]) -> tuple[list[Tensor | None], Sequence[float]]:
    """The seven tensors of the kernels' `Inputs`, made contiguous, and the camera's settings."""
    return [t if t is None else t.contiguous() for t in arguments[:7]], arguments[7:]


def forward(outputs: Tensors, *arguments: Any) -> None:
    inputs, settings = _split(arguments)
    _forward(*outputs, _pointers(inputs), len(outputs[0]), *settings)


def backward(grad: Tensor, stash: Tensors, needs: Needs, *arguments: Any) -> Grads:
    inputs, settings = _split(arguments)
    grads = [t if t is None else t.new_empty(t.shape) for t in inputs[:-2]]  # not of the camera's matrices
    grad, visible = grad.contiguous(), stash[0].contiguous()
    _backward(grad, visible, _pointers(grads), _pointers(inputs), len(grad), *settings)
    return grads
