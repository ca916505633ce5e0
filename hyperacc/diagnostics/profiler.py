"""Profiler traces, every so many steps or of one window."""

from __future__ import annotations

import math
from typing import Any

from hyperacc.compat.torch.profiler import is_profiling
from hyperacc.diagnostics import folders
from hyperacc.diagnostics.tracers import TRACERS, Tracer
from hyperacc.diagnostics.training_loop import Instrument
from hyperacc.errors import summary
from hyperacc.hardware.devices import Device
from hyperacc.options import Options
from hyperacc.runtime import ranks
from hyperacc.runtime.log import logger

#: What a tensor timeline needs.
TIMELINE = {"record_shapes": True, "profile_memory": True, "with_stack": True}


def next_window(options: Options, step: int) -> tuple[int, range]:
    """The first window that has not ended before `step`: where its warm-up starts, and its steps."""
    start, active = options["profiling.profile_step_start"], options["profiling.profiler_active"]
    if start:
        return start - 1, range(max(start, step), options["profiling.profile_step_end"] or start + active)
    every = options["profiling.profile_freq"]
    end = math.ceil(step / every) * every + 1
    return end - active - options["profiling.profiler_warmup"], range(max(end - active, step), end)


class Profiler(Instrument):
    name = "profiler"

    def start(self) -> None:
        self._folder = folders.make(self.options, folders.TRACES)
        self.tracer: Tracer | None = None
        #: The profile whose last step has just ended.
        self.finished: Any = None
        #: The steps of the latest window that was opened or given up. Neither is tried again.
        self._tried = range(0)
        self._reached = self._failed = False
        self.loop.end_steps_outside_optimizer(self)
        self.watch_uncaught_errors()
        self.edits.on_undo(self._close)

    def step_begins(self) -> None:
        self.finished, self._failed = None, False
        step, rank = self.loop.step + 1, ranks.current().rank
        warm_up, steps = next_window(self.options, step)
        chosen = any(wanted in (-1, rank) for wanted in self.options["profiling.profile_ranks"])
        self._reached |= not chosen
        if chosen and self.tracer is None and steps and step >= warm_up and step not in self._tried:
            self._tried = range(step, steps.stop)
            if is_profiling():
                logger.warning("[profiler] No trace of step %d: another profiler is running.", steps[-1])
            else:
                self._open(step, steps, rank)
        self.loop.distorted |= self.tracer is not None

    def _open(self, step: int, steps: range, rank: int) -> None:
        device = self.loop.device
        self._select(device)
        path = self._folder / f"iteration_{steps[-1]}" / f"rank{rank}_trace.json"
        tracer = TRACERS[device.profiler_package](self.options, device, step, steps, path)
        # torch runs one profiler at a time, so on CPU the memory snapshots share this one.
        shared = device.is_host and self.options["profiling.enable_memory_snapshot"]
        try:
            tracer.start(TIMELINE if shared else {})
        except Exception as error:
            logger.warning("[profiler] No trace of step %d: %s", steps[-1], summary(error))
        else:
            self.tracer = tracer

    def _select(self, device: Device) -> None:
        """`.to(device)` does not make it the current one, which is the one that the profiler records."""
        if not device.is_host and device.index is not None:
            runtime = device.runtime
            before = runtime.current_device()
            runtime.set_device(device.index)
            if before != device.index:
                self.edits.on_undo(lambda: runtime.set_device(before))
                self.edits.on_undo(self._stop)

    def step_ended(self) -> None:
        if tracer := self.tracer:
            self._reached |= self.loop.step in tracer.steps
            tracer.step()
            if self.loop.step >= tracer.steps[-1]:
                self._stop()
                self.finished = tracer.profile

    def failed(self, error: BaseException) -> None:
        self._failed = True

    def _stop(self) -> None:
        tracer, self.tracer = self.tracer, None
        if tracer:
            # After the run's last step there is nothing to see, unless the run failed there.
            last = tracer.now if self._failed else tracer.now - 1
            tracer.wanted = last >= tracer.steps[0]
            tracer.stop()
            if tracer.saved:
                last = min(last, tracer.steps[-1])
                logger.info("[profiler] Steps %d to %d are in %s", tracer.steps[0], last, tracer.path)

    def _close(self) -> None:
        self._stop()
        if not (self._reached or self._failed):
            logger.warning("[profiler] The run ended after step %d, before any traced step.", self.loop.step)
