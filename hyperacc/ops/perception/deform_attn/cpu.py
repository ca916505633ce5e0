"""Binds csrc/perception/deform_attn.cpp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hyperacc.hardware.native import Kernel, struct

_ERROR = "a level's shape and start do not fit in the rows of value"
_forward = Kernel("ha_deform_attn_forward", "pppppppi", _ERROR)
_backward = Kernel("ha_deform_attn_backward", "ppppppppppi", _ERROR)


def _inputs(value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor) -> list[Any]:
    tensors = [t.contiguous() for t in (value, shapes, starts, locations.float(), weights.float())]
    return [struct(*value.shape, weights.shape[1], *weights.shape[3:]), *tensors]


def forward(outputs: Sequence[Tensor], value: Tensor, *rest: Tensor) -> None:
    _forward(*_inputs(value, *rest), outputs[0], value.dtype)


def backward(grad: Tensor, stash: Any, needs: Any, value: Tensor, *rest: Tensor) -> Any:
    grad_value = value.new_empty(value.shape)
    others = [t.new_empty(t.shape, dtype=torch.float32) for t in rest[2:]]
    _backward(*_inputs(value, *rest), grad.contiguous(), grad_value, *others, value.dtype)
    return grad_value, None, None, *(g.to(t.dtype) for g, t in zip(others, rest[2:], strict=True))
