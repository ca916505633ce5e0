"""Gated activations in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from hyperacc.ops.transformer.fast_gelu import reference as gelu_reference


def forward(gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
    wide = gate.to(torch.promote_types(gate.dtype, torch.float32))
    return ((gelu_reference.forward(wide) if gelu else torch.nn.functional.silu(wide)) * up).to(gate.dtype)


def allocate(gate: Tensor, up: Tensor, gelu: bool) -> tuple[Tensor]:
    return (gate.new_empty(gate.shape),)
