"""How many trials run at once, and how their steps are divided into turns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hyperacc.hardware import limits
from hyperacc.runtime.timing import LEAST_TURNS
from hyperacc.tools.harness.protocol import CHECKED_STEPS, Result

LEAST_STEPS = CHECKED_STEPS + LEAST_TURNS
#: A trial needs this many steps for each worker: two of warm-up, and one in each turn.
STEPS_PER_WORKER = 2 + LEAST_TURNS
#: Waking a process and refilling the caches must not count. Workers take longer to find their rhythm.
_TURN_SECONDS, _TURN_SECONDS_WITH_WORKERS = 0.1, 0.3
#: Any job is taken to have this many steps. One that shows more may run for up to these seconds of stock.
ASSUMED_STEPS, _TRIAL_SECONDS = 96, 20
_MOST_CONCURRENT = 4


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
    turn = max(1, min(math.ceil(seconds / step_seconds), timed // (3 * LEAST_TURNS)))
    turn = burst * math.ceil(turn / burst)
    # Workers start anew in each epoch. The median sees that only if it happens in every turn.
    if any(workers) and epoch and epoch * LEAST_TURNS <= timed:
        turn = epoch * math.ceil(turn / epoch)
    turn = min(turn, timed // LEAST_TURNS)
    return Schedule(warm_up, turn, timed // turn)


def most_steps(stock: Result) -> int:
    """A trial should stop before the job ends, but only a framework says when that is."""
    facts = stock.facts
    half_an_epoch = (facts.epoch or 0) // (2 * facts.batches_per_step)
    enough = max(ASSUMED_STEPS, int(_TRIAL_SECONDS / stock.step_seconds))
    return min(enough, facts.length or max(ASSUMED_STEPS, half_an_epoch))


def concurrency(stock: Result) -> int:
    """Trials take turns only where that is safe. Two may not fit on a device, and ranks listen on ports."""
    if not stock.facts.is_host or stock.facts.is_distributed:
        return 1
    _, available = limits.memory()
    return max(1, min(_MOST_CONCURRENT, available // (2 * stock.memory)))


def patience(stock: Result, concurrent: int = 1) -> float:
    """The seconds of silence after which a trial has hung, unless it compiles."""
    # In the first step, an accelerator's kernels are built and tested.
    least = 20 if stock.facts.is_host else 120
    return least + 2 * concurrent * stock.start_up + 20 * max(stock.warm_up + stock.turns)
