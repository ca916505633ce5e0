"""Voxelization in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from hyperacc.ops.perception.voxel.grid import Grid


def forward(points: Tensor, low: list[float], size: list[float], counts: list[int]) -> Tensor:
    """Each point's cell along x, y and z, or -1 along an axis on which it lies outside."""
    xyz = points[:, :3].to(torch.promote_types(points.dtype, torch.float32))
    # A tensor as the divisor: for a number, CUDA multiplies by its reciprocal, which moves some points.
    cells = ((xyz - xyz.new_tensor(low)) / xyz.new_tensor(size)).floor()
    return torch.where((cells >= 0) & (cells < xyz.new_tensor(counts)), cells, -1).int().contiguous()


def allocate(points: Tensor, *grid: list[float]) -> tuple[Tensor]:
    return (points.new_empty((points.shape[0], 3), dtype=torch.int32),)


def gather(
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
