"""Sparse4D's aggregation of features from several cameras and levels."""

import torch
from torch import Tensor

from hyperacc.hardware.native import Argument, Kernel, struct
from hyperacc.ops.core.arguments import sent_to
from hyperacc.ops.core.operator import Grads, Kernels, Needs, Operator, Tensors
from hyperacc.ops.perception import bilinear

__all__ = ["deformable_aggregation"]


def reference(features: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    batch, anchors, channels, groups = *weights.shape[:2], features.shape[2], weights.shape[-1]
    if not (weights.numel() and channels):
        zero = sum(t[:0].sum() for t in (features, locations, weights))  # gives each a gradient
        return features.new_zeros(batch, anchors, channels) + zero
    seen = ((locations > 0) & (locations < 1)).all(-1)
    weights = weights.masked_fill(~seen[..., None, None], 0)
    total = features.new_zeros(batch, groups, channels // groups, anchors)
    each_level = weights.permute(3, 4, 0, 5, 1, 2).flatten(0, 1).unbind()
    for index, maps in enumerate(bilinear.levels(features, shapes, starts)):
        samples = bilinear.sample(maps, locations[:, :, :, index // weights.shape[4]])
        total = total + (samples.unflatten(1, (groups, -1)) * each_level[index][:, :, None]).sum(-1)
    return total.flatten(1, 2).transpose(1, 2).contiguous()


def allocate(features: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor) -> Tensors:
    return (features.new_empty((*weights.shape[:2], features.shape[2])),)


_BAD_INDEX = "a level's shape and start do not fit in the rows of features"
_forward_kernel = Kernel("ha_deform_agg_forward", _BAD_INDEX)
_backward_kernel = Kernel("ha_deform_agg_backward", _BAD_INDEX)


def _operands(inputs: Tensors) -> list[Argument]:
    features, *_, weights = inputs
    return [struct(*features.shape, *weights.shape[1:]), *(t.contiguous() for t in inputs)]


def _cpu_forward(outputs: Tensors, *inputs: Tensor) -> None:
    _forward_kernel(*_operands(inputs), outputs[0])


def _cpu_backward(grad: Tensor, stash: Tensors, needs: Needs, *inputs: Tensor) -> Grads:
    features, _, _, locations, weights = inputs
    d_features, d_locations, d_weights = (t.new_empty(t.shape) for t in (features, locations, weights))
    _backward_kernel(*_operands(inputs), grad.contiguous(), d_features, d_locations, d_weights)
    return d_features, None, None, d_locations, d_weights


#: Binds csrc/perception/deform_agg.cpp.
cpu = Kernels(_cpu_forward, _cpu_backward)
_NAME, _DTYPES = "deformable_aggregation", (torch.float32,)
operator = Operator(_NAME, reference, allocate, cpu, dtypes=_DTYPES, gathers=True, atomic=True, opaque=True)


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
    shapes, starts = (sent_to(t, features.device, torch.int64) for t in (shapes, starts))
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
    """Sparse4D's deformable aggregation: a weighted sum of bilinear samples over points, cameras and levels.

    It takes the layouts of Sparse4D v3 and v2. There are A anchors with P points each (v2: Q points), K
    cameras, L feature levels with S pixels in all for each camera, and C channels in G groups.

    - `features`: `[B, K*S, C]` (v2: `[B, K, S, C]`), the flattened feature maps.
    - `spatial_shape`: `[K, L, 2]` (v2: `[L, 2]`), each map's height and width.
    - `scale_start_index`: `[K, L]` (v2: `[L]`), the index in `features` of each map's first pixel.
    - `sampling_location`: `[B, A, P, K, 2]` (v2: `[B, Q, K, 2]`), as (x, y). A location counts only if both
      lie strictly between 0 and 1.
    - `weights`: `[B, A, P, K, L, G]` (v2: `[B, Q, K, L, G]`).

    Returns `[B, A, C]` (v2: `[B, Q, C]`) in at least float32. A map that does not fit into `features` raises
    IndexError on CPU, and fails a device-side assertion on a GPU.
    """
    return operator(*prepare(features, spatial_shape, scale_start_index, sampling_location, weights))
