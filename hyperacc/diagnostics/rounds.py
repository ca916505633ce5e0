"""Tells which optimizer's step ends a training step, where several follow one backward pass."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any


class Rounds:
    def __init__(self) -> None:
        #: The optimizer that stepped last, or None.
        self.last: Callable[[], Any] = lambda: None
        self._ended = False
        #: Optimizers after which another one steps on the same gradients.
        self._followed: weakref.WeakSet[Any] = weakref.WeakSet()

    def ends_with(self, optimizer: Any, after_backward: bool) -> bool:
        """Note that the optimizer has stepped. True if that ends a step."""
        last = self.last()
        if optimizer is not last:
            self.last = weakref.ref(optimizer)
        if optimizer is last:
            self._followed.discard(optimizer)
        elif last is not None and not after_backward:
            self._followed.add(last)
            self._followed.discard(optimizer)
            if self._ended:  # before it was known that this one follows
                return False
        self._ended = optimizer not in self._followed
        return self._ended
