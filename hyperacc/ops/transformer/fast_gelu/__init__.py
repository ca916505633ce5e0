"""GELU of the tanh form."""

import torch
from torch import Tensor

from hyperacc.ops.core import layout
from hyperacc.ops.core.operator import Operator, like_input
from hyperacc.ops.transformer.gated_mlp import cpu as gated_cpu

__all__ = ["fast_gelu"]


def reference(x: Tensor) -> Tensor:
    return torch.ops.aten.gelu(x, approximate="tanh")  # F.gelu may be patched to lead here


#: The gated kernel without its second input.
_operator = Operator("fast_gelu", reference, like_input, gated_cpu)


def fast_gelu(x: Tensor) -> Tensor:
    """A fused `F.gelu(x, approximate="tanh")`, for `x` of any shape.

    Returns `0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))`.
    """
    if not x.is_floating_point():
        raise ValueError(f"x must be floating-point, got {x.dtype}")
    return layout.elementwise(_operator, x)
