"""Tile-based 3D Gaussian splatting."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperacc.ops.perception.rasterizer.gaussians.rendering import Rendering, render
from hyperacc.ops.perception.rasterizer.gaussians.scene import Camera, Scene


def rasterize_gaussians(
    means: Tensor,
    opacities: Tensor,
    camera: Camera,
    *,
    scales: Tensor | None = None,
    rotations: Tensor | None = None,
    covariances: Tensor | None = None,
    colors: Tensor | None = None,
    harmonics: Tensor | None = None,
    degree: int | None = None,
    background: Tensor | None = None,
    antialiasing: bool = False,
    means2d: Tensor | None = None,
) -> Rendering:
    """Draw N Gaussians with `means` [N, 3] and `opacities` [N] or [N, 1], in at least float32.

    Their shape is `scales` [N, 3] with quaternions `rotations` [N, 4] (w first, of any length), or else
    `covariances` [N, 6] (xx, xy, xz, yy, yz, zz). Their colour is `colors` [N, 3], or else spherical
    `harmonics` [N, K, 3] up to `degree`, which defaults to all that K holds and is at most 3.

    `means2d` [N, 2] or [N, 3] is never read. It receives the gradient of the centres on a screen that spans
    -1 to 1. A Gaussian is left out, with zero gradients, if its depth is 0.2 or less, it is off the screen,
    or its mean, shape or opacity is not finite.
    """
    scene = Scene(means, opacities, scales, rotations, covariances, colors, harmonics, background, means2d)
    if degree is None:
        stored = harmonics.shape[1] if harmonics is not None and harmonics.dim() > 1 else 1
        degree = math.isqrt(max(stored, 1)) - 1
    scene = scene.checked(camera, degree)
    if scene.rotations is not None:
        lengths = scene.rotations.detach().norm(dim=1, keepdim=True)
        unit = F.normalize(torch.where(lengths.isfinite(), scene.rotations, torch.nan), dim=1)
        scene = scene._replace(rotations=unit)
    return render(scene, camera, degree, antialiasing)
