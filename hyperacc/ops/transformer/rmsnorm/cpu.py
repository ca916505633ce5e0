"""Binds csrc/transformer/rmsnorm.cpp."""

from __future__ import annotations

import torch
from torch import Tensor

from hyperacc.hardware.native import Kernel
from hyperacc.ops.core.types import Grads, Needs, Tensors
from hyperacc.ops.transformer.rmsnorm.reference import dtypes, scale

_forward = Kernel("ha_rms_norm_forward")
_backward = Kernel("ha_rms_norm_backward")


def forward(outputs: Tensors, x: Tensor, weight: Tensor | None, eps: float, offset: float, cast: str) -> None:
    y, rstd = outputs
    types = x.dtype, y.dtype, dtypes(x, weight, cast)[0]
    _forward(x.contiguous(), scale(x, weight, offset), y, rstd, rstd.numel(), x.shape[-1], eps, *types)


def backward(
    grad: Tensor,
    stash: Tensors,
    needs: Needs,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float,
    cast: str,
) -> Grads:
    (rstd,) = stash
    rows, width = rstd.numel(), x.shape[-1]
    blocks = max(1, min(rows // 16, x.numel() // 32768, 128))
    dx = x.new_empty(x.shape)
    partial = x.new_empty((blocks, width), dtype=torch.float32) if needs[1] else None
    inputs = grad.contiguous(), x.contiguous(), scale(x, weight, offset), rstd.contiguous()
    _backward(*inputs, dx, partial, rows, width, blocks, x.dtype, grad.dtype, dtypes(x, weight, cast)[0])
    return dx, None if partial is None or weight is None else partial.sum(0).to(weight.dtype)
