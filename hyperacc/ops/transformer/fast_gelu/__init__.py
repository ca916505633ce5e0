"""GELU of the tanh form."""

from __future__ import annotations

from torch import Tensor

from hyperacc.ops.core import layout
from hyperacc.ops.core.operator import Operator

__all__ = ["fast_gelu"]

_operator = Operator("fast_gelu", __name__, "Tensor x")


def fast_gelu(x: Tensor) -> Tensor:
    """`0.5 x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x**3)))`, which is `F.gelu(x, approximate="tanh")`."""
    if not x.is_floating_point():
        raise ValueError(f"x must be floating-point, got {x.dtype}")
    return layout.elementwise(_operator, x)
