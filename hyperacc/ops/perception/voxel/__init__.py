"""Hard and dynamic voxelization, with the cells and the order of mmcv."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hyperacc.hardware.backends import backend_for
from hyperacc.hardware.devices import CPU
from hyperacc.hardware.native import Kernel, struct
from hyperacc.ops.core.arguments import constant, described, widened
from hyperacc.ops.core.operator import Kernels, Operator, Tensors
from hyperacc.ops.perception.voxel.scatter import dynamic_scatter

__all__ = ["dynamic_scatter", "voxelization"]

Floats = Sequence[float] | Tensor


def _float32(value: float) -> float:
    return ctypes.c_float(value).value


@dataclass(frozen=True)
class Grid:
    """Along x, y and z, rounded to float32 as upstream has them."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    size: tuple[float, ...]
    counts: tuple[int, ...]

    @classmethod
    def of(cls, voxel_size: Floats, coors_range: Floats) -> Grid:
        size, limits = (
            tuple(map(_float32, given.tolist() if hasattr(given, "tolist") else given))
            for given in (voxel_size, coors_range)
        )
        if len(size) != 3 or not all(0 < side < math.inf for side in size):
            raise ValueError(f"voxel_size must be three positive numbers, got {list(size)}")
        low, high = limits[:3], limits[3:]
        if len(limits) != 6 or not all(-math.inf < a < b < math.inf for a, b in zip(low, high, strict=True)):
            raise ValueError(
                f"coors_range must be three minima and then three greater maxima, got {list(limits)}"
            )
        extents = [_float32(_float32(b - a) / side) for a, b, side in zip(low, high, size, strict=True)]
        if max(extents) > 2**24 or math.prod(extents) > 2**61:
            raise ValueError(f"a grid of {' x '.join(f'{n:.0f}' for n in extents)} cells is too large")
        return cls(low, high, size, tuple(math.floor(extent + 0.5) for extent in extents))

    @property
    def arguments(self) -> tuple[list[float], list[float], list[int]]:
        return list(self.low), list(self.size), list(self.counts)


def reference(points: Tensor, low: list[float], size: list[float], counts: list[int]) -> Tensor:
    """Each point's cell along x, y and z, or -1 along an axis on which it lies outside."""
    xyz = widened(points[:, :3])
    origin, sides, limits = constant([low, size, counts], xyz.device, xyz.dtype)
    # A tensor as the divisor: for a number, CUDA multiplies by its reciprocal, which moves some points.
    cells = ((xyz - origin) / sides).floor()
    return torch.where((cells >= 0) & (cells < limits), cells, -1).int().contiguous()


def allocate(points: Tensor, *grid: list[float]) -> tuple[Tensor]:
    return (points.new_empty((points.shape[0], 3), dtype=torch.int32),)


