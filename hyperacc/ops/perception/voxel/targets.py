"""Voxelization and dynamic scatter in `mmcv._ext`, and in the `voxel_layer` of mmdet3d and of BEVFusion."""

import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hyperacc.guard.replacement import Output, Tensors
from hyperacc.ops.core.arguments import widened
from hyperacc.ops.perception import voxel
from hyperacc.ops.perception.extension import Dispatch, Extension, TensorBinding, UseOriginal
from hyperacc.ops.perception.voxel import Floats, Grid, scatter
from hyperacc.ops.perception.voxel.scatter import reference
from hyperacc.runtime.supplying import StubModule


@dataclass(frozen=True)
class _Reduce(TensorBinding):
    operators = ("dynamic_scatter",)
    constant = (0,)

    reduce_type: str

    def compute(self, *tensors: Tensor, by_reference: bool) -> Output:
        reduce = reference if by_reference else scatter.operator
        return scatter.scatter(tensors[0], tensors[1], self.reduce_type, reduce)

    def upstream(self, module: ModuleType, *tensors: Tensor) -> Output:
        return module.dynamic_point_to_voxel_forward(*tensors, self.reduce_type)


@dataclass(frozen=True)
class _Spread(TensorBinding):
    """Backward, which is given the map and not the coordinates, and so is guarded by itself."""

    operators = ("dynamic_scatter",)
    constant = (0, 1, 2)

    reduce_type: str

    def compute(self, *tensors: Tensor, by_reference: bool) -> Output:
        grad, feats, _, voxel, counts = tensors
        if voxel.shape != feats.shape[:1] or grad.shape != (counts.numel(), feats.shape[-1]):
            shapes = ", ".join(str(list(t.shape)) for t in (grad, feats, voxel, counts))
            raise ValueError(
                f"expected a gradient [M, C], feats [N, C], a map [N] and counts [M], got {shapes}"
            )
        grouping = voxel.int(), counts.int(), scatter.mode_of(self.reduce_type)
        if not by_reference:
            return scatter.operator.gradients(widened(grad), widened(feats), *grouping)[0].to(feats.dtype)
        with torch.enable_grad():
            leaf = widened(feats.detach()).requires_grad_()
            return torch.autograd.grad(reference(leaf, *grouping), leaf, widened(grad))[0].to(feats.dtype)

    def upstream(self, module: ModuleType, *tensors: Tensor) -> Output:
        result = torch.zeros_like(tensors[1])
        module.dynamic_point_to_voxel_backward(result, *tensors, self.reduce_type)
        return result

    def sample(self, *tensors: Tensor) -> Tensors:
        return [t[:, :8].contiguous() if t.dim() == 2 else t for t in tensors]


def _scatter_forward(dispatch: Dispatch, feats: Tensor, coors: Tensor, reduce_type: str) -> list[Tensor]:
    return list(dispatch(_Reduce(reduce_type), feats, coors))


def _scatter_backward(
    dispatch: Dispatch,
    grad_feats: Tensor,
    grad_reduced_feats: Tensor,
    feats: Tensor,
    reduced_feats: Tensor,
    coors_idx: Tensor,
    reduce_count: Tensor,
    reduce_type: str,
) -> None:
    grad_feats.copy_(
        dispatch(_Spread(reduce_type), grad_reduced_feats, feats, reduced_feats, coors_idx, reduce_count)
    )


_MMCV = "mmcv._ext"


@functools.cache
def _order(module: ModuleType) -> str:
    """One import path has both orders of coordinates, so the name does not tell."""
    if module.__name__ == _MMCV:
        return "zyx"
    if not isinstance(module, StubModule):
        cell = torch.zeros(1, 3, dtype=torch.int32, device="cpu")
        point = torch.tensor([[0.5, 1.5, 2.5]], dtype=torch.float32, device="cpu")
        with contextlib.suppress(RuntimeError):  # it has no CPU kernel
            inspect.unwrap(module.dynamic_voxelize)(point, cell, [1.0] * 3, [0.0] * 3 + [3.0] * 3, 3)
            return "zyx" if cell[0, 0] else "xyz"
    # Every copy of the Python wrapper reverses its `pcd_shape` exactly when its kernel reverses the cells.
    package = sys.modules.get(module.__name__.rpartition(".")[0])
    files = [file for folder in getattr(package, "__path__", ()) for file in Path(folder).glob("*.py")]
    lines = [line for f in files for line in re.findall(rb"(?m)^[^#\n]*pcd_shape *=[^#\n]*", f.read_bytes())]
    if len(orders := {"zyx" if b"[::-1]" in line else "xyz" for line in lines}) != 1:
        raise NotImplementedError(
            f"cannot tell whether {module.__name__} gives cells as z, y, x or as x, y, z. "
            "Call hyperacc.ops.voxelization(..., order=...) instead."
        )
    return orders.pop()


