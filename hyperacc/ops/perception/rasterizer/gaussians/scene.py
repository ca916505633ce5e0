"""The camera and the tensors of one rendering, and the checks that let the kernels trust their shapes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperacc.ops.core.arguments import described, sent_to


@dataclass(frozen=True, eq=False)
class Camera:
    """The camera of `rasterize_gaussians`. `Camera.pinhole` is the easy way to make one.

    It looks along +z, with x to the right and y down. Its matrices multiply column vectors.

    - `width`, `height`: the image's size in pixels.
    - `tan_x`, `tan_y`: the tangents of half the horizontal and half the vertical field of view.
    - `view`: `[4, 4]`, from world coordinates to the camera's frame.
    - `projection`: `[4, 4]`, from world coordinates to clip space, where the image spans -1 to 1. The third
      row is not used.
    - `position`: `[3]`, the camera's position in the world.
    """

    width: int
    height: int
    tan_x: float
    tan_y: float
    view: Tensor
    projection: Tensor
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
        """Returns the `Camera` with these intrinsics.

        - `view`: `[4, 4]`, from world coordinates to the camera's frame.
        - `width`, `height`: the image's size in pixels.
        - `focal`: the focal length in pixels, as one number or as `(fx, fy)`.
        - `center`: the principal point `(cx, cy)` in pixels, by default the middle of the image. The middle
          of the first pixel is at (0.5, 0.5).
        """
        fx, fy = focal if isinstance(focal, tuple | list) else (focal, focal)
        if view.shape != (4, 4) or not view.is_floating_point():
            raise ValueError(f"view must be floating-point of shape [4, 4], got {described(view)}")
        if not (fx > 0 and fy > 0):
            raise ValueError(f"focal must be positive, got {focal}")
        cx, cy = center or (width / 2, height / 2)
        x, y, z = view[:3]
        rows = 2 * (fx * x + cx * z) / width - z, 2 * (fy * y + cy * z) / height - z, z, z
        position = torch.linalg.inv(view)[:3, 3]
        return cls(width, height, width / (2 * fx), height / (2 * fy), view, torch.stack(rows), position)


def _expect(name: str, tensor: Tensor | None, *shape: int | str) -> None:
    """A name in `shape` stands for any size."""
    if tensor is None:
        return
    sizes = zip(tensor.shape, shape, strict=False)
    if (
        not tensor.is_floating_point()
        or tensor.dim() != len(shape)
        or any(got != want for got, want in sizes if not isinstance(want, str))
    ):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} must be floating-point of shape [{wanted}], got {described(tensor)}")


def _expect_degree(degree: int, stored: int) -> None:
    if degree not in range(4):
        raise ValueError(f"the degree of the harmonics must be 0 to 3, got {degree}")
    if stored < (degree + 1) ** 2:
        raise ValueError(f"harmonics of degree {degree} need {(degree + 1) ** 2} coefficients, got {stored}")


class Scene(NamedTuple):
    means: Tensor
    opacities: Tensor
    scales: Tensor | None
    rotations: Tensor | None
    covariances: Tensor | None
    colors: Tensor | None
    harmonics: Tensor | None
    background: Tensor | None
    means2d: Tensor | None

    def checked(self, camera: Camera, degree: int) -> Scene:
        """In one dtype of at least float32, with opacities [N]."""
        if (self.colors is None) == (self.harmonics is None):
            raise ValueError("give exactly one of colors and spherical harmonics")
        if not (self.scales is None) == (self.rotations is None) == (self.covariances is not None):
            raise ValueError("give either both scales and rotations, or covariances")
        _expect("means", self.means, "N", 3)
        count, device = len(self.means), self.means.device
        _expect("opacities", self.opacities, *((count, 1) if self.opacities.dim() > 1 else (count,)))
        _expect("scales", self.scales, count, 3)
        _expect("rotations", self.rotations, count, 4)
        _expect("covariances", self.covariances, count, 6)
        _expect("colors", self.colors, count, 3)
        _expect("harmonics", self.harmonics, count, "K", 3)
        if self.harmonics is not None:
            _expect_degree(degree, self.harmonics.shape[1])
        _expect("background", self.background, 3)
        _expect("the camera's view", camera.view, 4, 4)
        _expect("the camera's projection", camera.projection, 4, 4)
        _expect("the camera's position", camera.position, 3)
        if self.means2d is not None and self.means2d.requires_grad:
            _expect("means2d", self.means2d, count, 2 if self.means2d.shape[1:] == (2,) else 3)
        for name, tensor in zip(self._fields, self, strict=True):
            if tensor is not None and tensor.device != device and name != "background":
                raise ValueError(f"{name} is on {tensor.device}, but means is on {device}")
        dtype = torch.promote_types(self.means.dtype, torch.float32)
        flat = self._replace(opacities=self.opacities.flatten())
        cast: list[Any] = [None if tensor is None else sent_to(tensor, device, dtype) for tensor in flat]
        return Scene(*cast)
