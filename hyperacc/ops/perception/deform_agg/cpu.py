"""Binds csrc/perception/deform_agg.cpp."""

from __future__ import annotations

from torch import Tensor

from hyperacc.hardware.native import Argument, Kernel, struct
from hyperacc.ops.core.types import Grads, Needs, Tensors

_ERROR = "a level's shape and start do not fit in the rows of features"
_forward = Kernel("ha_deform_agg_forward", _ERROR)
_backward = Kernel("ha_deform_agg_backward", _ERROR)


def _operands(inputs: Tensors) -> list[Argument]:
    features, *_, weights = inputs
    return [struct(*features.shape, *weights.shape[1:]), *(t.contiguous() for t in inputs)]


def forward(outputs: Tensors, *inputs: Tensor) -> None:
    _forward(*_operands(inputs), outputs[0])


def backward(grad: Tensor, stash: Tensors, needs: Needs, *inputs: Tensor) -> Grads:
    features, _, _, locations, weights = inputs
    d_features, d_locations, d_weights = (t.new_empty(t.shape) for t in (features, locations, weights))
    _backward(*_operands(inputs), grad.contiguous(), d_features, d_locations, d_weights)
    return d_features, None, None, d_locations, d_weights
