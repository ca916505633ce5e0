"""Tile-based 3D Gaussian splatting: project, colour, list by tile, blend."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperacc.ops.gaussians import tiles
from hyperacc.ops.gaussians.blend import blend
from hyperacc.ops.gaussians.camera import Camera
from hyperacc.ops.gaussians.harmonics import shade
from hyperacc.ops.gaussians.project import project
from hyperacc.ops.gaussians.scene import Scene
from hyperacc.ops.gaussians.splats import RADIUS


class Rendering(NamedTuple):
    #: [3, H, W]
    image: Tensor
    #: int32 [N], in pixels. Zero for a Gaussian that is not drawn.
    radii: Tensor
    #: [1, H, W]: 1 / depth, blended like a colour over a background of zero.
    inverse_depth: Tensor
    #: [1, H, W]: how much of the background shows.
    transmittance: Tensor


class _Tap(torch.autograd.Function):
    """Passes the splats on, and gives `means2d` the gradient of their centres in clip space."""

    @staticmethod
    def forward(splats: Tensor, means2d: Tensor, width: int, height: int) -> Tensor:
        return splats.view_as(splats)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, means2d, ctx.width, ctx.height = inputs
        ctx.spare = means2d.shape[1] - 2

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        centers = torch.stack([grad[:, 0] * (ctx.width / 2), grad[:, 1] * (ctx.height / 2)], 1)
        return grad, F.pad(centers, (0, ctx.spare)), None, None


def render(scene: Scene, camera: Camera, degree: int | None, antialiasing: bool) -> Rendering:
    """`rasterize_gaussians` for a checked scene, with the quaternions taken as they are."""
    if torch.compiler.is_compiling():
        # The lists' lengths depend on the data, so no graph can hold them.
        return torch.compiler.disable(render)(scene, camera, degree, antialiasing)
    means, size = scene.means, (int(camera.width), int(camera.height))
    view, projection, position = (t.to(means) for t in (camera.view, camera.projection, camera.position))
    with torch.autocast(means.device.type, enabled=False):
        shapes = scene.scales, scene.rotations, scene.covariances
        lens = *size, float(camera.tan_x), float(camera.tan_y), bool(antialiasing)
        splats = project(means, scene.opacities, *shapes, view, projection, *lens)
        radii = splats.detach()[:, RADIUS].int()
        colors = scene.colors
        if scene.harmonics is not None:
            degree = math.isqrt(scene.harmonics.shape[1]) - 1 if degree is None else int(degree)
            colors = shade(scene.harmonics, means, position, radii > 0, degree)
        if scene.means2d is not None and scene.means2d.requires_grad:
            splats = _Tap.apply(splats, scene.means2d, *size)
        image, inverse_depth, light = blend(splats, colors, *tiles.lists(splats, *size), *size).split([3, 1, 1])
        # Views of one tensor could not be changed in place.
        behind = scene.background
        image = image.clone() if behind is None else image.addcmul(light, behind[:, None, None])
        return Rendering(image, radii, inverse_depth.clone(), light.clone())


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

    `means2d` [N, 2 or more] is never read. It receives the gradient of the centres on a screen that spans
    -1 to 1. A Gaussian is left out, with zero gradients, if its depth is 0.2 or less, it is off the screen,
    or its mean, shape or opacity is not finite.
    """
    scene = Scene(means, opacities, scales, rotations, covariances, colors, harmonics, background, means2d)
    scene = scene.checked(camera)
    if scene.rotations is not None:
        lengths = scene.rotations.detach().norm(dim=1, keepdim=True)
        unit = F.normalize(torch.where(lengths.isfinite(), scene.rotations, torch.nan), dim=1)
        scene = scene._replace(rotations=unit)
    return render(scene, camera, degree, antialiasing)
