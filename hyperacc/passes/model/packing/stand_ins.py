"""Shows Dynamo an ordinary tensor in the place of each deferred argument, so that blocks share one graph.

A stand-in's memory is never written, since the graph gets the deferred tensor. Gradients pass through it.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from hyperacc.compat.torch import subclass
from hyperacc.passes.model.deferred.tensor import Deferred


def _blank(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return _blank(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return grad


class StandIns:
    """For one call."""

    def __init__(self) -> None:
        self._pairs: dict[int, tuple[weakref.ref[Tensor], Deferred]] = {}

    def of(self, value: Any) -> Any:
        if not isinstance(value, Deferred):
            return value
        for reference, real in self._pairs.values():
            if real is value:
                return reference()
        with subclass.as_base_class():
            has_grad = value.requires_grad and torch.is_grad_enabled()
            blank = _StandIn.apply(value) if has_grad else _blank(value).requires_grad_(value.requires_grad)
        self._pairs[id(blank)] = weakref.ref(blank), value
        return blank

    def real(self, value: Any) -> Any:
        reference, real = self._pairs.get(id(value), (None, None))
        return real if reference and reference() is value else value

    def has_survivors(self) -> bool:
        return any(reference() is not None for reference, _ in self._pairs.values())

    def fill_survivors(self) -> None:
        """For a block that has stored its argument."""
        for reference, real in self._pairs.values():
            if (blank := reference()) is not None:
                blank.data = real.plain
