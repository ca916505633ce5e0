"""Counter-based dropout in plain PyTorch.

A value's hash multiplies its index three times, with the constants of Chris Wellons' `triple32`. Half of the
64-bit seed enters at the start and half in the middle: with the first alone, the masks of two seeds would be
the same sequence in another order.
"""

from __future__ import annotations

import torch
from torch import Tensor

_LOW = 0xFFFFFFFF


def threshold(p: float) -> int:
    return min(round(p * 2**31), 2**31 - 1)


def forward(x: Tensor, residual: Tensor | None, seed: Tensor, p: float) -> Tensor:
    index = torch.arange(x.numel(), device=x.device).view(x.shape)
    h = (((index ^ seed) & _LOW) * 0xED5AD4BB) & _LOW
    h = (((h ^ (h >> 16)) + (seed >> 32) + (index >> 32)) * 0xAC4C1B51) & _LOW
    hashed = ((h ^ (h >> 15)) * 0x31848BAB) & _LOW
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    dropped = wide * (hashed >> 1 >= threshold(p)) * (1 / (1 - p))
    return (dropped if residual is None else dropped + residual).to(x.dtype)


def allocate(x: Tensor, residual: Tensor | None, seed: Tensor, p: float) -> tuple[Tensor]:
    return (x.new_empty(x.shape),)
