"""`malloc`: keeps freed host memory mapped.

glibc unmaps every large tensor when it is freed, so the next step faults each page in again. Kept in the
heap instead, freed blocks leave holes that a later tensor may not fit, within a step or an evaluation as
well as across steps. So a thread watches the process's memory, and gives the holes' pages back at a bound.
"""

import functools
import operator
import os
import threading
from time import sleep

from hyperacc.hardware import heap, limits
from hyperacc.passes.base import Declined, Pass
from hyperacc.runtime.forks import around_forks

#: Holes may take this share of the most memory that the job was seen to need, or else so many bytes.
_SLACK, _LEAST_SLACK = 0.3, 32 << 20
#: Some jobs touch more holes than that in every step, and would fault them in each time. They get this share.
_WIDE_SLACK = 0.5
#: Shares of the job's memory that must be available to start on auto, and to go on.
_TO_START, _TO_CONTINUE = 0.3, 0.1
#: Optimizer state appears in the first step, so the heap has its shape after the second.
_SETTLING_STEPS = 2
_FOLLOWED_STEPS = 3
#: Seconds between checks. Each takes a third of a millisecond from the job.
_WHILE_CHANGING, _WHILE_STEADY = 0.01, 0.05
#: What is free takes longer to read, so it is read only at every so many checks.
_CHECKS_PER_READING = 20

#: The pass that is in place in this process.
_active: list["KeepMapped"] = []


def _available_share() -> float:
    total, available = limits.memory()
    return available / total


class KeepMapped(Pass):
    _steps = 0
    #: The most memory that was seen resident apart from holes, which the job would take without us too.
    _needed = 0
    #: What was resident at the start beside malloc's blocks, and the step until which those are followed.
    _outside_heap, _follow_until = 0, _FOLLOWED_STEPS
    _slack = _SLACK
    #: The last step in which pages were given back.
    _released_in = -1
    _is_short = False

    def can_apply_at_import(self) -> bool:
        return not self.auto

    def declines(self, target: object) -> str | None:
        if reason := heap.foreign_allocator():
            return reason
        if variable := heap.user_tuning():
            return f"{variable} already tunes the allocator"
        if self.auto and not self.device.is_host:
            return "auto applies it to CPU training only"
        if self.auto and _available_share() < _TO_START:
            return f"less than {_TO_START:.0%} of the job's memory is free"
        return None

    def apply(self, target: object) -> None:
        self.edits.on_undo(heap.stop_keeping_mapped)
        self._keeps_largest = not self.auto  # auto waits for a step, by which any workers have been forked
        if not heap.keep_mapped(self._keeps_largest):
            raise Declined("the allocator refused the settings")
        self.irreversible("malloc: glibc's mmap and trim thresholds stay fixed, at 32 and 64 MB")
        # A worker would share the holes' pages, and keep them when the next step writes to its own copies.
        self._until_fork = iter([0])  # the first fork exhausts it, without running Python code
        around_forks(self.edits, before=heap.releaser(), after=functools.partial(next, self._until_fork, 0))
        self.outcome.count("releases", 0)
        self._heap_began = heap.heap_end()
        heap.release_holes()
        self._outside_heap = heap.resident() - (heap.allocated() or 0)
        watcher = threading.Thread(target=self._watch, name="hyperacc-malloc", daemon=True)
        self.edits.on_undo(lambda: watcher.join() if watcher.is_alive() else None)
        self.edits.append(_active, self)
        watcher.start()
        self.outcome.note("freed memory stays mapped")
        self.outcome.done = True

    def _watch(self) -> None:
        try:
            self._keep_within_bounds()
        except OSError:  # /proc cannot be read, as when the process is out of file descriptors
            self._is_short = True
        if self._is_short:
            heap.stop_keeping_mapped()

    def _keep_within_bounds(self) -> None:
        resident = 0
        while self in _active and not self._is_short:
            total, available = limits.memory()
            for _ in range(_CHECKS_PER_READING):
                before, resident = resident, heap.resident()
                slack = min(max(self._slack * self._needed, _LEAST_SLACK), available / 2)
                self._release_beyond(slack, resident)
                heap.renew_advice()
                sleep(_WHILE_CHANGING if abs(resident - before) > 1 << 20 else _WHILE_STEADY)
                if self not in _active:
                    return
            # Released holes still count as address space, of which the kernel refuses to fork too much.
            is_sprawling = heap.heap_end() - self._heap_began > max(total / 2, 2 * self._needed)
            self._is_short = is_sprawling or available / total < _TO_CONTINUE

    def _release_beyond(self, slack: float, resident: int) -> None:
        # A release seldom falls on a step's peak, so we follow what is allocated for a while after one, and
        # from the start.
        if self._steps < self._follow_until and resident > self._needed and (allocated := heap.allocated()):
            self._needed = max(self._needed, min(resident, allocated + self._outside_heap))
        if resident > self._needed + slack:
            heap.release_holes()
            self.outcome.count("releases")
            if (left := heap.resident()) > self._needed:
                # That may still include the last free block, and what the job has freed meanwhile.
                heap.releaser()()
                self._needed = max(self._needed, min(left, heap.resident()))
            self._follow_until = self._steps + _FOLLOWED_STEPS
            if _SETTLING_STEPS <= self._released_in == self._steps - 1:
                self._slack = _WIDE_SLACK
            self._released_in = self._steps

    def after_step(self) -> None:
        if self not in _active:
            return
        self._steps += 1
        if self._is_short:
            self.edits.undo()
            self.outcome.withdrawn = True
            self.fault("taken back, because the job's memory ran short or could not be read")
            return
        # The largest blocks fragment the heap most, and workers' memory comes on top of that.
        keeps_largest = not self.auto or bool(operator.length_hint(self._until_fork))
        if keeps_largest != self._keeps_largest:
            self._keeps_largest = keeps_largest
            heap.keep_mapped(keeps_largest)


def _leave_in_child() -> None:
    """Nothing would watch a worker's heap, so it allocates as it does in stock."""
    for work in _active[:]:
        work.edits.undo()
        heap.fill_holes()


os.register_at_fork(after_in_child=_leave_in_child)

PASS = KeepMapped
