"""The activations that csrc/layers/activations.h computes, and the calls of torch that stand for them."""

import enum
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Kind(enum.IntEnum):
    IDENTITY, CLAMP, LEAKY_RELU, HARDSWISH, SILU, GELU = range(6)


class Activation(NamedTuple):
    kind: Kind
    #: A clamp's limits. The first is also a leaky ReLU's slope.
    first: float = 0.0
    second: float = 0.0

    def reference(self, x: Tensor) -> Tensor:
        if self.kind is Kind.CLAMP:
            return F.hardtanh(x, self.first, self.second)
        if self.kind is Kind.LEAKY_RELU:
            return F.leaky_relu(x, self.first)
        if self.kind is Kind.HARDSWISH:
            return F.hardswish(x)
        if self.kind is Kind.SILU:
            return F.silu(x)
        return F.gelu(x) if self.kind is Kind.GELU else x


IDENTITY, RELU, RELU6 = (
    Activation(Kind.IDENTITY),
    Activation(Kind.CLAMP, 0, math.inf),
    Activation(Kind.CLAMP, 0, 6),
)


def _hardtanh(min_val: Any, max_val: Any) -> Activation | None:
    is_plain = {type(min_val), type(max_val)} <= {int, float} and min_val < max_val
    return Activation(Kind.CLAMP, min_val, max_val) if is_plain else None


def _leaky_relu(negative_slope: Any) -> Activation | None:
    is_plain = type(negative_slope) in (int, float) and negative_slope >= 0
    return Activation(Kind.LEAKY_RELU, negative_slope) if is_plain else None


#: For each function, what reads the keywords that a function mode sees, apart from `inplace`.
READERS: dict[Callable[..., Any], Callable[..., Activation | None]] = {
    **dict.fromkeys((F.relu, torch.relu, Tensor.relu, torch.relu_, Tensor.relu_), lambda: RELU),
    F.relu6: lambda: RELU6,
    F.hardtanh: _hardtanh,
    F.leaky_relu: _leaky_relu,
    F.hardswish: lambda: Activation(Kind.HARDSWISH),
    F.silu: lambda: Activation(Kind.SILU),
    # `fast_gelu` may have patched `F.gelu`, which a function mode then does not see.
    inspect.unwrap(F.gelu): lambda approximate="none": (
        Activation(Kind.GELU) if approximate == "none" else None
    ),
}
