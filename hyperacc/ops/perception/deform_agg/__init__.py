"""Sparse4D's aggregation of features from several cameras and levels."""

from __future__ import annotations

import torch
from torch import Tensor

from hyperacc.ops.core.operator import Operator
from hyperacc.ops.perception import bilinear

__all__ = ["deformable_aggregation"]

operator = Operator(
    "deformable_aggregation",
    __name__,
    "Tensor features, Tensor shapes, Tensor starts, Tensor locations, Tensor weights",
    dtypes=(torch.float32,),
    gathers=True,
    atomic=True,
    opaque=True,
)


def prepare(
    features: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> list[Tensor]:
    """The operator's arguments, checked, in the layout of v3."""
    is_v2 = features.dim() == 4
    if not (
        features.dim() in (3, 4)
        and weights.dim() == 6 - is_v2
        and locations.shape == (*weights.shape[:-2], 2)
        and len(features) == len(weights)
        and (not is_v2 or features.shape[1] == weights.shape[-3])
    ):
        raise ValueError(
            "features, locations and weights must be [B, K*S, C], [B, A, P, K, 2] and [B, A, P, K, L, G], or "
            "[B, K, S, C], [B, Q, K, 2] and [B, Q, K, L, G]; "
            f"got {list(features.shape)}, {list(locations.shape)} and {list(weights.shape)}"
        )
    cameras, levels, groups = weights.shape[-3:]
    if not groups or features.shape[-1] % groups:
        raise ValueError(f"{features.shape[-1]} channels cannot be split into {groups} groups")
    bilinear.check_levels(shapes, starts, (levels,) if is_v2 else (cameras, levels))
    shapes, starts = (t.to(features.device, torch.int64) for t in (shapes, starts))
    if is_v2:
        starts = starts + features.shape[2] * torch.arange(cameras, device=starts.device)[:, None]
        features, shapes = features.flatten(1, 2), shapes.expand(cameras, -1, -1)
        locations, weights = locations[:, :, None], weights[:, :, None]
    dtype = torch.promote_types(features.dtype, torch.float32)
    return [features.to(dtype), shapes, starts, locations.to(dtype), weights.to(dtype)]


def deformable_aggregation(
    features: Tensor,
    spatial_shape: Tensor,
    scale_start_index: Tensor,
    sampling_location: Tensor,
    weights: Tensor,
) -> Tensor:
    """The weighted sum of bilinear samples over points, cameras and levels. The result is at least float32.

    With K cameras, L levels, G groups of channels and shapes as (H, W), the arguments are

        v3: [B, K*S, C], [K, L, 2], [K, L], [B, A, P, K, 2], [B, A, P, K, L, G], giving [B, A, C]
        v2: [B, K, S, C], [L, 2], [L], [B, Q, K, 2], [B, Q, K, L, G], giving [B, Q, C]

    A location (x, y) counts only if both lie strictly between 0 and 1. A level that does not fit in the
    rows raises IndexError on CPU, and gives NaN on a GPU.
    """
    return operator(*prepare(features, spatial_shape, scale_start_index, sampling_location, weights))
