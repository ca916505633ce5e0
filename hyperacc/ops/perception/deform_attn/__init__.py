"""Multi-scale deformable attention."""

from __future__ import annotations

import torch
from torch import Tensor

from hyperacc.ops.core.operator import Operator
from hyperacc.ops.perception import bilinear

__all__ = ["ms_deform_attn"]

operator = Operator(
    "ms_deform_attn",
    __name__,
    "Tensor value, Tensor shapes, Tensor starts, Tensor locations, Tensor weights",
    gathers=True,
    atomic=True,
    opaque=True,
)


def prepare(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> list[Tensor]:
    """The operator's arguments, checked."""
    if not (
        value.dim() == 4
        and weights.dim() == 5
        and locations.shape == (*weights.shape, 2)
        and (value.shape[0], value.shape[2]) == (weights.shape[0], weights.shape[2])
    ):
        raise ValueError(
            "value must be [B, S, M, D], locations [B, Q, M, L, P, 2] and weights [B, Q, M, L, P], got "
            f"{list(value.shape)}, {list(locations.shape)} and {list(weights.shape)}"
        )
    if not all(t.is_floating_point() for t in (value, locations, weights)):
        raise TypeError(
            "value, locations and weights must be floating-point, got "
            f"{value.dtype}, {locations.dtype} and {weights.dtype}"
        )
    bilinear.check_levels(shapes, starts, (weights.shape[3],))
    return [value, *(t.to(value.device, torch.int64) for t in (shapes, starts)), locations, weights]


def ms_deform_attn(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """The weighted sum of bilinear samples from each level, as [B, Q, M * D] in the dtype of `value`.

    `value` is [B, S, M, D], the shapes [L, 2] as (H, W), the starts [L], the locations [B, Q, M, L, P, 2] as
    (x, y) from 0 to 1, and the weights [B, Q, M, L, P]. Whatever lies off a map, or at NaN, counts as zero.
    A level that does not fit in S rows raises IndexError on CPU, and gives NaN on a GPU.
    """
    return operator(*prepare(value, spatial_shapes, level_start_index, sampling_locations, attention_weights))
