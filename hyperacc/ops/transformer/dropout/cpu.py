"""Binds csrc/transformer/dropout.cpp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hyperacc.hardware.native import Kernel
from hyperacc.ops.transformer.dropout.reference import threshold

_kernel = Kernel("ha_dropout", "ppppiifi")


def forward(outputs: Sequence[Tensor], x: Tensor, residual: Tensor | None, seed: Tensor, p: float) -> None:
    added = None if residual is None else residual.contiguous()
    _kernel(x.contiguous(), added, outputs[0], seed, x.numel(), threshold(p), 1 / (1 - p), x.dtype)


def backward(grad: Tensor, stash: Any, needs: Any, x: Tensor, residual: None, seed: Tensor, p: float) -> Any:
    forward(results := [grad.new_empty(grad.shape)], grad, None, seed, p)
    return results
