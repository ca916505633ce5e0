"""Predicts how long trials take, so that the search can keep to its budget."""

import math
from collections.abc import Sequence

from hyperacc.hardware import limits
from hyperacc.tools.harness.protocol import CHECKED_STEPS, Plan, Result
from hyperacc.tools.harness.schedule import Schedule, schedule
from hyperacc.tools.tune import plans
from hyperacc.tools.tune.plans import COMPILE, WORKERS

#: A guess, until a trial has compiled.
_SECONDS_TO_COMPILE = 30.0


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
        self._step_seconds[plans.key(result.plan)] = result.step_seconds
        warm_up = sum(result.warm_up[:CHECKED_STEPS])
        if COMPILE in result.plan:
            self._compiled_warm_up = warm_up
        else:
            self._eager_warm_up = max(warm_up, self._eager_warm_up)

    def step_times(self, contenders: Sequence[Plan]) -> list[float]:
        """Each one's step as last measured, or else that of the one before it."""
        found = [self._stock.step_seconds]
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
