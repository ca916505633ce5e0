"""Deformable aggregation in plain PyTorch."""

from __future__ import annotations

from torch import Tensor

from hyperacc.ops.perception import bilinear


def forward(features: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    batch, anchors, channels, groups = *weights.shape[:2], features.shape[2], weights.shape[-1]
    if not (weights.numel() and channels):
        return features.new_zeros(batch, anchors, channels) + sum(
            t[:0].sum() for t in (features, locations, weights)
        )
    seen = ((locations > 0) & (locations < 1)).all(-1)
    weights = weights.masked_fill(~seen[..., None, None], 0)
    total = features.new_zeros(batch, groups, channels // groups, anchors)
    each_level = weights.permute(3, 4, 0, 5, 1, 2).flatten(0, 1).unbind()
    for index, maps in enumerate(bilinear.levels(features, shapes, starts)):
        samples = bilinear.sample(maps, locations[:, :, :, index // weights.shape[4]])
        total = total + (samples.unflatten(1, (groups, -1)) * each_level[index][:, :, None]).sum(-1)
    return total.flatten(1, 2).transpose(1, 2).contiguous()


def allocate(
    features: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> tuple[Tensor]:
    return (features.new_empty((*weights.shape[:2], features.shape[2])),)
