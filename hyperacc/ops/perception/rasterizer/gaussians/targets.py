"""Answers for the interface of `diff_gaussian_rasterization`, whose matrices multiply row vectors."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from hyperacc.guard.replacement import Output, Tensors
from hyperacc.ops.perception.extension import Binding, Dispatch, Extension, UseOriginal
from hyperacc.ops.perception.rasterizer.gaussians import KERNELS, REFERENCES, render, to_splats
from hyperacc.ops.perception.rasterizer.gaussians.scene import Camera, Scene
from hyperacc.ops.perception.rasterizer.gaussians.splats import NEAR, RADIUS

_SAMPLE_GAUSSIANS, _SAMPLE_PIXELS = 128, 128


def pack(scene: Scene, camera: Camera) -> Tensors:
    """A rendering as the guard sees it. The lens is a tensor too, so that cameras share one verdict."""
    lens = scene.means.new_tensor([camera.width, camera.height, camera.tan_x, camera.tan_y])
    return [*scene, lens, *(t.to(lens) for t in (camera.view, camera.projection, camera.position))]


def _unpack(tensors: Sequence[Any]) -> tuple[Scene, Camera]:
    lens, view, projection, position = tensors[-4:]
    width, height, tan_x, tan_y = lens.tolist()
    return Scene(*tensors[:-4]), Camera(int(width), int(height), tan_x, tan_y, view, projection, position)


def _perturbed(scene: Scene) -> Scene:
    """Training starts from spheres, often of the background's colour. Their gradients are only rounding."""
    vector = scene.means.new_tensor
    if scene.scales is not None and scene.rotations is not None:
        rotations = torch.nn.functional.normalize(scene.rotations + vector([0.1, 0.2, -0.3, 0.1]), dim=1)
        scene = scene._replace(scales=scene.scales * vector([0.6, 1.1, 1.9]), rotations=rotations)
    return scene._replace(opacities=scene.opacities.clamp(min=0.3), background=vector([0.2, 0.9, 0.6]))


def _drawn(scene: Scene, camera: Camera) -> Tensor:
    """The Gaussians that are on the screen, with a radius that rounding cannot tip."""
    low, high = (
        to_splats(scene, replace(camera, tan_x=camera.tan_x * k, tan_y=camera.tan_y * k), False)[:, RADIUS]
        for k in (1.0001, 0.9999)
    )
    return ((low > 0) & (low == high)).nonzero()[:, 0]