def _gather_by_sorting(
    points: Tensor, cells: Tensor, grid: Grid, max_points: int, max_voxels: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Groups the points by stable sorts of integers, which on a GPU are radix sorts."""
    (inside,) = (cells >= 0).all(1).nonzero(as_tuple=True)
    x, y, z = cells[inside].long().unbind(1)
    keys, order = ((z * grid.counts[1] + y) * grid.counts[0] + x).sort(stable=True)
    _, group, sizes = keys.unique_consecutive(return_inverse=True, return_counts=True)
    source, starts = inside[order], sizes.cumsum(0) - sizes
    first, by_appearance = source[starts].sort()
    voxel = by_appearance.argsort()[group]
    place = torch.arange(len(keys), device=keys.device) - starts[group]
    (kept,) = ((voxel < max_voxels) & (place < max_points)).nonzero(as_tuple=True)
    voxels = points.new_zeros((min(len(sizes), max_voxels), max_points, points.shape[1]))
    voxels[voxel[kept], place[kept]] = points[source[kept]]
    return voxels, cells[first[:max_voxels]], sizes[by_appearance[:max_voxels]].clamp(max=max_points).int()


_cells = Kernel("ha_voxel_cells")
_assign = Kernel("ha_voxel_assign")
_fill = Kernel("ha_voxel_fill")


def _cpu_forward(
    outputs: Tensors, points: Tensor, low: list[float], size: list[float], counts: list[int]
) -> None:
    geometry = (ctypes.c_float * 6)(*low, *size)
    _cells(points.contiguous(), outputs[0], *points.shape, geometry, struct(*counts), points.dtype)


def _gather_on_cpu(
    points: Tensor, cells: Tensor, grid: Grid, max_points: int, max_voxels: int, into: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    count, most = len(points), min(len(points), max_voxels)
    slots, found = cells.new_empty(count, dtype=torch.int64), struct(0)
    coors, counts = cells.new_empty((most, 3)), cells.new_empty(most)
    _assign(cells, count, struct(*grid.counts), max_points, most, slots, coors, counts, found)
    shape = (found[0], max_points, points.shape[1])
    voxels = None if into is None else into[: found[0]]
    clear = (
        voxels is None or not voxels.is_contiguous() or (voxels.shape, voxels.dtype) != (shape, points.dtype)
    )
    if voxels is None or clear:
        voxels = points.new_empty(shape)
    row = points.shape[1] * points.element_size()
    _fill(points.contiguous(), slots, voxels, count, found[0] * max_points, row, clear)
    return voxels, coors[: found[0]], counts[: found[0]]


#: Binds csrc/perception/voxel.cpp.
cpu = Kernels(_cpu_forward)
operator = Operator("voxel_cells", reference, allocate, cpu, gathers=True, opaque=True)


def check(points: Tensor) -> None:
    if points.dim() != 2 or points.shape[1] < 3 or not points.is_floating_point():
        raise ValueError(f"points must be floating-point [N, 3 or more], got {described(points)}")


def dynamic(
    points: Tensor, grid: Grid, order: str, *, by_reference: bool = False, staged: bool = False
) -> Tensor:
    """With `staged`, a point outside is marked as by mmcv's CUDA kernel, up to the first axis that failed."""
    check(points)
    cells = (reference if by_reference else operator)(points.detach(), *grid.arguments)
    outside = cells < 0
    marks = -(outside.cumsum(1) - outside.int() == 0).int() if staged else -1
    return torch.where(outside.any(1, keepdim=True), marks, cells if order == "xyz" else cells.flip(1))


def hard(
    points: Tensor,
    grid: Grid,
    order: str,
    limits: tuple[int, int],
    *,
    by_reference: bool = False,
    into: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`limits` are `max_points` and `max_voxels`. The CPU kernel may put the voxels in the zeroed `into`."""
    check(points)
    if min(limits) < 0 or max(limits) >= 2**31:
        raise ValueError(f"max_points and max_voxels must be -1, or from 0 to 2^31 - 1, got {limits}")
    points = points.detach()
    cells = (reference if by_reference else operator)(points, *grid.arguments)
    if not by_reference and backend_for(cells) == CPU:
        voxels, coors, counts = _gather_on_cpu(points, cells, grid, *limits, into)
    else:
        voxels, coors, counts = _gather_by_sorting(points, cells, grid, *limits)
    return voxels, coors if order == "xyz" else coors.flip(1), counts


def voxelization(
    points: Tensor,
    voxel_size: Sequence[float],
    coors_range: Sequence[float],
    max_points: int = 35,
    max_voxels: int = 20000,
    deterministic: bool = True,
    *,
    order: str = "zyx",
) -> Any:
    """Sorts the points of a point cloud into voxels, as mmcv's `Voxelization` does. There is no gradient.

    - `points`: `[N, F]`, whose first three columns are x, y and z.
    - `voxel_size`: a voxel's size along x, y and z.
    - `coors_range`: the grid's minimum x, y and z, and then its maximum x, y and z.
    - `max_points`, `max_voxels`: the most points in a voxel, and the most voxels. The earliest are kept.
    - `deterministic`: accepted as in mmcv. The result is always deterministic.
    - `order`: of the returned coordinates, "zyx" or "xyz".

    Returns the voxels `[M, max_points, F]` in the order of their first points, their int32 coordinates
    `[M, 3]`, and their int32 numbers of points `[M]`. If either limit is -1, it returns only each point's
    coordinates `[N, 3]`, which are -1 for a point outside the range or at NaN.
    """
    if order not in ("zyx", "xyz"):
        raise ValueError(f"order must be 'zyx' or 'xyz', got {order!r}")
    grid = Grid.of(voxel_size, coors_range)
    if -1 in (max_points, max_voxels):
        return dynamic(points, grid, order)
    return hard(points, grid, order, (max_points, max_voxels))
