"""Soft rasterization of polygons, as in BoundaryFormer and MapVR."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from hyperacc.ops.core.operator import Operator

MODES = ("boundary", "mask", "hard_mask")

operator = Operator(
    "soft_polygon",
    __name__,
    "Tensor vertices, int width, int height, float tau, int mode, bool upstream",
    stash=2,
    dtypes=(torch.float32,),
    gathers=True,
    opaque=True,
)


def check(vertices: Tensor, width: int, height: int, inv_smoothness: float) -> None:
    if not vertices.is_floating_point() or vertices.dim() != 3 or vertices.shape[2] != 2:
        raise ValueError(
            "vertices must be floating-point of shape [polygons, vertices, 2], "
            f"got {vertices.dtype}{list(vertices.shape)}"
        )
    if any(size < 0 or size != int(size) for size in (width, height)):
        raise ValueError(f"width and height must be whole numbers of pixels, got {width} and {height}")
    if not 0 < inv_smoothness < math.inf:
        raise ValueError(f"inv_smoothness must be positive and finite, got {inv_smoothness}")


def soft_polygon(
    vertices: Tensor,
    width: int,
    height: int,
    inv_smoothness: float = 1.0,
    mode: str = "boundary",
    *,
    upstream_gradient: bool = False,
) -> Tensor:
    """Draw closed polygons [B, V, 2], in pixels (x, y), as images [B, height, width] of at least float32.

    With D the squared distance to the outline, and s = 1 inside and -1 outside, `boundary` is
    exp(-D / inv_smoothness), `mask` is sigmoid(s D / inv_smoothness) and `hard_mask` is s. An edge with an
    end that is not finite is nobody's nearest.

    The gradient is the derivative. With `upstream_gradient` it is that of `native_rasterizer`, which uses
    the mask's formula in every mode.
    """
    check(vertices, width, height, inv_smoothness)
    if mode not in MODES:
        raise ValueError(f"mode must be one of {MODES}, got {mode!r}")
    vertices = vertices.to(torch.promote_types(vertices.dtype, torch.float32))
    draw = operator if width and height else operator.module("reference").forward
    return draw(
        vertices, int(width), int(height), float(inv_smoothness), MODES.index(mode), upstream_gradient
    )
