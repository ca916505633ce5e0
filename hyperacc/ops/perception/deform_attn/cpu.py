"""Binds csrc/perception/deform_attn.cpp."""

from __future__ import annotations

import torch
from torch import Tensor

from hyperacc.hardware.native import Argument, Kernel, struct
from hyperacc.ops.core.types import Grads, Needs, Tensors

_ERROR = "a level's shape and start do not fit in the rows of value"
_forward = Kernel("ha_deform_attn_forward", _ERROR)
_backward = Kernel("ha_deform_attn_backward", _ERROR)


def _operands(inputs: Tensors) -> list[Argument]:
    value, shapes, starts, locations, weights = inputs
    tensors = [t.contiguous() for t in (value, shapes, starts, locations.float(), weights.float())]
    _, queries, _, levels, points = weights.shape
    return [struct(*value.shape, queries, levels, points), *tensors]


def forward(outputs: Tensors, *inputs: Tensor) -> None:
    _forward(*_operands(inputs), outputs[0], inputs[0].dtype)


def backward(grad: Tensor, stash: Tensors, needs: Needs, *inputs: Tensor) -> Grads:
    value, _, _, locations, weights = inputs
    d_value = value.new_empty(value.shape)
    d_locations, d_weights = (t.new_empty(t.shape, dtype=torch.float32) for t in (locations, weights))
    _backward(*_operands(inputs), grad.contiguous(), d_value, d_locations, d_weights, value.dtype)
    return d_value, None, None, d_locations.to(locations.dtype), d_weights.to(weights.dtype)
