"""`gc`: fewer pauses of Python's cycle collector.

It does not call `gc.freeze`, because a frozen model that refers to itself could never be freed.
"""

import gc
from time import monotonic

from hyperacc.passes.base import Pass
from hyperacc.runtime.gc_timer import time_collections

#: Collections between stages take at most this share of the time, however short the stages are.
_MOST_TIME_SHARE = 0.05


class Collector(Pass):
    _has_stepped = False
    _next_collection = 0.0

    def declines(self, target: object) -> str | None:
        return "the program has disabled the collector" if self.auto and not gc.isenabled() else None

    def apply(self, target: object) -> None:
        if self.options["gc_mode"] == "disable":
            if gc.isenabled():
                gc.disable()
                self.edits.on_undo(gc.enable)
            self.outcome.note("automatic collection disabled")
        else:
            self._set_thresholds()
        if self.options["gc_monitor"]:
            time_collections(self.edits, self.outcome.details)
        self.outcome.done = True

    def _set_thresholds(self) -> None:
        before = gc.get_threshold()
        wanted = tuple(self.options[f"gc_gen{generation}"] for generation in range(3))
        gc.set_threshold(*wanted)
        ours = gc.get_threshold()
        self.edits.on_undo(lambda: gc.set_threshold(*before) if gc.get_threshold() == ours else None)
        self.outcome.note(f"thresholds {', '.join(map(str, wanted))}")

    def after_step(self) -> None:
        self._has_stepped = True

    def job_found(self) -> None:
        """A model that comes after a step may begin a new stage or fold.

        Only a full collection frees the former model if it refers to itself, and our thresholds put that off.
        """
        if self._has_stepped and gc.isenabled() and (began := monotonic()) >= self._next_collection:
            gc.collect()
            self._has_stepped = False
            self._next_collection = began + (monotonic() - began) / _MOST_TIME_SHARE


PASS = Collector
