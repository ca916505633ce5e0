"""Hard and dynamic voxelization, with the cells and the order of mmcv."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hyperacc.hardware.backends import backend_for
from hyperacc.hardware.devices import CPU
from hyperacc.ops.core.operator import Operator
from hyperacc.ops.perception.voxel import cpu, reference
from hyperacc.ops.perception.voxel.grid import Grid
from hyperacc.ops.perception.voxel.scatter import dynamic_scatter

__all__ = ["dynamic_scatter", "voxelization"]

operator = Operator(
    "voxel_cells",
    __name__,
    "Tensor points, float[] low, float[] size, int[] counts",
    gathers=True,
    opaque=True,
)


def check(points: Tensor) -> None:
    if points.dim() != 2 or points.shape[1] < 3 or not points.is_floating_point():
        raise ValueError(
            f"points must be floating-point [N, 3 or more], got {points.dtype}{list(points.shape)}"
        )


def dynamic(
    points: Tensor, grid: Grid, order: str, *, by_reference: bool = False, staged: bool = False
) -> Tensor:
    """With `staged`, a point outside is marked as by mmcv's CUDA kernel, up to the first axis that failed."""
    check(points)
    cells = (reference.forward if by_reference else operator)(points.detach(), *grid.arguments)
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
    cells = (reference.forward if by_reference else operator)(points, *grid.arguments)
    if not by_reference and backend_for(cells) == CPU:
        voxels, coors, counts = cpu.gather(points, cells, grid, *limits, into)
    else:
        voxels, coors, counts = reference.gather(points, cells, grid, *limits)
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
    """Sorts points [N, F], which begin with x, y and z, into cells. There is no gradient.

    Returns voxels [M, max_points, F], their int32 coordinates [M, 3] in `order` ("zyx" or "xyz"), and int32
    counts [M]. Voxels stand in the order of their first point, and keep their first points. If either limit
    is -1, returns only each point's coordinates, which are all -1 for a point outside the range or at NaN.
    The result is always deterministic.
    """
    if order not in ("zyx", "xyz"):
        raise ValueError(f"order must be 'zyx' or 'xyz', got {order!r}")
    grid = Grid.of(voxel_size, coors_range)
    if -1 in (max_points, max_voxels):
        return dynamic(points, grid, order)
    return hard(points, grid, order, (max_points, max_voxels))
