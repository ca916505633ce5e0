"""Answers for `native_rasterizer`, the extension of BoundaryFormer and MapVR, with its gradient rule."""

from __future__ import annotations

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hyperacc.guard import probe
from hyperacc.guard.replacement import Output, Tensors
from hyperacc.hardware.devices import REFERENCE
from hyperacc.ops.core.arguments import widened
from hyperacc.ops.perception.extension import Dispatch, Extension, TensorBinding
from hyperacc.ops.perception.rasterizer import polygon
from hyperacc.ops.perception.rasterizer.polygon import distance_to, draw, upstream_slope


@dataclass(frozen=True)
class _Raster(TensorBinding):
    width: int
    height: int
    tau: float
    mode: int

    operators = ("soft_polygon",)
    constant = (0, 1, 3)
    sample_rows = 4

    @property
    def settings(self) -> tuple[int, int, float, int]:
        return self.width, self.height, self.tau, self.mode

    def least_tolerance(self, *tensors: Tensor) -> float:
        return 1e-3  # a sharp outline magnifies the rounding of coordinates in the hundreds


@dataclass(frozen=True)
class _Forward(_Raster):
    """vertices -> image, edges"""

    def compute(self, *tensors: Tensor, by_reference: bool) -> Output:
        if by_reference or self.backend(*tensors) == REFERENCE:
            return draw(tensors[0], *self.settings)[:2]
        image, _, edges = polygon.operator.registered(*tensors, *self.settings, True)
        return image, edges

    def upstream(self, module: ModuleType, *tensors: Tensor) -> Output:
        vertices = tensors[0].contiguous()
        image = vertices.new_zeros((len(vertices), self.height, self.width))
        edges = torch.zeros_like(image, dtype=torch.int32)
        return module.forward_rasterize(vertices, image, edges, *self.settings)

    def expected(self, module: ModuleType, *tensors: Tensor) -> Output:
        return probe.as_tuple(self.upstream(module, *tensors))[0], None

    def comparable(self, result: Any, *tensors: Tensor) -> Output:
        """Rounding chooses between edges that are equally near, so their distances are compared."""
        image, edges = result
        return image, 1 / (self.tau + distance_to(tensors[0], edges))


@dataclass(frozen=True)
class _Backward(_Raster):
    """vertices, image, edges, the image's gradient -> the vertices' gradient"""

    def compute(self, *tensors: Tensor, by_reference: bool) -> Output:
        vertices, image, edges, grad = tensors
        if by_reference or self.backend(*tensors) == REFERENCE:
            slope = grad * upstream_slope(image, self.tau)
            with torch.enable_grad():
                leaf = vertices.detach().requires_grad_()
                return torch.autograd.grad(distance_to(leaf, edges), leaf, slope)[0]
        return polygon.operator.gradients(grad, vertices, *self.settings, True, stash=(image, edges))[0]

    def upstream(self, module: ModuleType, *tensors: Tensor) -> Output:
        inputs = [t.contiguous() for t in tensors]
        return module.backward_rasterize(*inputs, torch.zeros_like(inputs[0]), *self.settings)

    def sample(self, *tensors: Tensor) -> Tensors:
        """With a random gradient, since the real one may be zero or cancel, and only edges that exist."""
        vertices, image, edges, _ = (t[: self.sample_rows] for t in tensors)
        edges = edges.clamp(0, vertices.shape[1] - 1)
        return vertices, image, edges, *probe.random_grads([image])


def _checked(vertices: Tensor, settings: tuple[Any, ...], **images: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
    width, height, tau, mode = settings
    polygon.check(vertices, width, height, tau)
    if mode not in range(len(polygon.MODES)):
        raise ValueError(f"mode must be 0, 1 or 2, for {polygon.MODES}, got {mode!r}")
    for name, image in images.items():
        if image.shape != (len(vertices), height, width) or image.device != vertices.device:
            raise ValueError(
                f"{name} must be {[len(vertices), height, width]} on {vertices.device}, "
                f"got {list(image.shape)} on {image.device}"
            )
    wide = widened(vertices.detach())
    return wide, (int(width), int(height), float(tau), int(mode))


def _forward(
    dispatch: Dispatch,
    vertices: Tensor,
    rasterized: Tensor,
    contribution_map: Tensor,
    width: int,
    height: int,
    inv_smoothness: float,
    mode: int,
) -> list[Tensor]:
    images = {"rasterized": rasterized, "contribution_map": contribution_map}
    vertices, settings = _checked(vertices, (width, height, inv_smoothness, mode), **images)
    binding = _Forward(*settings)
    image, edges = dispatch(binding, vertices) if rasterized.numel() else draw(vertices, *settings)[:2]
    return [rasterized.copy_(image), contribution_map.copy_(edges)]


def _backward(
    dispatch: Dispatch,
    vertices: Tensor,
    rasterized: Tensor,
    contribution_map: Tensor,
    grad_output: Tensor,
    grad_vertices: Tensor,
    width: int,
    height: int,
    inv_smoothness: float,
    mode: int,
) -> Tensor:
    images = {"rasterized": rasterized, "contribution_map": contribution_map, "grad_output": grad_output}
    vertices, settings = _checked(vertices, (width, height, inv_smoothness, mode), **images)
    if grad_vertices.shape != vertices.shape:
        raise ValueError(f"grad_vertices must be {list(vertices.shape)}, got {list(grad_vertices.shape)}")
    image, grad = (t.detach().to(vertices.dtype) for t in (rasterized, grad_output))
    return grad_vertices.add_(dispatch(_Backward(*settings), vertices, image, contribution_map.int(), grad))


EXTENSIONS = (
    Extension("native_rasterizer", {"forward_rasterize": _forward, "backward_rasterize": _backward}),
)
