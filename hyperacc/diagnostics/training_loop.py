"""Sees the training loop through torch itself, so that every way in has the same steps.

A step ends when its last optimizer has stepped. The model is not touched.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from time import monotonic
from typing import Any

import torch

from hyperacc.compat.torch import steps
from hyperacc.compat.torch.compiler import COMPILER, never_compiled, skip_frames
from hyperacc.compat.torch.dataloader import loader_waits
from hyperacc.diagnostics.instrument import Instrument
from hyperacc.errors import summary
from hyperacc.hardware.devices import device_of
from hyperacc.runtime.edits import Edits
from hyperacc.runtime.imports import when_imported
from hyperacc.runtime.log import logger

#: What a stretch of time was spent on. A pause belongs to no step.
DATA, FORWARD, BACKWARD, OPTIMIZER, GC, OTHER, PAUSE = range(7)


def _ignore(part: int) -> None:
    pass


class Loop:
    def __init__(self) -> None:
        self.instruments: list[Instrument] = []
        self.device = torch.device("cpu")
        #: Steps that have ended, those before a resume included where the framework tells.
        self.step = 0
        #: Batches that this step has fetched.
        self.batches = 0
        #: When the loop last ended a step or fetched a batch to evaluate.
        self.progressed = monotonic()
        #: Is told what the time since its last call was spent on.
        self.mark: Callable[[int], None] = _ignore
        self.paused = False
        #: The next step is slowed by a profiler.
        self.distorted = False
        #: Steps to let pass unwatched after this one. Only a lone instrument may ask for it.
        self.rest = 0
        self._resting = 0
        self._thread = threading.get_ident()
        self._deferring = 0
        #: Inside a timed call; after a batch for evaluation; after a backward pass.
        self._busy = self._evaluating = self._trained = False
        #: The step's last optimizer is done, but the instruments have not been told.
        self._overdue = False
        self._model: Callable[[], Any] = lambda: None
        self._training = True
        self._optimizer: Callable[[], Any] = lambda: None

    def install(self, edits: Edits) -> None:
        self._clock = steps.subscribe(
            edits,
            self._step_ended,
            optimizer_begins=self._optimizer_begins,
            optimizer_stepped=self._optimizer_stepped,
        )
        edits.on_undo(lambda: setattr(self, "_busy", True))  # a wrapper that stays only forwards
        backward = self._time(torch.autograd, "backward", BACKWARD, edits)
        for owner, name in loader_waits():
            self.time_loading(owner, name, edits)
        # After a graph break, the compiler would take the wrapper for a function to compile.
        edits.on_undo(when_imported(COMPILER, lambda _: skip_frames(backward)))

    def time_loading(self, owner: Any, name: str, edits: Edits) -> None:
        self._time(owner, name, DATA, edits)

    def meet(self, device: torch.device, model: Any = None) -> None:
        if device.type != "cpu" and (device.index is not None or self.device.type == "cpu"):
            self.device = device
        if model is not None and self._model() is None:
            self._model = weakref.ref(model)

    def _time(self, owner: Any, name: str, part: int, edits: Edits) -> Callable[..., Any]:
        original, is_batch = getattr(owner, name), name == "__next__"

        @functools.wraps(original)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._busy or self._thread != threading.get_ident():
                return original(*args, **kwargs)
            spent_on = self._enter(part, torch.is_grad_enabled())
            try:
                result = original(*args, **kwargs)
                self.batches += is_batch and spent_on == DATA
                return result
            except (RuntimeError, MemoryError) as error:
                self.failed(error)
                raise
            finally:
                self._busy = False
                self.mark(spent_on)

        edits.set_attribute(owner, name, timed)
        return timed

    def _enter(self, part: int, grad_enabled: bool) -> int:
        if self._overdue or self._clock.stepped_in_graph:
            self.mark(OPTIMIZER if part == DATA else FORWARD)
            self._end_step()
        self._busy = True
        training = getattr(self._model(), "training", True)
        if part == BACKWARD:
            self.mark(PAUSE if self.paused else FORWARD)
            self._trained, self._training, self._evaluating = True, training, False
            return PAUSE if self.paused else BACKWARD
        evaluating = self.paused or not grad_enabled or (self._training and not training)
        self.mark(PAUSE if evaluating or self._evaluating else OTHER)
        self._evaluating = evaluating
        if evaluating:
            self.progress()
        return PAUSE if evaluating else DATA

    def progress(self) -> None:
        self.progressed = monotonic()

    def batch_begins(self) -> None:
        """From a framework that knows where the forward pass starts."""
        if not self._resting:
            self.mark(PAUSE if self._evaluating else OTHER)
        self._evaluating = False

    def pause(self, paused: bool) -> None:
        """From a framework that knows when it validates or saves."""
        self.mark(PAUSE if self.paused else OTHER)
        self.paused, self._evaluating, self.progressed = paused, False, monotonic()

    def end_steps_outside_optimizer(self, edits: Edits) -> None:
        """Optimizer hooks run inside a profiler range, which must end in the recording that it began in."""

        def leave(original: Callable[..., Any], scope: Any, *args: Any) -> Any:
            result = original(scope, *args)
            if (
                not torch.compiler.is_compiling()
                and self._overdue
                and scope.name.startswith("Optimizer.step")
            ):
                self._end_step()
            return result

        edits.wrap(torch.profiler.record_function, "__exit__", leave)
        self._deferring += 1
        edits.on_undo(lambda: setattr(self, "_deferring", self._deferring - 1))

    def state(self) -> list[Any]:
        """The model's and the optimizer's tensors."""
        model, optimizer = self._model(), self._optimizer()
        tensors = [*model.parameters(), *model.buffers()] if model is not None else []
        tensors += [tensor.grad for tensor in tensors if tensor.is_leaf]
        states = getattr(optimizer, "state", {}).values()
        return tensors + [value for state in states if isinstance(state, dict) for value in state.values()]

    def _optimizer_begins(self) -> None:
        # Before a backward pass, this is the start of a step with a closure.
        if self._trained and not self._busy:
            self.mark(OTHER)

    def _optimizer_stepped(self, optimizer: Any) -> None:
        self._trained = False
        if self._busy or self.paused:
            return
        self._thread = threading.get_ident()
        self.mark(OPTIMIZER)
        if self._optimizer() is None:
            self.meet(device_of(optimizer).device)
        self._optimizer = weakref.ref(optimizer)

    def _step_ended(self, _: Any) -> None:
        alone = len(self.instruments) == 1
        if self._resting > 1 and alone:
            self._resting -= 1
        elif self._resting:
            self._resting, self._busy = 0, False
            self.tell("step_begins")
        elif self.paused:
            pass  # an optimizer that validation uses
        elif self._busy or self._deferring:
            self._overdue = True
        else:
            self._end_step()
            if self.rest and alone:
                self._resting, self._busy = self.rest, True
        self.rest = 0

    @never_compiled
    def _end_step(self) -> None:
        self.step += 1
        self._overdue = self._clock.stepped_in_graph = False
        self.tell("step_ended")
        self.distorted = False
        self.tell("step_begins")
        self.batches, self.progressed = 0, monotonic()

    def failed(self, error: BaseException) -> None:
        self.tell("failed", error)

    def tell(self, event: str, *args: Any, only: Instrument | None = None) -> None:
        for instrument in {only} & {*self.instruments} if only else self.instruments[:]:
            try:
                getattr(instrument, event)(*args)
            except Exception as error:
                self.drop(instrument, error)

    def drop(self, instrument: Instrument, error: Exception) -> None:
        logger.warning("[%s] Stopped, because it raised %s", instrument.name, summary(error))
        instrument.edits.undo()
