"""Watches the training loop through torch itself, without touching the model, and tells the instruments."""

from __future__ import annotations

import contextlib
import functools
import io
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any, ClassVar

import torch
from torch import nn
from torch.optim import Optimizer

from hyperacc.compat.torch import steps
from hyperacc.compat.torch.compiler import COMPILER, never_compiled, skip_frames
from hyperacc.compat.torch.dataloader import batch_size_of, loader_waits
from hyperacc.errors import summary
from hyperacc.hardware.devices import Device, device_of, host
from hyperacc.options import Options
from hyperacc.outcomes import CHECKPOINT, STEP_PARTS, VALIDATION
from hyperacc.runtime import batches
from hyperacc.runtime.edits import Edits
from hyperacc.runtime.imports import when_imported
from hyperacc.runtime.log import logger

#: What a stretch of time was spent on: one of `STEP_PARTS`, or a pause, which belongs to no step.
DATA, FORWARD, BACKWARD, OPTIMIZER, GC, OTHER = STEP_PARTS
PAUSE = "pause"
_COUNTS = ("batches", "backwards", "samples", "tokens")


class Instrument:
    """Listens to the training loop. One that raises is stopped with a warning, and training goes on."""

    name: ClassVar[str]

    def __init__(self, options: Options, loop: Loop) -> None:
        self.options, self.loop = options, loop
        self.edits = Edits()

    def start(self) -> None:
        """Record in `self.edits` what stopping takes."""

    def step_ended(self) -> None:
        """Step number `loop.step` has ended."""

    def step_begins(self) -> None:
        """Step number `loop.step + 1` is next. Every instrument has seen the end of the one before."""

    def failed(self, error: BaseException) -> None:
        """An exception is on its way up. The same one may be seen several times."""

    def watch_uncaught_errors(self) -> None:
        def uncaught(hook: Callable[..., Any], kind: type, error: BaseException, traceback: object) -> None:
            self.loop.tell("failed", error, only=self)
            hook(kind, error, traceback)

        self.edits.wrap(sys, "excepthook", uncaught)


