"""Answers for the interface of `diff_gaussian_rasterization`, whose matrices multiply row vectors."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor, nn

from hyperacc.ops.perception.extension import Dispatch, Extension, UseOriginal
from hyperacc.ops.perception.rasterizer.gaussians.binding import Rasterization, pack
from hyperacc.ops.perception.rasterizer.gaussians.camera import Camera
from hyperacc.ops.perception.rasterizer.gaussians.scene import Scene
from hyperacc.ops.perception.rasterizer.gaussians.splats import NEAR
from hyperacc.runtime.supplying import StubModule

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


def _members() -> dict[str, Any]:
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


def _camera(settings: Any) -> Camera:
    """Callers often leave a batch axis of one on these tensors."""
    view, projection = (
        m.detach().squeeze().transpose(0, -1) for m in (settings.viewmatrix, settings.projmatrix)
    )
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
        if isinstance(dispatch.module, StubModule):
            raise
        raise UseOriginal from error  # one of the many forks, with other arguments or more channels
    return dispatch(*call)


EXTENSIONS = (Extension(_MODULE, {"GaussianRasterizer.forward": _forward}, _members),)
