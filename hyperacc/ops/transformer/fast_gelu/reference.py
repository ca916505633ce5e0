"""GELU of the tanh form in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor


def forward(x: Tensor) -> Tensor:
    return torch.ops.aten.gelu(x, approximate="tanh")  # F.gelu may be patched to lead here


def allocate(x: Tensor) -> tuple[Tensor]:
    return (x.new_empty(x.shape),)
