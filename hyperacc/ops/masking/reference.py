"""Counter-based dropout in plain PyTorch.

A value's hash is two rounds of Chris Wellons' `lowbias32` mixer over its index, each keyed by half of the
64-bit seed. With one round, the masks of two seeds would be the same sequence in another order.
"""

from __future__ import annotations

import torch
from torch import Tensor

_LOW = 0xFFFFFFFF


def _mix(h: Tensor) -> Tensor:
    h = ((h ^ (h >> 16)) * 0x7FEB352D) & _LOW
    h = ((h ^ (h >> 15)) * 0x846CA68B) & _LOW
    return h ^ (h >> 16)


def threshold(p: float) -> int:
    return min(round(p * 2**31), 2**31 - 1)


def forward(x: Tensor, residual: Tensor | None, seed: Tensor, p: float) -> Tensor:
    index = torch.arange(x.numel(), device=x.device).view(x.shape)
    hashed = _mix((_mix((index ^ seed) & _LOW) + (seed >> 32) + (index >> 32)) & _LOW)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    dropped = wide * (hashed >> 1 >= threshold(p)) * (1 / (1 - p))
    return (dropped if residual is None else dropped + residual).to(x.dtype)


def allocate(x: Tensor, residual: Tensor | None, seed: Tensor, p: float) -> tuple[Tensor]:
    return (x.new_empty(x.shape),)
