"""`step_times`: splits each step's time into its parts, without waiting for the device."""

import collections
import itertools
from time import monotonic, perf_counter
from typing import Any

from hyperacc.diagnostics import operators
from hyperacc.diagnostics.breakdown import Breakdown, Exchange, Step
from hyperacc.diagnostics.costs import Costs, Look
from hyperacc.diagnostics.profiler import Profiler
from hyperacc.diagnostics.training_loop import (
    DATA,
    DATA_OR_PAUSE,
    FORWARD,
    FORWARD_OR_PAUSE,
    GC,
    OPTIMIZER,
    PAUSE,
    Instrument,
    Loop,
)
from hyperacc.options import Options
from hyperacc.outcomes import STEP_PARTS, Report
from hyperacc.passes import Job
from hyperacc.runtime.gc_timer import SECONDS, time_collections

_WARM_UP = 2
#: A step with more marks than this is an evaluation that never ends, or the like.
_MAX_MARKS = 4096
#: After these steps the next one is looked at, until a look succeeds. Earlier ones prove their kernels.
_LOOKS = (3, 5, 7, 9, 12, 16, 24, 48, 96)
#: Once so many recordings have been given up, calls without gradients are left out of the next ones.
_MOST_GIVEN_UP = 3
#: A step leaves the caches cold, so adding up this many at once is several times cheaper.
_BLOCK = 32
#: Watching a step costs about 0.1 ms. After `_EVERY_STEP` steps, shorter ones than this are only sampled.
_SHORT, _EVERY_STEP = 0.03, 128

_IF_TRAINING = {DATA_OR_PAUSE: DATA, FORWARD_OR_PAUSE: FORWARD}

#: What the time since the mark before was spent on, a time or a device event, and GC seconds so far.
Mark = tuple[str, Any, float]


class StepTimes(Instrument):
    name = "step_times"

    def __init__(self, options: Options, loop: Loop, report: Report, job: Job) -> None:
        super().__init__(options, loop)
        self._report, self._job = report, job

    def start(self) -> None:
        self._breakdown = Breakdown(self.options, self._report, self._job, self.loop, self._add_finished)
        self._look: Look | None = None
        self._has_looked, self._given_up, self._step_began = False, 0, monotonic()
        self._exchange = Exchange(self._breakdown)
        self._marks: list[Mark] = []
        #: Steps whose last event the device has not reached yet, each with its counts.
        self._queued: collections.deque[tuple[list[Mark], dict[str, int]]] = collections.deque(maxlen=64)
        self._seen, self._is_measured = 0, False
        self._block_began = 0.0
        self._collector: dict[str, float] = {}
        #: torch's module for the device, where its events are the clock.
        self._runtime: Any = None
        time_collections(self.edits, self._collector)
        self.edits.on_undo(self._finish)

    def _mark_host(self, part: str) -> None:
        if len(self._marks) < _MAX_MARKS:
            self._marks.append((part, perf_counter(), self._collector[SECONDS]))

    def _mark_device(self, part: str) -> None:
        # The host runs ahead of the device, so only events on the stream show what the job waited for.
        try:
            if self._device.is_capturing():
                self._is_measured = False
            elif len(self._marks) < _MAX_MARKS:
                event = self._runtime.Event(enable_timing=True)
                event.record(self._runtime.current_stream(self._torch_device))
                self._marks.append((part, event, self._collector[SECONDS]))
        except Exception as error:
            self.loop.drop(self, error)

    def step_ended(self) -> None:
        self._seen += 1
        if self._seen == 1:
            self._report.steps = self._breakdown
        if self._seen == _WARM_UP:
            self._choose_clock()
        elif self._is_measured and 1 < len(self._marks) < _MAX_MARKS:  # after a late end, a step is empty
            self._queued.append((self._marks, self.loop.counts))
            if self._runtime or len(self._queued) >= _BLOCK:
                self._add_finished()
        self._exchange.step_ended(self._seen)
        self._find_costs()
        if self._seen % _BLOCK == 0:
            self._sample_if_short()

    def _find_costs(self) -> None:
        began, self._step_began = self._step_began, monotonic()
        if self._look:
            if self._look.step_ended({} if self._runtime else self._seconds(self._marks)):
                return
            self._look = None
        self._breakdown.costs.time_formats(self.loop.device)
        if self._seen in _LOOKS and not self._has_looked:
            records_all = self._given_up < _MOST_GIVEN_UP
            self._look = Look(self.loop, self._step_began - began, self._looked, records_all)
        # An accelerator's profiler slows every later launch, so there only the user's own traces serve.
        if not (self.loop.device.is_host or self._breakdown.costs.operators):
            for other in self.loop.instruments:
                if isinstance(other, Profiler) and hasattr(other.finished, "key_averages"):
                    self._breakdown.costs.operators = operators.on_device(other.finished)

    def _looked(self, costs: Costs, is_whole: bool) -> None:
        former = self._breakdown.costs
        costs.operators = costs.operators or former.operators
        if former.speeds:
            costs.speeds, costs.untimed = former.speeds, set()
        self._breakdown.costs, self._has_looked = costs, is_whole
        self._given_up += not is_whole

    def _stop_looking(self) -> None:
        if self._look:
            self._look.close()
            self._look = None

    def _sample_if_short(self) -> None:
        """Skip so many steps that one block is watched in the time that a block of `_SHORT` steps takes."""
        share = (perf_counter() - self._block_began) / _BLOCK / _SHORT
        if self._seen >= _EVERY_STEP and share < 1:
            self.loop.steps_to_skip = round(_BLOCK / max(share, 0.01)) - _BLOCK

    def step_begins(self) -> None:
        if self._seen % _BLOCK == 0:  # also after skipped steps
            self._block_began = perf_counter()
        # A mark of its own leaves out the time that the other instruments took.
        self._marks, self._is_measured = [], self._seen >= _WARM_UP and not self.loop.distorted
        self.loop.mark(PAUSE)

    def _choose_clock(self) -> None:
        self._device = self.loop.device
        if self._device.has_events:
            self._runtime, self._torch_device = self._device.runtime, self._device.device
        self.edits.set_attribute(self.loop, "mark", self._mark_device if self._runtime else self._mark_host)
        self._breakdown.start_measuring()

    def _add_finished(self) -> None:
        while self._queued:
            marks, counts = self._queued[0]
            _, end, _ = marks[-1]
            if self._runtime and not end.query():
                return
            self._queued.popleft()
            self._breakdown.add(Step(**self._seconds(marks), **counts))  # type: ignore[arg-type]

    def _seconds(self, marks: list[Mark]) -> dict[str, float]:
        seconds = dict.fromkeys(STEP_PARTS, 0.0)
        trains = False
        for (part, end, gc_after), (_, start, gc_before) in itertools.pairwise(reversed(marks)):
            if part in _IF_TRAINING:
                part = _IF_TRAINING[part] if trains else PAUSE
            else:
                trains = part in (FORWARD, OPTIMIZER)
            if part != PAUSE:
                elapsed = start.elapsed_time(end) / 1000 if self._runtime else end - start
                if gc_after != gc_before:
                    collecting = min(gc_after - gc_before, elapsed)
                    seconds[GC] += collecting
                    elapsed -= collecting
                seconds[part] += elapsed
        return seconds

    def _finish(self) -> None:
        self._stop_looking()
        self._breakdown.finish()
        self._queued.clear()
