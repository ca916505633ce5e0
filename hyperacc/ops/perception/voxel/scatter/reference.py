"""The reductions of dynamic scatter in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

SUM, MEAN, MAX = range(3)


def forward(feats: Tensor, voxel: Tensor, counts: Tensor, mode: int) -> Tensor:
    """`voxel` is each point's row in the result, or -1."""
    points, voxels = feats.shape[0], counts.shape[0]
    if not (points and voxels):
        return feats[:0]
    # Dropped points go to one more row.
    rows = torch.where(voxel < 0, voxels, voxel).long()[:, None].expand_as(feats)
    zeros = feats.new_zeros((voxels + 1, feats.shape[1]))
    if mode != MAX:
        total = zeros.scatter_add(0, rows, feats)[:-1]
        return total / counts[:, None] if mode == MEAN else total
    top = zeros.scatter_reduce(0, rows, feats.detach(), "amax", include_self=False)
    holds = (feats == top.gather(0, rows)) | feats.isnan()
    candidates = torch.where(holds, torch.arange(points, device=feats.device)[:, None], points - 1)
    first = torch.full_like(top, points - 1, dtype=torch.int64).scatter_reduce(0, rows, candidates, "amin")
    return feats.gather(0, first[:-1])


def allocate(feats: Tensor, voxel: Tensor, counts: Tensor, mode: int) -> tuple[Tensor]:
    return (feats.new_empty((counts.shape[0], feats.shape[1])),)
