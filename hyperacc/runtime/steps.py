"""Decides when a training step ends. `compat.torch.steps` feeds the clock, and is where to subscribe."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from hyperacc.runtime.weak import WeakIdSet

if TYPE_CHECKING:
    from torch.optim import Optimizer


class StepClock:
    """Tells its listeners once of each training step, knowing only of optimizers' steps.

    The optimizers that step without a forward pass between them share a step, and the last of them ends
    it. Which one is last is learnt from the step before. So the first step ends with its first optimizer,
    and a step whose usual last optimizer stays out ends late, when the next one's first has stepped.
    """

    def __init__(self) -> None:
        self.on_optimizer_begins: list[Callable[[], None]] = []
        self.on_optimizer_stepped: list[Callable[[Optimizer], None]] = []
        self.on_step_ended: list[Callable[[Optimizer], None]] = []
        #: An optimizer's `step` has begun. Compiled code sets this too.
        self.in_optimizer = False
        #: An optimizer has stepped inside a compiled graph, where nobody was told. The reader resets it.
        self.stepped_in_graph = False
        #: The optimizers of the present step, the latest of them, and whether the step's end has been told.
        self._members: WeakIdSet[object] = WeakIdSet()
        self._latest: Callable[[], object] = lambda: None
        self._told = True
        #: Optimizers after which another one has stepped on the same gradients.
        self._followed: WeakIdSet[object] = WeakIdSet()
        #: How many graph nodes had been made at the latest optimizer's step. None if that is not known.
        self._graph_nodes: int | None = None

    def optimizer_begins(self) -> None:
        if not self.in_optimizer:
            self.in_optimizer = True
            for listener in self.on_optimizer_begins:
                listener()

    def optimizer_stepped(self, optimizer: Optimizer, graph_nodes: int | None) -> None:
        """`graph_nodes` rises with each forward pass. None inside backward, until `backward_ended`."""
        began, self.in_optimizer = self.in_optimizer, False
        if not began and optimizer is self._latest():
            return  # a subclass's `step` around `super().step()`, which has been counted
        for listener in self.on_optimizer_stepped:
            listener(optimizer)
        if graph_nodes is not None:
            before, self._graph_nodes = self._graph_nodes, graph_nodes
            self._add(optimizer, optimizer, after_forward=before not in (None, graph_nodes))

    def backward_ended(self, optimizer: Optimizer) -> None:
        """All the optimizers inside a backward pass count as one, for which the clock itself stands."""
        self._graph_nodes = None  # this may be autograd's thread, which counts its own nodes
        self._add(self, optimizer, after_forward=True)

    def _add(self, member: object, optimizer: Optimizer, after_forward: bool) -> None:
        latest, self._latest = self._latest(), weakref.ref(member)
        if after_forward or member in self._members or not self._members:
            overdue, self._told = not self._told, False
            self._members.clear()
            if member is latest:  # the one that usually follows it has stayed out
                self._followed.discard(member)
            if overdue:
                self._tell(optimizer)
        elif latest is not None:
            self._followed.add(latest)
            self._followed.discard(member)
        self._members.add(member)
        if not self._told and member not in self._followed:
            self._told = True
            self._tell(optimizer)

    def _tell(self, optimizer: Optimizer) -> None:
        for listener in self.on_step_ended[:]:  # a listener may unsubscribe
            listener(optimizer)
