"""`step_times`: splits each step's time into its parts, without waiting for the device."""

from __future__ import annotations

import collections
import gc
from time import perf_counter
from typing import Any

import torch

from hyperacc import outcomes
from hyperacc.diagnostics import stragglers
from hyperacc.diagnostics.breakdown import Breakdown
from hyperacc.diagnostics.instrument import Instrument
from hyperacc.diagnostics.training_loop import GC, PAUSE
from hyperacc.runtime import ranks
from hyperacc.runtime.log import logger

_WARM_UP = 2
#: A step with more marks than this is an evaluation that never ends, or the like.
_MAX_MARKS = 4096
_WORTH_LOGGING = 10
#: A step leaves the caches cold, so adding up many at once is several times cheaper.
_BATCH = 32
#: Watching a step costs about 0.1 ms. After `_EVERY_STEP` steps, shorter ones than this are only sampled.
_SHORT, _EVERY_STEP = 0.03, 128

#: What the time since the mark before was spent on, a time or a device event, and GC seconds so far.
Mark = tuple[int, Any, float]


class StepTimes(Instrument):
    name = "step_times"

    def start(self) -> None:
        self._report, self._breakdown = outcomes.current(), Breakdown(self.options, self._add_finished)
        self._exchange = stragglers.Exchange(self._breakdown)
        self._marks: list[Mark] = []
        #: Steps whose last event the device has not reached yet, each with its number of batches.
        self._queued: collections.deque[tuple[list[Mark], int]] = collections.deque(maxlen=64)
        self._seen, self._whole = 0, False
        self._gc_seconds = self._gc_began = self._batch_began = 0.0
        self._runtime: Any = None
        gc.callbacks.append(self._collecting)
        self.edits.on_undo(lambda: gc.callbacks.remove(self._collecting))
        self.edits.on_undo(self._finish)

    def _collecting(self, phase: str, info: dict[str, int]) -> None:
        if phase == "start":
            self._gc_began = perf_counter()
        else:
            self._gc_seconds += perf_counter() - self._gc_began

    def _mark_host(self, part: int) -> None:
        if len(self._marks) < _MAX_MARKS:
            self._marks.append((part, perf_counter(), self._gc_seconds))

    def _mark_device(self, part: int) -> None:
        # The host runs ahead of the device, so only events on the stream show what the job waited for.
        try:
            if self._runtime.is_current_stream_capturing():
                self._whole = False
            elif len(self._marks) < _MAX_MARKS:
                event = self._runtime.Event(enable_timing=True)
                event.record(self._runtime.current_stream(self._device))
                self._marks.append((part, event, self._gc_seconds))
        except Exception as error:
            self.loop.drop(self, error)

    def step_ended(self) -> None:
        self._seen += 1
        if self._seen == _WARM_UP:
            self._choose_clock()
        elif self._whole and 1 < len(self._marks) < _MAX_MARKS:  # after one that ended late, a step is empty
            self._queued.append((self._marks, self.loop.batches))
            if self._runtime or len(self._queued) >= _BATCH:
                self._add_finished()
        self._exchange.step_ended(self._seen)
        if self._seen % _BATCH == 0:
            self._ask_for_rest()

    def _ask_for_rest(self) -> None:
        share = (perf_counter() - self._batch_began) / _BATCH / _SHORT
        if self._seen >= _EVERY_STEP and share < 1:
            self.loop.rest = round(_BATCH / max(share, 0.01)) - _BATCH

    def step_begins(self) -> None:
        if self._seen % _BATCH == 0:  # also after a rest
            self._batch_began = perf_counter()
        # A mark of its own leaves out the time that the other instruments took.
        self._marks, self._whole = [], self._seen >= _WARM_UP and not self.loop.distorted
        self.loop.mark(PAUSE)

    def _choose_clock(self) -> None:
        self._device = self.loop.device
        if self._device.type in ("cuda", "npu"):
            self._runtime = getattr(torch, self._device.type)
        self.edits.set_attribute(self.loop, "mark", self._mark_device if self._runtime else self._mark_host)
        self._report.steps = self._breakdown

    def _add_finished(self) -> None:
        while self._queued and (not self._runtime or self._queued[0][0][-1][1].query()):
            marks, batches = self._queued.popleft()
            seconds = [0.0] * (PAUSE + 1)
            _, before, gc_before = marks[0]
            for part, stamp, gc_so_far in marks[1:]:
                elapsed = before.elapsed_time(stamp) / 1000 if self._runtime else stamp - before
                if gc_so_far != gc_before and part != PAUSE:
                    collecting = min(gc_so_far - gc_before, elapsed)
                    seconds[GC] += collecting
                    elapsed -= collecting
                seconds[part] += elapsed
                before, gc_before = stamp, gc_so_far
            seconds[PAUSE] = batches
            self._breakdown.add(seconds)

    def _finish(self) -> None:
        count, _ = self._breakdown.totals()
        self._queued.clear()
        if count >= _WORTH_LOGGING and ranks.current().rank == 0:
            logger.info("%s", self._breakdown)
