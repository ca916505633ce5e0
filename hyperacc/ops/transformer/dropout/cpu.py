"""Binds csrc/transformer/dropout.cpp."""

from __future__ import annotations

from torch import Tensor

from hyperacc.hardware.native import Kernel
from hyperacc.ops.core.types import Grads, Needs, Tensors
from hyperacc.ops.transformer.dropout.reference import threshold

_kernel = Kernel("ha_dropout")


def forward(outputs: Tensors, x: Tensor, residual: Tensor | None, seed: Tensor, p: float) -> None:
    added = None if residual is None else residual.contiguous()
    _kernel(x.contiguous(), added, outputs[0], seed, x.numel(), threshold(p), 1 / (1 - p), x.dtype)


def backward(
    grad: Tensor, stash: Tensors, needs: Needs, x: Tensor, residual: None, seed: Tensor, p: float
) -> Grads:
    results = [grad.new_empty(grad.shape)]
    forward(results, grad, None, seed, p)
    return results
