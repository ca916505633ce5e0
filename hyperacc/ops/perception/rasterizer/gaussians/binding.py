"""One rendering as the guard sees it: a scene's tensors, then the camera's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hyperacc.ops.perception.extension import Binding
from hyperacc.ops.perception.rasterizer.gaussians.camera import Camera
from hyperacc.ops.perception.rasterizer.gaussians.rendering import (
    KERNELS,
    REFERENCES,
    Stages,
    render,
    to_splats,
)
from hyperacc.ops.perception.rasterizer.gaussians.scene import Scene
from hyperacc.ops.perception.rasterizer.gaussians.splats import RADIUS

_SAMPLE_GAUSSIANS, _SAMPLE_PIXELS = 128, 128


def pack(scene: Scene, camera: Camera) -> list[Any]:
    """The lens is a tensor too, so that cameras which differ only in it share one verdict."""
    lens = scene.means.new_tensor([camera.width, camera.height, camera.tan_x, camera.tan_y])
    return [*scene, lens, *(t.to(lens) for t in (camera.view, camera.projection, camera.position))]


def _unpack(tensors: Sequence[Any]) -> tuple[Scene, Camera]:
    lens, view, projection, position = tensors[-4:]
    width, height, tan_x, tan_y = lens.tolist()
    return Scene(*tensors[:-4]), Camera(int(width), int(height), tan_x, tan_y, view, projection, position)


def _unsettled(scene: Scene) -> Scene:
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
class Rasterization(Binding):
    degree: int
    #: None in the older interface, which has two results.
    antialiasing: bool | None

    operator = "gaussian_blend"
    companions = ("gaussian_project", "gaussian_harmonics")
    constant = (7, 9, 10, 11, 12)  # the background and the camera

    def _render(self, tensors: Sequence[Any], stages: Stages) -> Any:
        rendering = render(*_unpack(tensors), self.degree, bool(self.antialiasing), stages)
        return rendering[: 2 if self.antialiasing is None else 3]

    def reference(self, *tensors: Any) -> Any:
        return self._render(tensors, REFERENCES)

    def fused(self, owner: Any, *tensors: Any) -> Any:
        return self._render(tensors, KERNELS)

    def upstream(self, module: Any, *tensors: Any) -> Any:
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

    def cache_key(self, *tensors: Any) -> Any:
        return tuple([None if t is None else (t.dtype, t.shape[1:]) for t in tensors])

    def least_tolerance(self, *tensors: Any) -> float:
        return 2e-2  # rounding decides whether a pixel takes an alpha of 1/255

    def sample(self, *tensors: Any) -> Any:
        scene, camera = _unpack([t if t is None else t.detach() for t in tensors])
        shrink = -(-max(camera.width, camera.height) // _SAMPLE_PIXELS)
        camera = replace(camera, width=-(-camera.width // shrink), height=-(-camera.height // shrink))
        scene = _unsettled(scene)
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
