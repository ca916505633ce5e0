"""The colour of each Gaussian as the camera sees it, from spherical harmonics."""

from __future__ import annotations

import torch
from torch import Tensor

from hyperacc.ops.operator import Operator

_operator = Operator(
    "gaussian_harmonics",
    __name__,
    "Tensor coefficients, Tensor means, Tensor eye, Tensor visible, int degree",
    stash=1,
    dtypes=(torch.float32,),
    gathers=True,
)


def shade(coefficients: Tensor, means: Tensor, eye: Tensor, visible: Tensor, degree: int) -> Tensor:
    """[N, 3]: the harmonics' sum plus a half, and at least zero. Zero where not `visible`."""
    if not 0 <= degree <= 3:
        raise ValueError(f"the degree of the harmonics must be 0 to 3, got {degree}")
    if coefficients.shape[1] < (degree + 1) ** 2:
        raise ValueError(
            f"harmonics of degree {degree} need {(degree + 1) ** 2} coefficients, got {coefficients.shape[1]}"
        )
    return _operator(coefficients, means, eye, visible, degree)
