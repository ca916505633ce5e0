"""How many trials run at once, and how their steps are divided into turns."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from hyperacc.runtime.timing import LEAST_TURNS
from hyperacc.tools.harness.protocol import CHECKED_STEPS
from hyperacc.tools.tune.results import Result

LEAST_STEPS = CHECKED_STEPS + LEAST_TURNS
#: A trial needs this many steps for each worker: two of warm-up, and one in each turn.
STEPS_PER_WORKER = 2 + LEAST_TURNS
#: Waking a process and refilling the caches must not count. Workers take longer to find their rhythm.
_TURN_SECONDS, _TURN_SECONDS_WITH_WORKERS = 0.1, 0.3
#: Any job is taken to have this many steps. One that shows more may run for up to these seconds of stock.
ASSUMED_STEPS, _TRIAL_SECONDS = 96, 20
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
    seconds = _TURN_SECONDS_WITH_WORKERS if any(workers) else _TURN_SECONDS
    turn = max(1, min(math.ceil(seconds / step_seconds), timed // 18))
    turn = burst * math.ceil(turn / burst)
    # Workers start anew in each epoch. The median sees that only if it happens in every turn.
    if any(workers) and epoch and epoch * LEAST_TURNS <= timed:
        turn = epoch * math.ceil(turn / epoch)
    turn = min(turn, timed // LEAST_TURNS)
    return Schedule(warm_up, turn, timed // turn)


def most_steps(stock: Result) -> int:
    """A trial should stop before the job ends, but only a framework says when that is."""
    facts = stock.facts
    half_an_epoch = (facts.get("epoch") or 0) // (2 * facts.get("batches", 1))
    enough = max(ASSUMED_STEPS, int(_TRIAL_SECONDS / statistics.fmean(stock.turns)))
    return min(enough, facts.get("length") or max(ASSUMED_STEPS, half_an_epoch))


def lanes_for(stock: Result, available_bytes: int) -> int:
    """Trials take turns only where that is safe. Two may not fit on a device, and ranks listen on ports."""
    if stock.facts["device"] != "cpu" or stock.facts["distributed"]:
        return 1
    return max(1, min(_MOST_LANES, available_bytes // (2 * stock.memory)))
