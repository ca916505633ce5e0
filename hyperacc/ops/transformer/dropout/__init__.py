"""Dropout without a stored mask."""

from __future__ import annotations

import torch
from torch import Tensor

from hyperacc.hardware.backends import is_plain
from hyperacc.ops.core import layout
from hyperacc.ops.core.operator import Operator

__all__ = ["dropout", "dropout_add"]

_operator = Operator(
    "dropout", __name__, "Tensor x, Tensor? residual, Tensor seed, float p", linear=True, residual=True
)


def draw_seed(device: torch.device) -> Tensor:
    """From the device's generator, so that `manual_seed` and activation checkpointing replay the mask."""
    return torch.randint(2**63 - 1, (), device=device)


def seeded(x: Tensor, residual: Tensor | None, seed: Tensor, p: float) -> Tensor:
    if residual is not None and (residual.shape, residual.dtype) == (x.shape, x.dtype):
        return layout.elementwise(lambda a, b: _operator(a, b, seed, p), x, residual)
    dropped = layout.elementwise(lambda a: _operator(a, None, seed, p), x)
    return dropped if residual is None else dropped + residual


def _dropout(x: Tensor, residual: Tensor | None, p: float, training: bool) -> Tensor:
    if not 0 <= p <= 1:
        raise ValueError(f"p must be between 0 and 1, got {p}")
    if training and 0 < p < 1 and not torch.compiler.is_compiling() and is_plain((x, residual)):
        if not x.is_floating_point():
            raise ValueError(f"x must be floating-point, got {x.dtype}")
        return seeded(x, residual, draw_seed(x.device), float(p))
    dropped = torch.dropout(x, p, training)
    return dropped if residual is None else dropped + residual


def dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """`F.dropout`, with other random numbers. The mask does not depend on the number of threads."""
    return _dropout(x, None, p, training)


def dropout_add(x: Tensor, residual: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """`dropout(x, p, training) + residual` in one pass."""
    return _dropout(x, residual, p, training)
