"""Binds csrc/perception/gaussian_harmonics.cpp."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from hyperacc.hardware.native import Argument, Kernel
from hyperacc.ops.core.types import Grads, Needs, Tensors
from hyperacc.ops.perception.rasterizer.gaussians.harmonics.reference import table

_forward = Kernel("ha_gaussian_harmonics_forward")
_backward = Kernel("ha_gaussian_harmonics_backward")


def operands(
    coefficients: Tensor, means: Tensor, eye: Tensor, visible: Tensor, degree: int
) -> list[Argument]:
    tensors = (t.contiguous() for t in (coefficients, means, eye, visible))
    return [*tensors, table(means.device), *coefficients.shape[:2], degree]


def forward(outputs: Tensors, *arguments: Any) -> None:
    _forward(*outputs, *operands(*arguments))


def backward(grad: Tensor, stash: Tensors, needs: Needs, *arguments: Any) -> Grads:
    d_coefficients, d_means = (t.new_empty(t.shape) for t in arguments[:2])
    _backward(grad.contiguous(), stash[0].contiguous(), d_coefficients, d_means, *operands(*arguments))
    return d_coefficients, d_means, -d_means.sum(0) if needs[2] else None
