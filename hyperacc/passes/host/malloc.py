"""`malloc`: keeps freed host memory mapped.

glibc unmaps every large tensor when it is freed, so the next step faults each page in again.
"""

from time import monotonic

import psutil

from hyperacc.hardware import heap, limits
from hyperacc.passes.base import Declined, Pass

#: Free pages are given back before resident memory exceeds what one step touches by this factor. That is
#: as late as possible, because the next step must fault them in again.
_BOUND = 1.1
#: Where lengths vary, the pages are soon needed again. So a release within this many steps of the last widens
#: the bound by this much, up to this factor.
_SOON, _WIDENING, _WIDEST_BOUND = 10, 0.1, 1.3
#: Shares of the job's memory that must be available to start on auto, and to go on.
_TO_START, _TO_CONTINUE = 0.3, 0.1
#: Optimizer state appears in the first step, so the heap has its shape after the second.
_SETTLING_STEPS = 2
_SECONDS_BETWEEN_CHECKS = 0.2


def _available_share() -> float:
    total, available = limits.memory()
    return available / total


class KeepMapped(Pass):
    _steps = 0
    _next_check = 0.0
    #: What is resident one step after a release, when only what a step touches is mapped.
    _working_set = 0
    _resident = 0
    _bound = _BOUND
    #: The step after which pages were last given back.
    _released_at = 0
    _just_released = False
    _active = False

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
        self.edits.on_undo(self._stop)
        self._active = True
        # Free pages are given back only when a step ends, so auto keeps no large block until one has.
        if not heap.keep_mapped(largest=not self.auto):
            raise Declined("the allocator refused the settings")
        self.irreversible("malloc: glibc's mmap and trim thresholds stay fixed, at 32 and 64 MB")
        self.outcome.note("freed memory stays mapped")
        self.outcome.done = True

    def _stop(self) -> None:
        self._active = False
        heap.stop_keeping_mapped()

    def after_step(self) -> None:
        self._steps += 1
        if self._steps == 1 and self._active:
            heap.keep_mapped(largest=True)
        is_due = self._steps <= _SETTLING_STEPS or self._just_released or monotonic() > self._next_check
        if not (self._active and is_due):
            return
        self._next_check = monotonic() + _SECONDS_BETWEEN_CHECKS
        resident = psutil.Process().memory_info().rss
        growth, self._resident = max(0, resident - self._resident), resident
        if self._just_released:
            self._just_released = False
            known = self._working_set or resident
            # One reading may be high only because that step's blocks were badly placed.
            self._working_set = max(known, (known + resident) // 2)
        elif self._steps >= _SETTLING_STEPS and resident + growth > self._bound * self._working_set:
            # The first release also lets the pages come back as huge ones, which `thp` has asked for by now.
            heap.release_holes()
            if self._released_at and self._steps - self._released_at <= _SOON:
                self._bound = min(self._bound + _WIDENING, _WIDEST_BOUND)
            self._just_released, self._released_at = True, self._steps
            self.outcome.count("releases")
        if _available_share() < _TO_CONTINUE:
            self.edits.undo()
            self.outcome.withdrawn = True
            self.fault(f"taken back, because less than {_TO_CONTINUE:.0%} of the job's memory was free")


PASS = KeepMapped
