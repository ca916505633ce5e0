"""The functions that cannot tell layouts apart. Every other one sees stock's.

Each gives the same values in either layout, returns no alias of its input, and draws no random numbers.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _functions(owners: tuple[Any, ...], names: str) -> frozenset[Any]:
    return frozenset(
        getattr(owner, name) for owner in owners for name in names.split() if hasattr(owner, name)
    )


CONVOLUTIONS = _functions((torch,), "conv2d conv_transpose2d")

#: They read neither values nor strides.
METADATA = _functions(
    (Tensor,), "dim size numel ndimension is_floating_point __len__ new_empty new_zeros new_ones"
)
METADATA |= {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad", "is_cuda")
}

_ACTIVATIONS = "relu relu6 leaky_relu elu gelu silu mish hardswish hardsigmoid hardtanh sigmoid tanh clamp"
_ARITHMETIC = "add sub mul div"
_POOLS = "max_pool2d avg_pool2d adaptive_avg_pool2d mean"

#: They return a new tensor, or with `inplace=True` their first argument.
COMPUTING = _functions(
    (torch, F, Tensor), f"{_ACTIVATIONS} {_ARITHMETIC} {_POOLS} batch_norm interpolate cat"
)

#: They write to their first argument.
IN_PLACE = _functions(
    (torch, F, Tensor), " ".join(f"{name}_" for name in f"{_ACTIVATIONS} {_ARITHMETIC}".split())
)

#: They return parts of their first argument.
SPLITS = _functions((torch, Tensor), "chunk split")

_DROPOUTS = _functions((F,), "dropout dropout2d")


def does_nothing(function: Any, kwargs: dict[str, Any]) -> bool:
    """True for a dropout that is off, which returns its input."""
    return function in _DROPOUTS and not (kwargs.get("training", True) and kwargs.get("p", 0.5))
