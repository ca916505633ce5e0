"""Looks closely at one early batch, from the model's call to the end of backward, for what advice needs."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hyperacc import compat
from hyperacc.compat.torch import checkpoint, module_calls, profiler
from hyperacc.compat.torch.compiler import never_compiled
from hyperacc.diagnostics import operators
from hyperacc.diagnostics.training_loop import PAUSE, Loop
from hyperacc.errors import summary
from hyperacc.guard import probe, timing
from hyperacc.hardware import precision, topology
from hyperacc.hardware.devices import Device
from hyperacc.runtime import batches
from hyperacc.runtime.edits import Edits
from hyperacc.runtime.log import logger

_FORMATS = ("float64", "float16", "bfloat16")
#: A look that outlasts this many steps, and this many seconds, has met an evaluation or a compilation.
_MOST_STEPS, _LEAST_SECONDS = 3, 0.5
#: A faster format is worth a try where products are this share of the step.
MOSTLY = 0.5

#: The looks that are under way.
_open: list[Edits] = []


def _end_looks() -> None:
    """A loader's worker would go on recording for ever."""
    while _open:
        _open[-1].undo()


os.register_at_fork(after_in_child=_end_looks)


@dataclass
class Costs:
    #: The samples and tokens of the model's input, for a job that has no loader.
    batch: tuple[int, int] = (0, 0)
    operators: operators.Operators | None = None
    #: The number formats in use, and how many times as fast as in float32 the host multiplies in others.
    precisions: set[str] = field(default_factory=set)
    speeds: dict[str, float] = field(default_factory=dict)
    #: The formats whose speed is still to be measured.
    untimed: set[str] = field(default_factory=set)
    #: For each region that activation checkpointing ran again: its seconds, and the bytes that it then kept.
    recomputed: list[tuple[Callable[[], float], int | None]] = field(default_factory=list)

    def time_formats(self, device: Device) -> None:
        """Between steps only, and unprofiled: its matrices belong in no step's memory and in no trace."""
        if not self.untimed or profiler.is_profiling():
            return
        names, self.untimed = self.untimed, set()
        try:
            with probe.running():
                base = precision.gflops("float32", device)
                self.speeds = {name: precision.gflops(name, device) / base for name in sorted(names)}
        except Exception as error:
            logger.debug("[step_times] No speeds of number formats: %s", summary(error))


def _worth_timing(costs: Costs) -> set[str]:
    if formats := costs.precisions & set(_FORMATS):
        return formats
    mostly_multiplies = costs.operators is not None and costs.operators.products >= MOSTLY
    return {"bfloat16"} if mostly_multiplies and topology.has_bfloat16_instructions() else set()


class Look:
    """It begins with the next call of a model that trains. If it reaches its end, `done` gets the costs."""

    def __init__(self, loop: Loop, step_seconds: float, done: Callable[[Costs], None]) -> None:
        self._loop, self._done, self._costs = loop, done, Costs()
        self._patience = max(_LEAST_SECONDS, _MOST_STEPS * step_seconds)
        self._thread, self._began = threading.get_ident(), 0.0
        self._events: Any = None
        self.edits = Edits()
        self.edits.append(_open, self.edits)
        module_calls.intercept(self.edits, self._module_called)

    def _module_called(
        self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not torch.compiler.is_compiling():
            self._guarded(self._notice_call, module, args, kwargs)
        return call(module, *args, **kwargs)

    @never_compiled
    def _guarded(self, work: Callable[..., None], *args: object) -> None:
        """A look that fails costs only the advice."""
        try:
            work(*args)
        except Exception as error:
            self.edits.undo()
            logger.debug("[step_times] No operator costs: %s", summary(error))

    def _notice_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if threading.get_ident() != self._thread or probe.is_running():
            return
        if self._began and (self._loop.is_outside_steps or time.monotonic() - self._began > self._patience):
            return self.edits.undo()
        if not self._began:
            trains = torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())
            if not trains or self._loop.is_outside_steps or probe.must_be_stock():
                return
            self._begin(kwargs if "input_ids" in kwargs else (*args, *kwargs.values()))
        if own := list(module.parameters(recurse=False)):
            self._costs.precisions |= precision.in_use(own, self._loop.device)

    def _begin(self, inputs: Any) -> None:
        self._began, edits = time.monotonic(), self.edits
        is_batch = isinstance(inputs, tuple) and inputs and not isinstance(inputs[0], torch.Tensor)
        self._costs.batch = batches.size_of(inputs[0] if is_batch else inputs)
        edits.append(self._loop.after_backward, lambda: self._guarded(self._end))
        edits.wrap(timing, "time_share", self._give_up)
        if not compat.missing("recomputation costs"):
            checkpoint.bind_recomputation(edits, self._measured)
        if self._loop.device.is_host and not (profiler.is_profiling() or compat.missing("operator costs")):
            operators.mark_our_kernels(edits)
            stop = profiler.record_operators()
            edits.on_undo(lambda: setattr(self, "_events", stop()))
            profiler.before_any_profiler(edits.wrap, edits.undo)

    def _give_up(self, time_share: Callable[..., float], /, *args: Any, **kwargs: Any) -> float:
        """The guard has met a new size. A recording would distort its timing, and its timing the costs."""
        if threading.get_ident() == self._thread:
            self.edits.undo()
        return time_share(*args, **kwargs)

    def _measured(self, recompute: Callable[..., Any]) -> Callable[..., Any]:
        device = self._loop.device

        def measured(*args: Any, **kwargs: Any) -> Any:
            before, stop = device.allocated_bytes(), device.start_timer()
            try:
                return recompute(*args, **kwargs)
            finally:  # torch ends a recomputation early by an exception
                seconds, after = stop(), device.allocated_bytes()
                self._costs.recomputed.append(
                    (seconds, None if before is None or after is None else after - before)
                )

        return measured

    def _end(self) -> None:
        seconds, costs, device = time.monotonic() - self._began, self._costs, self._loop.device
        self.edits.undo()
        if seconds > self._patience:
            return
        if self._events is not None:
            costs.operators = operators.on_host(self._events, seconds)
        if device.is_host:
            costs.untimed = _worth_timing(costs)
        self._loop.mark(PAUSE)
        self._done(costs)
