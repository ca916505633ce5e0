"""`gc`: fewer pauses of Python's cycle collector."""

import gc

from hyperacc.passes.base import Pass
from hyperacc.runtime.gc_timer import time_collections

#: Python 3.12 starts with a few hundred frozen objects of its own.
_FROZEN_BY_PYTHON = 1000


class Collector(Pass):
    def declines(self, target: object) -> str | None:
        return "the program has disabled the collector" if self.auto and not gc.isenabled() else None

    def apply(self, target: object) -> None:
        mode = self.options["gc_mode"]
        if mode == "disable":
            if gc.isenabled():
                gc.disable()
                self.edits.on_undo(gc.enable)
            self.outcome.note("automatic collection disabled")
        else:
            self._set_thresholds()
        # At import, most start-up objects are still to come.
        self._freeze_due = mode == "reduce_frequency"
        if self.job.device:
            self.job_found()
        if self.options["gc_monitor"]:
            self._monitor()
        self.outcome.done = True

    def job_found(self) -> None:
        due, self._freeze_due = self._freeze_due, False
        # Unfreezing is all or nothing, so objects that the program froze rule ours out.
        if due and gc.get_freeze_count() < _FROZEN_BY_PYTHON:
            gc.collect()  # frozen garbage, such as an earlier model, would never be freed
            gc.freeze()
            self.edits.on_undo(gc.unfreeze)
            self.outcome.note("start-up objects frozen")

    def _set_thresholds(self) -> None:
        before = gc.get_threshold()
        wanted = tuple(self.options[f"gc_gen{generation}"] for generation in range(3))
        gc.set_threshold(*wanted)
        ours = gc.get_threshold()
        self.edits.on_undo(lambda: gc.set_threshold(*before) if gc.get_threshold() == ours else None)
        self.outcome.note(f"thresholds {', '.join(map(str, wanted))}")

    def _monitor(self) -> None:
        def collected(seconds: float) -> None:
            self.outcome.count("collections")
            self.outcome.count("pause_seconds", seconds)

        self.outcome.count("collections", 0)
        self.outcome.count("pause_seconds", 0.0)
        time_collections(self.edits, collected)


PASS = Collector
