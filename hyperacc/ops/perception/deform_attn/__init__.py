"""Multi-scale deformable attention."""

import torch
from torch import Tensor

from hyperacc.hardware.native import Argument, Kernel, struct
from hyperacc.ops.core.arguments import sent_to
from hyperacc.ops.core.operator import Grads, Kernels, Needs, Operator, Tensors
from hyperacc.ops.perception import bilinear

__all__ = ["ms_deform_attn"]


def reference(value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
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


def allocate(value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor) -> Tensors:
    return (value.new_empty((*weights.shape[:2], value.shape[2] * value.shape[3])),)


_BAD_INDEX = "a level's shape and start do not fit in the rows of value"
_forward_kernel = Kernel("ha_deform_attn_forward", _BAD_INDEX)
_backward_kernel = Kernel("ha_deform_attn_backward", _BAD_INDEX)


def _operands(inputs: Tensors) -> list[Argument]:
    value, shapes, starts, locations, weights = inputs
    tensors = [t.contiguous() for t in (value, shapes, starts, locations.float(), weights.float())]
    _, queries, _, levels, points = weights.shape
    return [struct(*value.shape, queries, levels, points), *tensors]


def _cpu_forward(outputs: Tensors, *inputs: Tensor) -> None:
    _forward_kernel(*_operands(inputs), outputs[0], inputs[0].dtype)


def _cpu_backward(grad: Tensor, stash: Tensors, needs: Needs, *inputs: Tensor) -> Grads:
    value, _, _, locations, weights = inputs
    d_value = value.new_empty(value.shape)
    d_locations, d_weights = (t.new_empty(t.shape, dtype=torch.float32) for t in (locations, weights))
    _backward_kernel(*_operands(inputs), grad.contiguous(), d_value, d_locations, d_weights, value.dtype)
    return d_value, None, None, d_locations.to(locations.dtype), d_weights.to(weights.dtype)


#: Binds csrc/perception/deform_attn.cpp.
cpu = Kernels(_cpu_forward, _cpu_backward)
operator = Operator("ms_deform_attn", reference, allocate, cpu, gathers=True, atomic=True, opaque=True)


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
    return [value, *(sent_to(t, value.device, torch.int64) for t in (shapes, starts)), locations, weights]


def ms_deform_attn(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """Deformable DETR's multi-scale deformable attention: a weighted sum of bilinear samples from each level.

    There are Q queries, M heads of D channels, L feature levels with S pixels in all, and P points per level.

    - `value`: `[B, S, M, D]`, the flattened feature maps.
    - `spatial_shapes`: `[L, 2]`, each level's height and width.
    - `level_start_index`: `[L]`, the index in S of each level's first pixel.
    - `sampling_locations`: `[B, Q, M, L, P, 2]`, as (x, y) from 0 to 1. Samples outside a map or at NaN are
      zero.
    - `attention_weights`: `[B, Q, M, L, P]`.

    Returns `[B, Q, M * D]` in the dtype of `value`. A level that does not fit into S raises IndexError on
    CPU, and fails a device-side assertion on a GPU.
    """
    return operator(*prepare(value, spatial_shapes, level_start_index, sampling_locations, attention_weights))
