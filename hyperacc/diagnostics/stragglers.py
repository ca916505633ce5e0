"""Finds the rank that the others wait for.

Ranks leave their figures in the process group's key-value store and read only what is there already.
There is no collective, so a rank that ends early or measures nothing holds nobody up.
"""

from __future__ import annotations

import json
from statistics import median

from hyperacc.compat.torch.distributed import default_store
from hyperacc.diagnostics.breakdown import Breakdown
from hyperacc.errors import summary
from hyperacc.runtime import ranks
from hyperacc.runtime.log import logger

_KEY = "hyperacc/steps/"
_PERIOD = 512
#: A rank straggles if it is behind the typical other rank by this share of the step.
_MARGIN = 0.15
# No rank waits for another in the first set. With DDP the others wait in backward, which the second omits.
_OWN_TIME = (("data", "gc"), ("data", "gc", "forward", "optimizer", "other"))


def find(means: list[dict[str, float]]) -> tuple[int, str] | None:
    """The straggler and the part in which it loses most, from each rank's mean seconds."""

    def excess(rank: int, parts: tuple[str, ...]) -> float:
        times = [sum(mean[part] for part in parts) for mean in means]
        return times.pop(rank) - median(times)

    step = median(sum(mean.values()) for mean in means)
    for parts in _OWN_TIME:
        _, slowest = max((sum(mean[part] for part in parts), rank) for rank, mean in enumerate(means))
        if excess(slowest, parts) > _MARGIN * step:
            return slowest, max((excess(slowest, (part,)), part) for part in parts)[1]
    return None


class Exchange:
    """A round takes three steps: every rank writes, rank 0 judges, and the others read its verdict."""

    def __init__(self, breakdown: Breakdown) -> None:
        self._breakdown = breakdown
        self._stages = [self._write, self._judge, self._read]
        self._began = -len(self._stages)

    def step_ended(self, step: int) -> None:
        if step % _PERIOD == 0 or (step >= 4 and step.bit_count() == 1):  # 4, 8, 16 and so on
            self._began = step
        if step - self._began >= len(self._stages):
            return
        try:
            self._store, self._place = default_store(), ranks.current()
            if self._store is not None and self._place.world_size > 1:
                self._stages[step - self._began]()
        except Exception as error:  # the rank that served the store has ended
            logger.debug("[step_times] No more figures from other ranks: %s", summary(error))
            self._stages = []
        finally:
            self._store = None

    def _write(self) -> None:
        count, sums = self._breakdown.totals()
        if count:
            means = {part: seconds / count for part, seconds in sums.parts().items()}
            self._store.set(f"{_KEY}{self._place.rank}", json.dumps(means))

    def _judge(self) -> None:
        keys = [f"{_KEY}{rank}" for rank in range(self._place.world_size)]
        if self._place.rank == 0 and self._store.check(keys):
            self._breakdown.straggler = find([json.loads(text) for text in self._store.multi_get(keys)])
            self._store.set(f"{_KEY}verdict", json.dumps(self._breakdown.straggler))

    def _read(self) -> None:
        if self._place.rank != 0 and self._store.check([f"{_KEY}verdict"]):
            self._breakdown.straggler = json.loads(self._store.get(f"{_KEY}verdict"))
