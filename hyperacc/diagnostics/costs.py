"""Looks closely at the module calls and backward passes of one early step, for what advice needs."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import torch
from torch import nn

from hyperacc import compat
from hyperacc.compat.torch import checkpoint, module_calls, optim, profiler
from hyperacc.compat.torch.compiler import never_compiled
from hyperacc.diagnostics import operators, recording
from hyperacc.diagnostics.training_loop import BACKWARD, GC, Loop
from hyperacc.errors import summary
from hyperacc.forward_context import context, needs_original_ops, outermost_call
from hyperacc.guard import probe, timing
from hyperacc.hardware import precision, topology
from hyperacc.hardware.devices import Device
from hyperacc.runtime.edits import Edits
from hyperacc.runtime.log import logger

_FORMATS = ("float64", "float16", "bfloat16")
#: A look that outlasts this many steps, and this many seconds, has met an evaluation or a compilation.
_MOST_STEPS, _LEAST_SECONDS = 3, 0.5
#: A step that spends this share, and this many seconds, on collecting garbage has met a full collection.
_MOST_GC, _LEAST_GC_SECONDS = 0.25, 0.05
#: A faster format is worth a try where products are this share of the step.
MOSTLY = 0.5
#: A backward pass through more nodes than this is not recorded, because C++ code cannot be muted midway.
_MOST_NODES = 10_000
#: A module's further calls without gradients before a backward pass are not recorded. They are a sampling
#: loop, whose many small operators the profiler would slow down severalfold.
_MOST_CALLS = 16


@dataclass
class Costs:
    #: The backward passes that were looked at.
    backwards: int = 0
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
    """It lasts from the next module call to the end of the step. Where optimizers take turns, as a GAN's do,
    it lasts until each has had its step.

    If it reaches its end, `done` gets the costs, and whether no recording had to be given up. Without
    `records_all`, only calls with gradients are recorded.
    """

    def __init__(
        self, loop: Loop, step_seconds: float, done: Callable[[Costs, bool], None], records_all: bool
    ) -> None:
        self._loop, self._done, self._costs = loop, done, Costs()
        self._patience = max(_LEAST_SECONDS, _MOST_STEPS * step_seconds)
        self._thread, self._began = threading.get_ident(), 0.0
        self._last_optimizer = loop.optimizer
        self._steps, self._seconds, self._in_backward, self._in_gc = 0, 0.0, 0.0, 0.0
        self._nodes_before = optim.graph_nodes_made()
        #: Since the latest backward pass: each outermost module's calls without gradients, by its id.
        self._calls: collections.Counter[int] = collections.Counter()
        self._most_calls = _MOST_CALLS if records_all else 0
        self._recording: recording.Recording | None = None
        self._is_closed = False
        self._edits = Edits()
        module_calls.intercept(self._edits, self._module_called)

    def step_ended(self, seconds: dict[str, float]) -> bool:
        """`seconds` are those of the step's parts. Returns whether it goes on for another step."""
        self._steps += 1
        self._seconds += sum(seconds.values())
        self._in_backward += seconds.get(BACKWARD, 0.0)
        self._in_gc += seconds.get(GC, 0.0)
        has_come_round = self._loop.optimizer() is self._last_optimizer() or self._steps == _MOST_STEPS
        if has_come_round or self._is_closed:
            self._guarded(self._end)
        return not self._is_closed

    def close(self) -> None:
        """Where the profiler cannot be stopped, as inside backward, the recorded call's end does the rest."""
        self._is_closed = True
        if self._recording:
            self._recording.give_up()
        if self._recording is None or self._recording.stop():
            self._edits.undo()

    @never_compiled
    def _guarded(self, work: Callable[..., None], *args: object) -> None:
        """A look that fails costs only the advice."""
        try:
            work(*args)
        except Exception as error:
            self.close()
            logger.debug("[step_times] No operator costs: %s", summary(error))

    def _module_called(
        self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread or context.in_probe:
            return call(module, *args, **kwargs)
        is_outermost = self not in context.entered
        try:
            with outermost_call(self):
                self._guarded(self._notice_call, module, is_outermost)
                return call(module, *args, **kwargs)
        finally:
            if is_outermost:
                self._guarded(self._call_ended)

    def _notice_call(self, module: nn.Module, is_outermost: bool) -> None:
        if self._is_closed or (self._began and monotonic() - self._began > self._patience):
            return self.close()
        if self._loop.is_outside_steps or self._loop.is_loading or needs_original_ops():
            return
        if not self._began:
            self._begin()
        if own := list(module.parameters(recurse=False)):
            self._costs.precisions |= precision.in_use(own, self._loop.device)
        is_recorded = torch.is_grad_enabled()
        if is_outermost and not is_recorded:
            self._calls[id(module)] += 1
            is_recorded = self._calls[id(module)] <= self._most_calls
        if self._recording and is_recorded:
            self._recording.start()

    def _call_ended(self) -> None:
        if self._is_closed:
            self.close()
        elif self._recording:
            self._recording.stop()

    def _begin(self) -> None:
        self._began, edits = monotonic(), self._edits
        edits.append(self._loop.before_backward, lambda: self._guarded(self._backward_begins))
        edits.append(self._loop.after_backward, lambda: self._guarded(self._backward_ended))
        edits.wrap(timing, "time_share", self._give_up)
        if not compat.missing("recomputation costs"):
            checkpoint.bind_recomputation(edits, self._measured)
        if self._loop.device.is_host and recording.is_possible() and not compat.missing("operator costs"):
            self._recording = recording.Recording(edits, self._patience)

    def _backward_begins(self) -> None:
        if self._recording and optim.graph_nodes_made() - self._nodes_before > _MOST_NODES:
            self._recording.give_up()
            self._recording.stop()
        elif self._recording:
            self._recording.start()

    def _backward_ended(self) -> None:
        self._costs.backwards += 1
        self._nodes_before = optim.graph_nodes_made()
        self._calls.clear()
        self._call_ended()

    def _give_up(self, time_share: Callable[..., float], /, *args: Any, **kwargs: Any) -> float:
        """The guard has met a new size. A recording would distort its timing, and its timing the costs."""
        if threading.get_ident() == self._thread:
            self.close()
        if not (self._recording and profiler.is_recording_operators()):
            return time_share(*args, **kwargs)
        profiler.report_operators(False)  # inside backward, the profiler is still on
        try:
            return time_share(*args, **kwargs)
        finally:
            profiler.report_operators(True)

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
        seconds, costs, recorded = monotonic() - self._began, self._costs, self._recording
        is_whole = recorded is None or (recorded.stop() and recorded.is_whole)
        was_closed = self._is_closed
        self.close()
        if was_closed or not self._began or seconds > self._patience:
            return
        if self._in_gc > max(_LEAST_GC_SECONDS, _MOST_GC * self._seconds):
            return  # every operator's share would be too small, so a later step is looked at
        if recorded and is_whole:
            costs.operators = recorded.operators
            costs.operators.steps, costs.operators.in_backward = self._steps, self._in_backward
            costs.operators.total = max(self._seconds - recorded.own_seconds, costs.operators.recorded)
        if self._loop.device.is_host:
            costs.untimed = _worth_timing(costs)
        self._done(costs, is_whole)
