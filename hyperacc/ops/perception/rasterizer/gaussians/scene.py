"""The tensors of one rendering, and the checks that let the kernels trust their shapes."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperacc.ops.perception.rasterizer.gaussians.camera import Camera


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
        raise ValueError(
            f"{name} must be floating-point of shape [{', '.join(map(str, shape))}], "
            f"got {tensor.dtype}{list(tensor.shape)}"
        )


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
        _expect("opacities", self.opacities, count, *[1] * (self.opacities.dim() > 1))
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
        cast: list[Any] = [None if tensor is None else tensor.to(device, dtype) for tensor in flat]
        return Scene(*cast)
