"""Binds csrc/perception/focal_loss.cpp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hyperacc.hardware.native import Kernel

_ERROR = "a class in target is out of range"
_KERNELS = {form: Kernel(f"ha_{form}_focal_loss", "ppppppiiffi", _ERROR) for form in ("softmax", "sigmoid")}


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
    _KERNELS["softmax" if softmax else "sigmoid"](*tensors, result, *logits.shape, gamma, alpha, logits.dtype)


def forward(outputs: Sequence[Tensor], *arguments: Any) -> None:
    _run(None, outputs[0], *arguments)


def backward(grad: Tensor, stash: Any, needs: Any, logits: Tensor, *rest: Any) -> Any:
    _run(grad, result := logits.new_empty(logits.shape), logits, *rest)
    return result, None, None
