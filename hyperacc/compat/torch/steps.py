"""The process's one step clock, and the pair of optimizer hooks that feeds it."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hyperacc.compat.torch import optim
from hyperacc.compat.torch.compiler import COMPILER, never_compiled, skip_frames
from hyperacc.runtime.edits import Edits, Shared
from hyperacc.runtime.imports import when_imported
from hyperacc.runtime.steps import StepClock


def subscribe(
    edits: Edits,
    step_ended: Callable[[Optimizer], None],
    *,
    optimizer_begins: Callable[[], None] | None = None,
    optimizer_stepped: Callable[[Optimizer], None] | None = None,
    break_graphs: bool = False,
) -> StepClock:
    """Call `step_ended(optimizer)` at the end of each training step, until `edits` is undone.

    It gets the optimizer that ends the step, or one of those that stepped inside backward. Where a step ends
    late (see `StepClock`), two calls may follow each other at once. The other two callbacks surround each
    optimizer's `step`, and come before the step's end.

    An optimizer that steps inside a compiled graph only sets the clock's `stepped_in_graph`. With
    `break_graphs`, the graph breaks there and the callbacks run outside it. That loads the compiler.
    """
    hooks = _hooks.acquire(edits)
    clock = hooks.clock
    edits.append(clock.on_step_ended, step_ended)
    if optimizer_begins:
        edits.append(clock.on_optimizer_begins, optimizer_begins)
    if optimizer_stepped:
        edits.append(clock.on_optimizer_stepped, optimizer_stepped)
    if break_graphs:
        edits.append(hooks.graph_breaks, torch.compiler.disable(hooks.stepped))
    return clock


class _Hooks:
    def __init__(self, edits: Edits) -> None:
        self.clock = clock = StepClock()
        #: `stepped` behind a graph break, once for each subscriber that wants one.
        self.graph_breaks: list[Callable[[Optimizer], None]] = []
        #: The latest backward pass inside which an optimizer has stepped, until the outermost one ends.
        self._backward: int | None = None

        def before(*_: object) -> None:
            if torch.compiler.is_compiling():
                clock.in_optimizer = True
            else:
                clock.optimizer_begins()

        def after(optimizer: Optimizer, *_: object) -> None:
            if not torch.compiler.is_compiling():
                self.stepped(optimizer)
            elif self.graph_breaks:
                self.graph_breaks[0](optimizer)
            else:
                clock.stepped_in_graph = True  # compiled code repeats this assignment at each call

        edits.on_undo(register_optimizer_step_pre_hook(before).remove)
        edits.on_undo(register_optimizer_step_post_hook(after).remove)
        # After a graph break, the compiler would take each hook for a function to compile.
        edits.on_undo(when_imported(COMPILER, lambda _: skip_frames(before, after)))

    @never_compiled
    def stepped(self, optimizer: Optimizer) -> None:
        backward = optim.backward_pass()
        self.clock.optimizer_stepped(optimizer, optim.graph_nodes_made() if backward is None else None)
        if backward not in (None, self._backward):
            self._backward = backward
            optim.after_backward(functools.partial(self._backward_ended, optimizer))

    @never_compiled
    def _backward_ended(self, optimizer: Optimizer) -> None:
        if self._backward is not None:
            self._backward = None
            self.clock.backward_ended(optimizer)


_hooks = Shared(_Hooks)
