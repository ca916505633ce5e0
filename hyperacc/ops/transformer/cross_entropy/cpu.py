"""Binds csrc/transformer/cross_entropy.cpp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hyperacc.compat.torch.tensors import read_address
from hyperacc.hardware.native import Kernel

_forward = Kernel("ha_cross_entropy_forward", "ppppiiifi")
_backward = Kernel("ha_cross_entropy_backward", "pppppiiifi")


def forward(outputs: Sequence[Tensor], logits: Tensor, target: Tensor, *settings: Any) -> None:
    logits = logits.contiguous()
    _forward(read_address(logits), target.contiguous(), *outputs, *logits.shape, *settings, logits.dtype)


def backward(
    grad: Tensor, stash: Any, needs: Any, logits: Tensor, target: Tensor, *settings: Any, reuse: bool = False
) -> Any:
    """With `reuse`, the logits are the caller's own contiguous scratch, and become their gradient."""
    result = logits if reuse else logits.new_empty(logits.shape)
    grad, logits, target, sums = (t.contiguous() for t in (grad, logits, target, stash[0]))
    _backward(grad, read_address(logits), target, sums, result, *logits.shape, *settings, logits.dtype)
    return (result,)
