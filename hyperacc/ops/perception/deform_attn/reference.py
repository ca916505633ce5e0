"""Deformable attention in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from hyperacc.ops.perception import bilinear


def forward(value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    batch, _, heads, width = value.shape
    dtype = torch.promote_types(value.dtype, torch.float32)
    rows, where, shares = (t.to(dtype).transpose(1, 2).flatten(0, 1) for t in (value, locations, weights))
    total = rows.new_zeros(batch * heads, width, weights.shape[1])
    if not (weights.numel() and width):
        total = total + rows[:, :0].sum() + where[:, :0].sum() + shares[:, :0].sum()
    else:
        for index, maps in enumerate(bilinear.levels(rows, shapes, starts)):
            samples = bilinear.sample(maps, where[:, :, index])
            total = total + (samples * shares[:, None, :, index]).sum(-1)
    return total.view(batch, heads * width, weights.shape[1]).transpose(1, 2).contiguous().to(value.dtype)


def allocate(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> tuple[Tensor]:
    return (value.new_empty((*weights.shape[:2], value.shape[2] * value.shape[3])),)
