"""Tells which optimizer's step ends a training step, where several follow one backward pass."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from hyperacc.compat.torch import optim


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


class StepClock:
    """Calls `step_ended` once for each training step, knowing only of optimizers' steps.

    The optimizers that step without a forward pass between them share a step, and the last of them ends
    it. Which one is last is learnt from the step before. So the first step ends with its first optimizer,
    and a step whose usual last optimizer stays out ends late, when the next one's first has stepped.
    """

    def __init__(self, step_ended: Callable[[], None]) -> None:
        self._step_ended = step_ended
        self._rounds = Rounds()
        #: The optimizers of the present step, and whether its end has been told.
        self._members: weakref.WeakSet[Any] = weakref.WeakSet()
        self._told = True
        #: How many graph nodes had been made at the last optimizer's step. None if that is not known.
        self._nodes: int | None = None
        self._stepping = False
        #: The latest backward pass inside which an optimizer has stepped, until the outermost one ends.
        self._backward: int | None = None

    def before(self) -> None:
        self._stepping = True

    def after(self, optimizer: Any) -> None:
        stepping, self._stepping = self._stepping, False
        if (backward := optim.backward_pass()) is not None:
            if backward != self._backward:
                self._backward = backward
                optim.after_backward(self._backward_ended)
        elif stepping or optimizer is not self._rounds.last():  # else a subclass has called `super().step`
            before, self._nodes = self._nodes, optim.graph_nodes_made()
            self._note(optimizer, before not in (None, self._nodes))

    def _backward_ended(self) -> None:
        """All the optimizers inside a backward pass count as one, for which the clock itself stands."""
        if self._backward is not None:
            self._backward = self._nodes = None  # this may be autograd's thread, which counts its own nodes
            self._note(self, True)

    def _note(self, optimizer: Any, after_forward: bool) -> None:
        begins = after_forward or optimizer in self._members or not self._members
        if begins:
            overdue, self._told = not self._told, False
            self._members.clear()
            if overdue:
                self._step_ended()
        self._members.add(optimizer)
        if self._rounds.ends_with(optimizer, begins) and not self._told:
            self._told = True
            self._step_ended()