@dataclass(frozen=True)
class _Dynamic(TensorBinding):
    operators = ("voxel_cells",)
    constant = (0,)

    grid: Grid
    order: str

    def compute(self, *tensors: Tensor, by_reference: bool) -> Output:
        (points,) = tensors
        return voxel.dynamic(
            points, self.grid, self.order, by_reference=by_reference, staged=not points.is_cpu
        )

    def upstream(self, module: ModuleType, *tensors: Tensor) -> Output:
        points, coors = tensors[0], tensors[0].new_zeros((len(tensors[0]), 3), dtype=torch.int32)
        if module.__name__ == _MMCV:
            module.dynamic_voxelize_forward(points, *_as_tensors(self.grid), coors, NDim=3)
        else:
            module.dynamic_voxelize(points, coors, *_as_lists(self.grid), 3)
        return coors


@dataclass(frozen=True)
class _Hard(TensorBinding):
    """Its second tensor is the caller's zeroed buffer for the voxels, if there is one."""

    operators = ("voxel_cells",)
    constant = (0, 1)

    grid: Grid
    order: str
    limits: tuple[int, int]
    #: Early versions have no `deterministic` argument.
    flag: tuple[bool, ...]

    def compute(self, *tensors: Tensor, by_reference: bool) -> Output:
        points, buffer = tensors
        return voxel.hard(points, self.grid, self.order, self.limits, by_reference=by_reference, into=buffer)

    def upstream(self, module: ModuleType, *tensors: Tensor) -> Output:
        points, (most_points, most) = tensors[0], self.limits
        buffers = [points.new_zeros((most, most_points, points.shape[1]))]
        buffers += [points.new_zeros(shape, dtype=torch.int32) for shape in ((most, 3), (most,))]
        if module.__name__ == _MMCV:
            found = torch.zeros((), dtype=torch.int64, device="cpu")
            module.hard_voxelize_forward(
                points, *_as_tensors(self.grid), *buffers, found, *self.limits, 3, *self.flag
            )
        else:
            found = module.hard_voxelize(points, *buffers, *_as_lists(self.grid), *self.limits, 3, *self.flag)
        return tuple(buffer[:found] for buffer in buffers)

    def sample(self, *tensors: Tensor) -> Tensors:
        return [tensors[0][: self.sample_rows], None]


def _as_lists(grid: Grid) -> list[list[float]]:
    return [list(grid.size), [*grid.low, *grid.high]]


def _as_tensors(grid: Grid) -> list[Tensor]:
    return [torch.tensor(values, dtype=torch.float32, device="cpu") for values in _as_lists(grid)]


def _grid(dispatch: Dispatch, voxel_size: Floats, coors_range: Floats, dimensions: int) -> tuple[Grid, str]:
    if dimensions != 3:
        if dispatch.is_supplied:
            raise ValueError(f"NDim must be 3, got {dimensions}")
        raise UseOriginal
    return Grid.of(voxel_size, coors_range), _order(dispatch.module)


def _dynamic(
    dispatch: Dispatch, points: Tensor, coors: Tensor, voxel_size: Floats, coors_range: Floats, NDim: int = 3
) -> None:
    coors.copy_(dispatch(_Dynamic(*_grid(dispatch, voxel_size, coors_range, NDim)), points))


def _hard(
    dispatch: Dispatch,
    points: Tensor,
    voxels: Tensor,
    coors: Tensor,
    num_points_per_voxel: Tensor,
    voxel_size: Floats,
    coors_range: Floats,
    max_points: int,
    max_voxels: int,
    NDim: int = 3,
    deterministic: bool | None = None,
) -> int:
    flag = () if deterministic is None else (True,)
    binding = _Hard(*_grid(dispatch, voxel_size, coors_range, NDim), (int(max_points), int(max_voxels)), flag)
    found = dispatch(binding, points, voxels)
    for buffer, part in zip((voxels, coors, num_points_per_voxel), found, strict=True):
        if buffer.data_ptr() != part.data_ptr():
            buffer[: len(part)] = part
    return len(found[0])


def _mmcv_dynamic(
    dispatch: Dispatch, points: Tensor, voxel_size: Floats, coors_range: Floats, coors: Tensor, NDim: int = 3
) -> None:
    _dynamic(dispatch, points, coors, voxel_size, coors_range, NDim)


def _mmcv_hard(
    dispatch: Dispatch, points: Tensor, voxel_size: Floats, coors_range: Floats, *args: Any, **kwargs: Any
) -> None:
    *buffers, voxel_num = args[:4]
    voxel_num.fill_(_hard(dispatch, points, *buffers, voxel_size, coors_range, *args[4:], **kwargs))  # type: ignore[call-arg]


_SCATTER: dict[str, Callable[..., object]] = {
    "dynamic_point_to_voxel_forward": _scatter_forward,
    "dynamic_point_to_voxel_backward": _scatter_backward,
}
EXTENSIONS = (
    Extension(
        _MMCV, {"dynamic_voxelize_forward": _mmcv_dynamic, "hard_voxelize_forward": _mmcv_hard, **_SCATTER}
    ),
    Extension(".voxel_layer", {"dynamic_voxelize": _dynamic, "hard_voxelize": _hard, **_SCATTER}),
)
