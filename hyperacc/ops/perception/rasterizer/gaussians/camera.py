"""The camera that Gaussians are drawn through."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Camera:
    """Looks along +z, with x to the right and y down. Its matrices multiply column vectors."""

    width: int
    height: int
    #: The tangents of half the field of view.
    tan_x: float
    tan_y: float
    #: [4, 4], from the world to the camera's frame.
    view: Tensor
    #: [4, 4], from the world to clip space, where the image spans -1 to 1. The third row is not used.
    projection: Tensor
    #: [3], where the camera stands in the world.
    position: Tensor

    def __post_init__(self) -> None:
        if any(size < 1 or size != int(size) for size in (self.width, self.height)):
            raise ValueError(
                f"the image must be at least 1 x 1 whole pixels, got {self.width} x {self.height}"
            )
        if not (0 < self.tan_x < math.inf and 0 < self.tan_y < math.inf):
            raise ValueError(
                f"the field of view's tangents must be positive and finite, got {self.tan_x} and {self.tan_y}"
            )

    @classmethod
    def pinhole(
        cls,
        view: Tensor,
        width: int,
        height: int,
        focal: float | tuple[float, float],
        center: tuple[float, float] | None = None,
    ) -> Camera:
        """From focal lengths and a principal point in pixels. The first pixel's middle is at (0.5, 0.5)."""
        fx, fy = focal if isinstance(focal, tuple | list) else (focal, focal)
        if view.shape != (4, 4) or not view.is_floating_point():
            raise ValueError(
                f"view must be floating-point of shape [4, 4], got {view.dtype}{list(view.shape)}"
            )
        if not (fx > 0 and fy > 0):
            raise ValueError(f"focal must be positive, got {focal}")
        cx, cy = center or (width / 2, height / 2)
        x, y, z = view[:3]
        rows = 2 * (fx * x + cx * z) / width - z, 2 * (fy * y + cy * z) / height - z, z, z
        position = torch.linalg.inv(view)[:3, 3]
        return cls(width, height, width / (2 * fx), height / (2 * fy), view, torch.stack(rows), position)
