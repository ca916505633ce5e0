"""The arguments that the C++ and Triton kernels have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from hyperacc.ops.perception.rasterizer.gaussians.harmonics.reference import table


def inputs(coefficients: Tensor, means: Tensor, eye: Tensor, visible: Tensor, degree: int) -> tuple[Any, ...]:
    tensors = (t.contiguous() for t in (coefficients, means, eye, visible))
    return *tensors, table(means.device), *coefficients.shape[:2], degree


def backward(kernel: Callable[..., None], grad: Tensor, stash: Any, needs: Any, *arguments: Any) -> Any:
    to_coefficients, to_means = (t.new_empty(t.shape) for t in arguments[:2])
    kernel(grad.contiguous(), stash[0].contiguous(), to_coefficients, to_means, *inputs(*arguments))
    return to_coefficients, to_means, -to_means.sum(0) if needs[2] else None
