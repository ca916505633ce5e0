"""The activation and product of gated MLPs. Backward recomputes the activation instead of keeping it."""

from __future__ import annotations

import torch
from torch import Tensor

from hyperacc.ops.core import layout
from hyperacc.ops.core.operator import Operator

__all__ = ["geglu", "swiglu"]

_operator = Operator("gated", __name__, "Tensor gate, Tensor up, bool gelu")


def gated(gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
    if gate.shape != up.shape or not (gate.is_floating_point() and up.is_floating_point()):
        got = f"{gate.dtype}{list(gate.shape)} and {up.dtype}{list(up.shape)}"
        raise ValueError(f"gate and up must be floating-point tensors of one shape, got {got}")
    dtype = torch.promote_types(gate.dtype, up.dtype)
    return layout.elementwise(lambda *pair: _operator(*pair, gelu), gate.to(dtype), up.to(dtype))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`."""
    return gated(gate, up, False)


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    """`gelu(gate, approximate="tanh") * up`."""
    return gated(gate, up, True)
