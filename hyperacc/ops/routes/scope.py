"""Answers calls of a function of `torch.nn.functional`, but only those made inside chosen modules.

The function is replaced while such a module's `forward` runs. Other code, TorchScript and other threads
get torch's own.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc.ops.replacement import Gate, Site
from hyperacc.swapping import surrounding


def _overrides_torch(value: Any) -> bool:
    return type(value) not in (Tensor, nn.Parameter) and hasattr(type(value), "__torch_function__")


class Scope:
    """`intercept(gate, *args, **kwargs)` answers a call, or returns None to pass it on."""

    def __init__(self, feature: str, name: str, intercept: Callable[..., Any]) -> None:
        self.stock = stock = getattr(nn.functional, name)
        self._name, self._mixin = name, surrounding(feature, self._opened)
        self._lock, self._users = threading.Lock(), 0
        self._thread = thread = threading.local()

        @functools.wraps(stock)
        def answer(*args: Any, **kwargs: Any) -> Any:
            gate = None if torch.compiler.is_compiling() else getattr(thread, "gate", None)
            result = None if gate is None else intercept(gate, *args, **kwargs)
            return stock(*args, **kwargs) if result is None else result

        self._answer = answer

    def site(self, module: nn.Module) -> Site:
        return Site(module, self._mixin)

    @contextlib.contextmanager
    def _opened(self, gate: Gate, arguments: tuple[Any, ...]) -> Iterator[None]:
        # Whoever has wrapped the function must see its calls, and tracers and subclasses test its identity.
        foreign = getattr(nn.functional, self._name) not in (self.stock, self._answer)
        if foreign or any(map(_overrides_torch, arguments)):
            gate.leave_alone(f"calls are left to other code that handles F.{self._name}")
            yield
            return
        outer, self._thread.gate = getattr(self._thread, "gate", None), gate
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)
            self._thread.gate = outer

    def _count(self, change: int) -> None:
        with self._lock:
            self._users += change
            if getattr(nn.functional, self._name) in (self.stock, self._answer):
                setattr(nn.functional, self._name, self._answer if self._users else self.stock)
