"""Binds csrc/transformer/cross_entropy.cpp."""

from __future__ import annotations

from torch import Tensor

from hyperacc.compat.torch.tensors import read_address
from hyperacc.hardware.native import Kernel
from hyperacc.ops.core.types import Grads, Needs, Tensors

_forward = Kernel("ha_cross_entropy_forward")
_backward = Kernel("ha_cross_entropy_backward")


def forward(outputs: Tensors, logits: Tensor, target: Tensor, ignore_index: int, smoothing: float) -> None:
    logits, target = logits.contiguous(), target.contiguous()
    _forward(read_address(logits), target, *outputs, *logits.shape, ignore_index, smoothing, logits.dtype)


def backward(
    grad: Tensor,
    stash: Tensors,
    needs: Needs,
    logits: Tensor,
    target: Tensor,
    *settings: float,
    reuse: bool = False,
) -> Grads:
    """With `reuse`, the logits are the caller's own contiguous scratch, and become their gradient."""
    result = logits if reuse else logits.new_empty(logits.shape)
    grad, logits, target, stats = (t.contiguous() for t in (grad, logits, target, stash[0]))
    _backward(grad, read_address(logits), target, stats, result, *logits.shape, *settings, logits.dtype)
    return (result,)
