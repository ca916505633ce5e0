"""Binds csrc/perception/deform_agg.cpp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hyperacc.hardware.native import Kernel, struct

_ERROR = "a level's shape and start do not fit in the rows of features"
_forward = Kernel("ha_deform_agg_forward", "ppppppp", _ERROR)
_backward = Kernel("ha_deform_agg_backward", "pppppppppp", _ERROR)


def _inputs(tensors: Sequence[Tensor]) -> list[Any]:
    return [struct(*tensors[0].shape, *tensors[4].shape[1:]), *(t.contiguous() for t in tensors)]


def forward(outputs: Sequence[Tensor], *tensors: Tensor) -> None:
    _forward(*_inputs(tensors), outputs[0])


def backward(grad: Tensor, stash: Any, needs: Any, *tensors: Tensor) -> Any:
    features, locations, weights = (tensors[i].new_empty(tensors[i].shape) for i in (0, 3, 4))
    _backward(*_inputs(tensors), grad.contiguous(), features, locations, weights)
    return features, None, None, locations, weights
