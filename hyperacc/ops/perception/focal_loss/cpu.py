"""Binds csrc/perception/focal_loss.cpp."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from hyperacc.hardware.native import Kernel
from hyperacc.ops.core.types import Grads, Needs, Tensors

_ERROR = "a class in target is out of range"
_softmax = Kernel("ha_softmax_focal_loss", _ERROR)
_sigmoid = Kernel("ha_sigmoid_focal_loss", _ERROR)


def _run(
    grad: Tensor | None,
    result: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    gamma: float,
    alpha: float,
    softmax: bool,
) -> None:
    labels = (None, target.float()) if target.is_floating_point() else (target, None)
    inputs = (logits, *labels, None if weight is None else weight.float(), grad)
    tensors = (None if t is None else t.contiguous() for t in inputs)
    kernel = _softmax if softmax else _sigmoid
    kernel(*tensors, result, *logits.shape, gamma, alpha, logits.dtype)


def forward(outputs: Tensors, *arguments: Any) -> None:
    _run(None, outputs[0], *arguments)


def backward(grad: Tensor, stash: Tensors, needs: Needs, logits: Tensor, *rest: Any) -> Grads:
    result = logits.new_empty(logits.shape)
    _run(grad, result, logits, *rest)
    return result, None, None
