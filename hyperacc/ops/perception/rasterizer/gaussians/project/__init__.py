"""Projects 3D Gaussians into splats."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hyperacc.ops.core.operator import Operator

_operator = Operator(
    "gaussian_project",
    __name__,
    "Tensor means, Tensor opacities, Tensor? scales, Tensor? rotations, Tensor? covariances, Tensor view, "
    "Tensor projection, int width, int height, float tan_x, float tan_y, bool antialias",
    stash=1,
    dtypes=(torch.float32,),
    gathers=True,
)


def project(*arguments: Any) -> Tensor:
    """Only the reference has gradients for the camera's matrices."""
    learns_camera = torch.is_grad_enabled() and any(matrix.requires_grad for matrix in arguments[5:7])
    return (_operator.module("reference").forward if learns_camera else _operator)(*arguments)
