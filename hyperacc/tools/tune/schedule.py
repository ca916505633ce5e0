"""How many trials run at once, how their steps are divided into turns, and how long that takes."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from hyperacc.hardware import limits
from hyperacc.runtime.timing import LEAST_TURNS
from hyperacc.tools.harness.protocol import CHECKED_STEPS, Plan, Result
from hyperacc.tools.tune import plans
from hyperacc.tools.tune.plans import COMPILE, WORKERS

LEAST_STEPS = CHECKED_STEPS + LEAST_TURNS
#: A trial needs this many steps for each worker: two of warm-up, and one in each turn.
STEPS_PER_WORKER = 2 + LEAST_TURNS
#: Waking a process and refilling the caches must not count. Workers take longer to find their rhythm.
_TURN_SECONDS, _TURN_SECONDS_WITH_WORKERS = 0.1, 0.3
#: Any job is taken to have this many steps. One that shows more may run for up to these seconds of stock.
ASSUMED_STEPS, _TRIAL_SECONDS = 96, 20
_MOST_CONCURRENT = 4
#: A guess, until a trial has compiled.
_SECONDS_TO_COMPILE = 30.0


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
    enough = max(ASSUMED_STEPS, int(_TRIAL_SECONDS / statistics.fmean(stock.turns)))
    return min(enough, facts.length or max(ASSUMED_STEPS, half_an_epoch))


def concurrency(stock: Result, available_bytes: int) -> int:
    """Trials take turns only where that is safe. Two may not fit on a device, and ranks listen on ports."""
    if not stock.facts.is_host or stock.facts.is_distributed:
        return 1
    return max(1, min(_MOST_CONCURRENT, available_bytes // (2 * stock.memory)))


class CostModel:
    """Predicts the time of trials from stock and from those that have run."""

    def __init__(self, stock: Result) -> None:
        self._stock = stock
        #: Seconds of the checked steps.
        self._eager_warm_up, self._compiled_warm_up = 0.0, _SECONDS_TO_COMPILE
        self._step_seconds: dict[plans.Key, float] = {}

    def learn(self, result: Result) -> None:
        if not result.turns:
            return
        self._step_seconds[plans.key(result.plan)] = statistics.fmean(result.turns)
        warm_up = sum(result.warm_up[:CHECKED_STEPS])
        if COMPILE in result.plan:
            self._compiled_warm_up = warm_up
        else:
            self._eager_warm_up = max(warm_up, self._eager_warm_up)

    def step_times(self, contenders: Sequence[Plan]) -> list[float]:
        """Each one's step as last measured, or else that of the one before it."""
        found = [statistics.fmean(self._stock.turns)]
        for plan in contenders:
            found.append(self._step_seconds.get(plans.key(plan), found[-1]))
        return found[1:]

    def schedule(self, contenders: Sequence[Plan], steps: int) -> Schedule:
        facts = self._stock.facts
        workers = [plan.get(WORKERS, facts.workers or 0) for plan in contenders]
        return schedule(min(self.step_times(contenders)), steps, workers, facts.epoch)

    def seconds(self, contenders: Sequence[Plan], steps: int, turns: int, concurrent: int) -> float:
        longest = self.schedule(contenders, steps)
        unchecked = longest.steps_after(min(turns, longest.turns)) - CHECKED_STEPS
        starts = math.ceil(len(contenders) / min(concurrent, len(limits.allowed_cpus())))
        warm_up = sum(self._compiled_warm_up if COMPILE in p else self._eager_warm_up for p in contenders)
        return starts * self._stock.start_up + warm_up + unchecked * sum(self.step_times(contenders))