class Loop:
    def __init__(self, edits: Edits) -> None:
        self.instruments: list[Instrument] = []
        self.device = host()
        #: Steps that have ended, those before a resume included where the framework tells.
        self.step = 0
        #: What this step has fetched and run.
        self.counts = dict.fromkeys(_COUNTS, 0)
        #: The seconds of each kind of pause, the kind that is under way, and since when.
        self.pauses = {VALIDATION: 0.0, CHECKPOINT: 0.0}
        self._timing: tuple[str | None, float] = None, 0.0
        #: Called around the loop's own backward passes, in its thread. The latter also if the pass fails.
        self.before_backward: list[Callable[[], None]] = []
        self.after_backward: list[Callable[[], None]] = []
        #: When the loop last ended a step or fetched a batch to evaluate.
        self.progressed = monotonic()
        #: Is told what the time since its last call was spent on.
        self.mark: Callable[[str], None] = lambda part: None
        #: The kind of pause that a framework has announced.
        self.paused: str | None = None
        #: The next step is slowed by a profiler.
        self.distorted = False
        #: Steps to let pass unwatched after this one, and how many are left. Only a lone instrument may ask.
        self.steps_to_skip = self._skipping = 0
        self._thread = threading.get_ident()
        #: The instruments for which a step must end outside the optimizer's `step`.
        self._deferring: list[Instrument] = []
        #: The wrappers only forward: inside a timed call, while steps are skipped, and after undo.
        self._busy = False
        #: The latest batch was one for evaluation.
        self._evaluating = False
        #: There has been a backward pass since the latest optimizer's step.
        self._after_backward = False
        #: The model was in training mode at the latest backward pass.
        self._trains_in_training_mode = True
        #: The clock has ended a step, but the instruments have not been told.
        self._overdue = False
        self._model: Callable[[], nn.Module | None] = lambda: None
        self._optimizer: Callable[[], Optimizer | None] = lambda: None
        self._clock = steps.subscribe(
            edits,
            self._step_ended,
            optimizer_begins=self._optimizer_begins,
            optimizer_stepped=self._optimizer_stepped,
        )
        edits.on_undo(lambda: setattr(self, "_busy", True))
        backward = self._time(torch.autograd, "backward", BACKWARD, edits)
        for owner, name in loader_waits():
            self._time(owner, name, DATA, edits)
        edits.wrap(torch, "save", self._save)
        # After a graph break, the compiler would take the wrapper for a function to compile.
        edits.on_undo(when_imported(COMPILER, lambda _: skip_frames(backward)))

    def add(self, instrument: Instrument) -> None:
        instrument.edits.append(self.instruments, instrument)
        self.tell("start", only=instrument)
        self.tell("step_begins", only=instrument)

    def meet(self, device: Device, model: nn.Module | None = None) -> None:
        """Learn where the job trains. An accelerator overrules the host, and a numbered one any other."""
        if not device.is_host and (device.index is not None or self.device.is_host):
            self.device = device
        if model is not None and self._model() is None:
            self._model = weakref.ref(model)

    def time_loading(self, iterator: type, edits: Edits) -> None:
        """From a framework whose batches all come through this class."""
        self._time(iterator, "__next__", DATA, edits, counts_samples=False)

    def _save(self, save: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        # Pickling a tensor saves it too, into memory.
        in_memory = isinstance(args[1] if len(args) > 1 else kwargs.get("f"), io.BytesIO)
        with contextlib.nullcontext() if in_memory else self.pausing(CHECKPOINT):
            save(*args, **kwargs)

    def _time(
        self, owner: object, name: str, part: str, edits: Edits, counts_samples: bool = True
    ) -> Callable[..., Any]:
        original, is_batch = getattr(owner, name), name == "__next__"

        @functools.wraps(original)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._thread != threading.get_ident():
                return original(*args, **kwargs)
            if self._busy:
                if self._skipping:
                    self._time_evaluation(part == DATA and self._evaluates(torch.is_grad_enabled()))
                return original(*args, **kwargs)
            spent_on = self._enter(part, torch.is_grad_enabled())
            try:
                if spent_on == BACKWARD:
                    for listener in self.before_backward[:]:
                        listener()
                result = original(*args, **kwargs)
                if is_batch and spent_on == DATA:
                    self.counts["batches"] += 1
                    if counts_samples:
                        self._count(result, batch_size_of(args[0]))
                self.counts["backwards"] += spent_on == BACKWARD
                return result
            except StopIteration:
                self._time_evaluation(False)
                raise
            except (RuntimeError, MemoryError) as error:
                self.failed(error)
                raise
            finally:
                self._busy = False
                self.mark(spent_on)
                if spent_on == BACKWARD:
                    for listener in self.after_backward[:]:
                        listener()

        edits.set_attribute(owner, name, timed)
        return timed

    def _enter(self, part: str, grad_enabled: bool) -> str:
        """A timed call begins. Marks the time before it, and returns what the call itself counts as."""
        if self._overdue or self._clock.stepped_in_graph:
            self.mark(OPTIMIZER if part == DATA else FORWARD)
            self._end_step()
        self._busy = True
        evaluating = part != BACKWARD and self._evaluates(grad_enabled)
        self._time_evaluation(evaluating)
        if part == BACKWARD:
            self.mark(PAUSE if self.paused else FORWARD)
            self._after_backward, self._evaluating = True, False
            self._trains_in_training_mode = getattr(self._model(), "training", True)
            return PAUSE if self.paused else BACKWARD
        self.mark(PAUSE if evaluating or self._evaluating else OTHER)
        self._evaluating = evaluating
        if evaluating:
            self.progress()
        return PAUSE if evaluating else DATA

    def _evaluates(self, grad_enabled: bool) -> bool:
        training = getattr(self._model(), "training", True)
        return bool(self.paused) or not grad_enabled or (self._trains_in_training_mode and not training)

    def _time_evaluation(self, evaluating: bool) -> None:
        """Where no framework announces it, validation lasts from its first batch to its loader's end."""
        if not self.paused and (evaluating or self._timing[0]):
            self._time_pause(VALIDATION if evaluating else None)

    def _time_pause(self, kind: str | None) -> None:
        (before, since), now = self._timing, monotonic()
        if before:
            self.pauses[before] += now - since
        self._timing = kind, now

    @property
    def is_outside_steps(self) -> bool:
        return bool(self.paused) or self._evaluating

    def _count(self, batch: object, batch_size: int | None) -> None:
        with contextlib.suppress(Exception):  # a batch may be anything
            samples, tokens = batches.size_of(batch, batch_size)
            self.counts["samples"] += samples
            self.counts["tokens"] += tokens

    def progress(self) -> None:
        self.progressed = monotonic()

    def batch_begins(self, batch: object, batch_size: int | None) -> None:
        """From a framework that knows where the forward pass starts."""
        if not self._skipping:
            self._count(batch, batch_size)
            self.mark(PAUSE if self._evaluating else OTHER)
        self._evaluating = False

    def pause(self, kind: str | None) -> None:
        """From a framework that knows when it validates or saves. None ends the pause."""
        self.mark(PAUSE if self.is_outside_steps else OTHER)
        self._time_pause(kind)
        self.paused, self._evaluating, self.progressed = kind, False, monotonic()

    @contextlib.contextmanager
    def pausing(self, kind: str) -> Iterator[None]:
        if self._thread != threading.get_ident() or (self._busy and not self._skipping):
            yield  # a dataset that fills its cache, for one
            return
        before = self.paused
        self.pause(kind)
        try:
            yield
        finally:
            self.pause(before)

    def end_steps_outside_optimizer(self, instrument: Instrument) -> None:
        """Optimizer hooks run inside a profiler range, which must end in the recording that it began in."""

        def leave(original: Callable[..., Any], scope: torch.profiler.record_function, *args: Any) -> Any:
            result = original(scope, *args)
            if (
                not torch.compiler.is_compiling()
                and self._overdue
                and scope.name.startswith("Optimizer.step")
            ):
                self._end_step()
            return result

        instrument.edits.wrap(torch.profiler.record_function, "__exit__", leave)
        instrument.edits.append(self._deferring, instrument)

    def state(self) -> list[Any]:
        """The model's and the optimizer's tensors."""
        model, optimizer = self._model(), self._optimizer()
        tensors: list[Any] = [*model.parameters(), *model.buffers()] if model is not None else []
        tensors += [tensor.grad for tensor in tensors if tensor.is_leaf]
        states = getattr(optimizer, "state", {}).values()
        return tensors + [value for state in states if isinstance(state, dict) for value in state.values()]

    def _optimizer_begins(self) -> None:
        # Before a backward pass, this is the start of a step with a closure.
        if self._after_backward and not self._busy:
            self.mark(OTHER)

    def _optimizer_stepped(self, optimizer: Optimizer) -> None:
        self._after_backward = False
        if self._busy or self.paused:
            return
        self._thread = threading.get_ident()
        self.mark(OPTIMIZER)
        if self._optimizer() is None:
            self.meet(device_of(optimizer))
        self._optimizer = weakref.ref(optimizer)

    def _step_ended(self, _: Optimizer) -> None:
        alone = len(self.instruments) == 1
        if self._skipping > 1 and alone:
            self._skipping -= 1
        elif self._skipping:
            self._skipping, self._busy = 0, False
            self.tell("step_begins")
        elif self.paused:
            pass  # an optimizer that validation uses
        elif self._busy or self._deferring:
            self._overdue = True  # the next event outside the backward pass or the optimizer ends it
        else:
            self._end_step()
            if self.steps_to_skip and alone:
                self._skipping, self._busy = self.steps_to_skip, True
        self.steps_to_skip = 0

    @never_compiled
    def _end_step(self) -> None:
        self.step += 1
        self._overdue = self._clock.stepped_in_graph = False
        self.tell("step_ended")
        self.distorted = False
        self.tell("step_begins")
        self.counts, self.progressed = dict.fromkeys(_COUNTS, 0), monotonic()

    def failed(self, error: BaseException) -> None:
        self.tell("failed", error)

    def tell(self, event: str, *args: object, only: Instrument | None = None) -> None:
        for instrument in self.instruments[:]:
            try:
                if only is None or instrument is only:
                    getattr(instrument, event)(*args)
            except Exception as error:
                self.drop(instrument, error)

    def drop(self, instrument: Instrument, error: Exception) -> None:
        logger.warning("[%s] Stopped, because it raised %s", instrument.name, summary(error))
        instrument.edits.undo()
