"""Tile-based 3D Gaussian splatting, in four stages: project, colour, list by tile, blend."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperacc.ops.core.arguments import sent_to
from hyperacc.ops.perception.rasterizer.gaussians import blend, harmonics, project, tiles
from hyperacc.ops.perception.rasterizer.gaussians.blend import reference as plain_blend
from hyperacc.ops.perception.rasterizer.gaussians.harmonics import reference as plain_harmonics
from hyperacc.ops.perception.rasterizer.gaussians.project import reference as plain_project
from hyperacc.ops.perception.rasterizer.gaussians.scene import Camera, Scene
from hyperacc.ops.perception.rasterizer.gaussians.splats import RADIUS


class Stages(NamedTuple):
    project: Callable[..., Tensor]
    shade: Callable[..., Tensor]
    lists: Callable[..., tuple[Tensor, Tensor]]
    blend: Callable[..., Tensor]


KERNELS = Stages(project.project, harmonics.shade, tiles.lists, blend.blend)
REFERENCES = Stages(plain_project, plain_harmonics, tiles.by_sorting, plain_blend)


class Rendering(NamedTuple):
    """What `rasterize_gaussians` returns for N Gaussians and an image of H by W pixels.

    - `image`: `[3, H, W]`.
    - `radii`: int32 `[N]`, each Gaussian's radius in pixels. Zero for one that is not drawn.
    - `inverse_depth`: `[1, H, W]`, 1 / depth, blended like a colour over a background of zero.
    - `transmittance`: `[1, H, W]`, the share of the background that shows through.
    """

    image: Tensor
    radii: Tensor
    inverse_depth: Tensor
    transmittance: Tensor


class _CenterGradients(torch.autograd.Function):
    """Passes the splats on, and gives `means2d` the gradient of their centres in clip space."""

    @staticmethod
    def forward(splats: Tensor, means2d: Tensor, width: int, height: int) -> Tensor:
        return splats.view_as(splats)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, means2d, ctx.width, ctx.height = inputs
        ctx.spare = means2d.shape[1] - 2

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        centers = torch.stack([grad[:, 0] * (ctx.width / 2), grad[:, 1] * (ctx.height / 2)], 1)
        return grad, F.pad(centers, (0, ctx.spare)), None, None


def to_splats(scene: Scene, camera: Camera, antialiasing: bool, stages: Stages = KERNELS) -> Tensor:
    shapes = scene.scales, scene.rotations, scene.covariances
    matrices = (sent_to(m, scene.means.device, scene.means.dtype) for m in (camera.view, camera.projection))
    lens = int(camera.width), int(camera.height), float(camera.tan_x), float(camera.tan_y)
    return stages.project(scene.means, scene.opacities, *shapes, *matrices, *lens, bool(antialiasing))


def render(
    scene: Scene, camera: Camera, degree: int, antialiasing: bool, stages: Stages = KERNELS
) -> Rendering:
    """`rasterize_gaussians` for a checked scene, with the quaternions taken as they are."""
    if torch.compiler.is_compiling():
        # The lists' lengths depend on the data, so no graph can hold them.
        return torch.compiler.disable(render)(scene, camera, degree, antialiasing, stages)
    means, colors, size = scene.means, scene.colors, (int(camera.width), int(camera.height))
    with torch.autocast(means.device.type, enabled=False):
        splats = to_splats(scene, camera, antialiasing, stages)
        radii = splats.detach()[:, RADIUS].int()
        if colors is None:
            eye = sent_to(camera.position, means.device, means.dtype)
            colors = stages.shade(scene.harmonics, means, eye, radii > 0, int(degree))
        if scene.means2d is not None and scene.means2d.requires_grad:
            splats = _CenterGradients.apply(splats, scene.means2d, *size)
        planes = stages.blend(splats, colors, *stages.lists(splats.detach(), *size), *size)
        image, inverse_depth, light = planes.split([3, 1, 1])
        # Copies, because the results of a split cannot be changed in place.
        image = (
            image.clone()
            if scene.background is None
            else image.addcmul(light, scene.background[:, None, None])
        )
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
    """Differentiable 3D Gaussian splatting: renders N Gaussians as `camera` sees them.

    - `means`: `[N, 3]`, the centres.
    - `opacities`: `[N]` or `[N, 1]`.
    - `scales`, `rotations`: `[N, 3]`, and quaternions `[N, 4]` with w first, which need not be normalized.
    - `covariances`: `[N, 6]` as xx, xy, xz, yy, yz, zz. Give these or else `scales` and `rotations`.
    - `colors`: `[N, 3]`. Give these or else `harmonics`.
    - `harmonics`, `degree`: spherical harmonics `[N, K, 3]`, and the highest degree to use. That is at most
      3, and by default the highest that K coefficients hold.
    - `background`: `[3]`, by default black.
    - `antialiasing`: lower each opacity to make up for the blur that is added on the screen.
    - `means2d`: `[N, 2]` or `[N, 3]`. Its values are never read. It receives the gradient of the projected
      centres, on a screen that spans -1 to 1.

    Returns a `Rendering` in at least float32. A Gaussian is left out, with zero gradients, if its depth is
    0.2 or less, if it is off the screen, or if its mean, shape or opacity is not finite.
    """
    scene = Scene(means, opacities, scales, rotations, covariances, colors, harmonics, background, means2d)
    if degree is None:
        stored = harmonics.shape[1] if harmonics is not None and harmonics.dim() > 1 else 1
        degree = math.isqrt(max(stored, 1)) - 1
    scene = scene.checked(camera, degree)
    if scene.rotations is not None:
        lengths = scene.rotations.detach().norm(dim=1, keepdim=True)
        unit = F.normalize(torch.where(lengths.isfinite(), scene.rotations, torch.nan), dim=1)
        scene = Scene(*scene._replace(rotations=unit))  # torch 2.11's compiler fails on what `_replace` gives
    return render(scene, camera, degree, antialiasing)
