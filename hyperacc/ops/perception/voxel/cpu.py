"""Binds csrc/perception/voxel.cpp."""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor

from hyperacc.hardware.native import Kernel, struct
from hyperacc.ops.core.types import Tensors
from hyperacc.ops.perception.voxel.grid import Grid

_cells = Kernel("ha_voxel_cells")
_assign = Kernel("ha_voxel_assign")
_fill = Kernel("ha_voxel_fill")


def forward(outputs: Tensors, points: Tensor, low: list[float], size: list[float], counts: list[int]) -> None:
    geometry = (ctypes.c_float * 6)(*low, *size)
    _cells(points.contiguous(), outputs[0], *points.shape, geometry, struct(*counts), points.dtype)


def gather(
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
