"""Watches the training loop through torch itself, without touching the model, and tells the instruments."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from time import monotonic
from types import ModuleType
from typing import Any, ClassVar

import torch
from torch import nn
from torch.optim import Optimizer

from hyperacc.compat.torch import steps
from hyperacc.compat.torch.compiler import COMPILER, never_compiled, skip_frames
from hyperacc.compat.torch.dataloader import loader_waits
from hyperacc.diagnostics import loaders
from hyperacc.diagnostics.pauses import Pauses
from hyperacc.errors import summary
from hyperacc.hardware.devices import Device, device_of, host
from hyperacc.options import Options
from hyperacc.outcomes import CHECKPOINT, STEP_PARTS
from hyperacc.runtime.edits import Edits
from hyperacc.runtime.imports import when_imported
from hyperacc.runtime.log import logger

#: What a stretch of time was spent on: one of `STEP_PARTS`, or a pause, which belongs to no step.
DATA, FORWARD, BACKWARD, OPTIMIZER, GC, OTHER = STEP_PARTS
PAUSE = "pause"
#: Fetching a batch, and working on it, while it is not known whether the batch is for validation. They are
#: `DATA` and `FORWARD` if the next other mark is `FORWARD` or `OPTIMIZER`, and else a pause.
DATA_OR_PAUSE, FORWARD_OR_PAUSE = "data or pause", "forward or pause"
#: `unsized` are the batches whose number of samples is not known.
_COUNTS = ("batches", "backwards", "samples", "tokens", "unsized")
#: The size of a batch, from the iterator and the batch.
_SizeOf = Callable[[Any, Any], loaders.Size]


def _count(counts: dict[str, int], size: Callable[..., loaders.Size], *args: object) -> None:
    try:
        samples, tokens = size(*args)
    except Exception:  # a batch may be anything
        samples, tokens = 0, 0
    counts["samples"] += samples
    counts["tokens"] += tokens
    counts["unsized"] += not samples


def _has_trainable_parameters(model: nn.Module | None) -> bool:
    return model is not None and any(parameter.requires_grad for parameter in model.parameters())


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
        #: What it has fetched for a pass that may be validation.
        self._unsure_counts = dict.fromkeys(_COUNTS, 0)
        self.pauses = Pauses()
        #: Called around the loop's own backward passes, in its thread. The latter also if the pass fails.
        self.before_backward: list[Callable[[], None]] = []
        self.after_backward: list[Callable[[], None]] = []
        #: When the loop last ended a step or fetched a batch to evaluate.
        self.progressed = monotonic()
        #: Is told what the time since its last call was spent on.
        self.mark: Callable[[str], None] = lambda part: None
        #: The next step is slowed by a profiler.
        self.distorted = False
        #: Steps to let pass unwatched after this one, and how many are left. Only a lone instrument may ask.
        self.steps_to_skip = self._skipping = 0
        self._thread = threading.get_ident()
        #: The instruments for which a step must end outside the optimizer's `step`.
        self._deferring: list[Instrument] = []
        #: The wrappers only forward: inside a timed call, and after undo.
        self._busy = False
        #: The loop is waiting for a batch.
        self.is_loading = False
        #: There has been a backward pass or an optimizer's step. No loader's pass is validation before that.
        self._has_trained = False
        #: There has been a backward pass since the latest optimizer's step.
        self._after_backward = False
        #: The model was in training mode at the latest backward pass.
        self._trains_in_training_mode = True
        #: The clock has ended a step, but the instruments have not been told.
        self._overdue = False
        self._model: Callable[[], nn.Module | None] = lambda: None
        #: The one that stepped last.
        self.optimizer: Callable[[], Optimizer | None] = lambda: None
        self._clock = steps.subscribe(
            edits,
            self._step_ended,
            optimizer_begins=self._optimizer_begins,
            optimizer_stepped=self._optimizer_stepped,
        )
        edits.on_undo(lambda: setattr(self, "_busy", True))
        backward = self._time(torch.autograd, "backward", BACKWARD, edits)
        for owner, name in loader_waits():
            self._time(owner, name, DATA, edits, loaders.size_from_torch)
        edits.on_undo(when_imported(loaders.ACCELERATE, functools.partial(self._time_accelerate, edits)))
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
        if model is not None and not _has_trainable_parameters(self._model()):
            self._model = weakref.ref(model)

    def time_loading(self, iterator: type, edits: Edits) -> None:
        """From a framework whose batches all come through this class."""
        self._time(iterator, "__next__", DATA, edits)

    def _save(self, save: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        # Pickling a tensor saves it too, into memory.
        in_memory = isinstance(args[1] if len(args) > 1 else kwargs.get("f"), io.BytesIO)
        with contextlib.nullcontext() if in_memory else self.pausing(CHECKPOINT):
            save(*args, **kwargs)

    def _time_accelerate(self, edits: Edits, module: ModuleType) -> None:
        def iterate(original: Callable[..., Iterator[Any]], loader: Any) -> Iterator[Any]:
            def size(_: object, batch: object) -> loaders.Size:
                return loaders.size_from_accelerate(loader, index, batch)

            batches, fetch = original(loader), self._timed(next, DATA, is_batch=True, size=size)
            for index in itertools.count():  # noqa: B007
                try:
                    batch = fetch(batches)
                except StopIteration:
                    return
                yield batch

        for name in loaders.ACCELERATE_CLASSES:
            edits.wrap(getattr(module, name), "__iter__", iterate)

    def _time(
        self, owner: object, name: str, part: str, edits: Edits, size: _SizeOf | None = None
    ) -> Callable[..., Any]:
        timed = self._timed(getattr(owner, name), part, name == "__next__", size)
        edits.set_attribute(owner, name, timed)
        return timed

    def _timed(
        self, original: Callable[..., Any], part: str, is_batch: bool, size: _SizeOf | None
    ) -> Callable[..., Any]:
        """For `DATA`, the first argument of `original` is the iterator."""

        @functools.wraps(original)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._thread != threading.get_ident() or self._busy:
                return original(*args, **kwargs)
            if part == DATA:
                spent_on = self._loading_begins(args[0], torch.is_grad_enabled())
            else:
                spent_on = self._backward_begins()
            try:
                if spent_on == BACKWARD:
                    for listener in self.before_backward[:]:
                        listener()
                result = original(*args, **kwargs)
                if is_batch and spent_on != PAUSE and not self._skipping:
                    counts = self.counts if spent_on == DATA else self._unsure_counts
                    counts["batches"] += 1
                    if size:
                        _count(counts, size, args[0], result)
                self.counts["backwards"] += spent_on == BACKWARD and not self._skipping
                return result
            except StopIteration:
                if spent_on == DATA_OR_PAUSE:
                    self._end_validation()
                self.pauses.loader_ended()
                raise
            except (RuntimeError, MemoryError) as error:
                self.failed(error)
                raise
            finally:
                self._busy = self.is_loading = False
                self._mark(PAUSE if spent_on == DATA_OR_PAUSE and not self.pauses.has_candidate else spent_on)
                if spent_on == BACKWARD:
                    for listener in self.after_backward[:]:
                        listener()

        return timed

    def _mark(self, part: str) -> None:
        if not self._skipping:
            self.mark(part)

    def _end_overdue_step(self, part: str) -> None:
        if self._overdue or self._clock.stepped_in_graph:
            self._mark(part)
            self._end_step()

    def _loading_begins(self, iterator: object, grad_enabled: bool) -> str:
        """Marks the time before a loader's call, and returns what the call itself counts as."""
        self._end_overdue_step(OPTIMIZER)
        self._busy = self.is_loading = True
        if self.paused:
            self.progress()
            return PAUSE
        in_eval_mode = self._trains_in_training_mode and not getattr(self._model(), "training", True)
        may_validate = self._has_trained and (in_eval_mode or not grad_enabled)
        if may_validate and self.pauses.is_candidate(iterator):
            self._mark(FORWARD_OR_PAUSE)
        elif self.pauses.has_candidate:
            self._end_validation()
        else:
            self._mark(OTHER)
        if may_validate and self.pauses.suspect(iterator, monotonic()):
            self.progress()
            return DATA_OR_PAUSE
        return DATA

    def _end_validation(self) -> None:
        self._mark(PAUSE)
        self.pauses.confirm(monotonic())
        self._unsure_counts = dict.fromkeys(_COUNTS, 0)

    def _backward_begins(self) -> str:
        self._end_overdue_step(FORWARD)
        self._busy = True
        if self.paused:
            return PAUSE
        self._trains()
        self._mark(FORWARD)
        self._after_backward = True
        self._trains_in_training_mode = getattr(self._model(), "training", True)
        return BACKWARD

    def _trains(self) -> None:
        """The latest batches were for training, whatever the mode in which they were fetched."""
        self._has_trained = True
        if self.pauses.has_candidate:
            self.pauses.reject()
            for name, count in self._unsure_counts.items():
                self.counts[name] += count
            self._unsure_counts = dict.fromkeys(_COUNTS, 0)

    @property
    def paused(self) -> str | None:
        """The kind of pause that a framework has announced."""
        return self.pauses.announced

    @property
    def is_outside_steps(self) -> bool:
        return bool(self.paused) or self.pauses.has_candidate

    def progress(self) -> None:
        self.progressed = monotonic()

    def batch_begins(self, loader: object, index: int, batch: object) -> None:
        """From Lightning, which knows where the forward pass starts and that the batch is for training."""
        if self.pauses.has_candidate:
            self._mark(FORWARD)
            self._trains()
        if not self._skipping:
            _count(self.counts, loaders.size_from_lightning, loader, index, batch)
            self.mark(OTHER)

    def pause(self, kind: str | None) -> None:
        """From a framework that knows when it validates or saves. None ends the pause."""
        if self.pauses.has_candidate:
            self._end_validation()
        self._mark(PAUSE if self.paused else OTHER)
        self.pauses.announce(kind, monotonic())
        self.progress()

    @contextlib.contextmanager
    def pausing(self, kind: str) -> Iterator[None]:
        if self._thread != threading.get_ident() or self._busy:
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
        model, optimizer = self._model(), self.optimizer()
        tensors: list[Any] = [*model.parameters(), *model.buffers()] if model is not None else []
        tensors += [tensor.grad for tensor in tensors if tensor.is_leaf]
        states = getattr(optimizer, "state", {}).values()
        return tensors + [value for state in states if isinstance(state, dict) for value in state.values()]

    def _optimizer_begins(self) -> None:
        # Before a backward pass, this is the start of a step with a closure.
        if self._after_backward and not (self._busy or self.is_outside_steps):
            self._mark(OTHER)

    def _optimizer_stepped(self, optimizer: Optimizer) -> None:
        self._after_backward = False
        if self._busy or self.paused:
            return
        self._thread = threading.get_ident()
        self._trains()
        self._mark(OPTIMIZER)
        if self.optimizer() is None:
            self.meet(device_of(optimizer))
        self.optimizer = weakref.ref(optimizer)

    def _step_ended(self, _: Optimizer) -> None:
        alone = len(self.instruments) == 1
        if self.paused:
            pass  # an optimizer that validation uses
        elif self._skipping:
            self.step += 1
            self._skipping = self._skipping - 1 if alone else 0
            if not self._skipping:
                self.tell("step_begins")
        elif self._busy or self._deferring:
            self._overdue = True  # the next event outside the backward pass or the optimizer ends it
        else:
            self._end_step()
            if self.steps_to_skip and alone:
                self._skipping = self.steps_to_skip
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
