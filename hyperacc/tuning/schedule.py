"""How many trials run at once, and how their steps are divided into turns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hyperacc.tuning.protocol import CHECKED_STEPS
from hyperacc.tuning.results import Result
from hyperacc.tuning.speed import LEAST_TURNS

LEAST_STEPS = CHECKED_STEPS + LEAST_TURNS
#: A trial needs this many steps for each worker: two of warm-up, and one in each turn.
STEPS_PER_WORKER = 2 + LEAST_TURNS
#: Waking a process and refilling the caches must not count.
_TURN_SECONDS = 0.1
_MOST_LANES = 4


@dataclass(frozen=True)
class Schedule:
    warm_up: int
    #: Steps in a turn, and the most turns that the trial's steps allow.
    turn: int
    turns: int

    def steps_after(self, turns: int) -> int:
        return self.warm_up + turns * self.turn


def schedule(step_seconds: float, steps: int, workers: Sequence[int], epoch: int | None) -> Schedule:
    # N workers deliver N batches at once, and start with up to 2 N in hand.
    burst = max(1, *workers)
    warm_up = max(CHECKED_STEPS, min(2 * burst, steps // 4))
    timed = steps - warm_up
    turn = max(1, min(math.ceil(_TURN_SECONDS / step_seconds), timed // 18))
    turn = burst * math.ceil(turn / burst)
    # Workers start anew in each epoch. The median sees that only if it happens in every turn.
    if any(workers) and epoch and epoch * LEAST_TURNS <= timed:
        turn = epoch * math.ceil(turn / epoch)
    turn = min(turn, timed // LEAST_TURNS)
    return Schedule(warm_up, turn, timed // turn)


def lanes_for(stock: Result, available_bytes: int) -> int:
    """Trials take turns only where that is safe. Two may not fit on a device, and ranks listen on ports."""
    if stock.facts["device"] != "cpu" or stock.facts["distributed"]:
        return 1
    return max(1, min(_MOST_LANES, available_bytes // (2 * stock.memory)))