@dataclass(frozen=True)
class Rasterization(Binding[Unpack[tuple[Tensor | None, ...]]]):
    degree: int
    #: None in the older interface, which has two results.
    antialiasing: bool | None

    operators = ("gaussian_blend", "gaussian_project", "gaussian_harmonics")
    constant = (7, 9, 10, 11, 12)  # the background and the camera

    def compute(self, *tensors: Tensor | None, by_reference: bool) -> Output:
        stages = REFERENCES if by_reference else KERNELS
        rendering = render(*_unpack(tensors), self.degree, bool(self.antialiasing), stages)
        return rendering[: 2 if self.antialiasing is None else 3]

    def upstream(self, module: ModuleType, *tensors: Tensor | None) -> Output:
        scene, camera = _unpack(tensors)
        known = {
            "image_height": camera.height,
            "image_width": camera.width,
            "tanfovx": camera.tan_x,
            "tanfovy": camera.tan_y,
            "bg": scene.background,
            "scale_modifier": 1.0,
            "viewmatrix": camera.view.T.contiguous(),
            "projmatrix": camera.projection.T.contiguous(),
            "sh_degree": self.degree,
            "campos": camera.position,
            "prefiltered": False,
            "debug": False,
            "antialiasing": self.antialiasing,
        }
        settings = module.GaussianRasterizationSettings
        return module.GaussianRasterizer(settings(**{name: known[name] for name in settings._fields}))(
            means3D=scene.means,
            means2D=torch.zeros_like(scene.means) if scene.means2d is None else scene.means2d,
            opacities=scene.opacities[:, None],
            shs=scene.harmonics,
            colors_precomp=scene.colors,
            scales=scene.scales,
            rotations=scene.rotations,
            cov3D_precomp=scene.covariances,
        )

    def cache_key(self, *tensors: Tensor | None) -> Hashable:
        return tuple([None if t is None else (t.dtype, t.shape[1:]) for t in tensors])

    def least_tolerance(self, *tensors: Tensor | None) -> float:
        return 2e-2  # rounding decides whether a pixel takes an alpha of 1/255

    def sample(self, *tensors: Tensor | None) -> Tensors:
        scene, camera = _unpack([t if t is None else t.detach() for t in tensors])
        shrink = -(-max(camera.width, camera.height) // _SAMPLE_PIXELS)
        camera = replace(camera, width=-(-camera.width // shrink), height=-(-camera.height // shrink))
        scene = _perturbed(scene)
        if not len(chosen := _drawn(scene, camera)):
            # An empty picture would prove nothing, so the Gaussians are lined up ahead of the camera.
            depths = torch.linspace(2, 4, len(scene.means)).to(scene.means)[:, None]
            ahead = depths * (camera.view[2, :3] + camera.view[0, :3] * camera.tan_x / 7)
            scene = scene._replace(means=camera.position + ahead)
            chosen = _drawn(scene, camera)
        chosen = chosen[:: max(1, -(-len(chosen) // _SAMPLE_GAUSSIANS))]
        rows = {
            name: t[chosen] for name, t in scene._asdict().items() if t is not None and name != "background"
        }
        return pack(scene._replace(**rows), camera)


_MODULE = "diff_gaussian_rasterization"


class GaussianRasterizationSettings(NamedTuple):
    image_height: int
    image_width: int
    tanfovx: float
    tanfovy: float
    bg: Tensor
    scale_modifier: float
    viewmatrix: Tensor
    projmatrix: Tensor
    sh_degree: int
    campos: Tensor
    prefiltered: bool = False
    debug: bool = False
    #: Code that gives it, true or false, expects the later interface, which also returns inverse depth.
    antialiasing: bool | None = None


GaussianRasterizationSettings.__module__ = _MODULE


def _members() -> dict[str, type]:
    class GaussianRasterizer(nn.Module):
        __module__, __qualname__ = _MODULE, "GaussianRasterizer"

        def __init__(self, raster_settings: GaussianRasterizationSettings) -> None:
            super().__init__()
            self.raster_settings = raster_settings

        def markVisible(self, positions: Tensor) -> Tensor:
            """Which points lie beyond the near plane."""
            ahead = _camera(self.raster_settings).view[2].to(positions)
            return (positions.detach() * ahead[:3]).sum(1) + ahead[3] > NEAR

    return {cls.__name__: cls for cls in (GaussianRasterizationSettings, GaussianRasterizer)}


def _camera(settings: GaussianRasterizationSettings) -> Camera:
    """Callers often leave a batch axis of one on these tensors."""
    matrices = settings.viewmatrix, settings.projmatrix
    view, projection = (m.detach().squeeze().transpose(0, -1) for m in matrices)
    lens = (
        int(settings.image_width),
        int(settings.image_height),
        float(settings.tanfovx),
        float(settings.tanfovy),
    )
    return Camera(*lens, view, projection, settings.campos.detach().squeeze())


def _prepare(
    rasterizer: Any,
    means3D: Tensor,
    means2D: Tensor | None,
    opacities: Tensor,
    shs: Tensor | None = None,
    colors_precomp: Tensor | None = None,
    scales: Tensor | None = None,
    rotations: Tensor | None = None,
    cov3D_precomp: Tensor | None = None,
) -> list[Any]:
    settings = rasterizer.raster_settings
    if unknown := set(getattr(settings, "_fields", ())) - set(GaussianRasterizationSettings._fields):
        raise ValueError(f"unknown rasterization settings {sorted(unknown)}")
    if scales is not None and settings.scale_modifier != 1:
        scales = scales * settings.scale_modifier
    # A tensor of shape [0] stands for one that is not given.
    given = (scales, rotations, cov3D_precomp, colors_precomp, shs)
    optional: list[Any] = [None if t is None or t.shape == (0,) else t for t in given]
    watched = means2D if means2D is not None and means2D.requires_grad else None
    scene = Scene._make([means3D, opacities, *optional, settings.bg.detach().squeeze(), watched])
    camera, degree = _camera(settings), 0 if scene.harmonics is None else int(settings.sh_degree)
    binding = Rasterization(degree, getattr(settings, "antialiasing", None))
    return [binding, *pack(scene.checked(camera, degree), camera)]


def _forward(dispatch: Dispatch, *args: Any, **kwargs: Any) -> Any:
    """(means3D, means2D, opacities, shs, colors_precomp, scales, rotations, cov3D_precomp) -> image, radii"""
    try:
        call = _prepare(*args, **kwargs)
    except (AttributeError, TypeError, ValueError) as error:
        if dispatch.is_supplied:
            raise
        raise UseOriginal from error  # one of the many forks, with other arguments or more channels
    return dispatch(*call)


EXTENSIONS = (Extension(_MODULE, {"GaussianRasterizer.forward": _forward}, _members),)
