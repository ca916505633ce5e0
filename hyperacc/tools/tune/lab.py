"""The experiments that the search can ask for: a survey of stock, a plan's first steps, and a race."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hyperacc.hardware import limits
from hyperacc.runtime import timing
from hyperacc.tools.harness.protocol import CHECKED_STEPS, Spec
from hyperacc.tools.tune import config, plans
from hyperacc.tools.tune.plans import COMPILE, WORKERS, Plan
from hyperacc.tools.tune.results import Match, OutOfTime, Result, TuneError
from hyperacc.tools.tune.runner import Runner
from hyperacc.tools.tune.schedule import ASSUMED_STEPS, LEAST_STEPS, Schedule, lanes_for, most_steps, schedule

_SURVEY_STEPS = 12
#: The share of the budget for one trial's timed turns.
_TURNS_SHARE = 0.025
#: A guess, until a trial has compiled.
_SECONDS_TO_COMPILE = 30.0


class Lab:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        #: How many trials may be alive at once.
        self.lanes = 1
        self.steps = runner.job.steps or ASSUMED_STEPS
        self.noise = timing.LEAST_NOISE
        #: The job has run to its own end.
        self.finished = False
        self._config = runner.job.out if config.holds_options(runner.job.out) else ""
        self._stock = Result({})
        #: Seconds of the checked steps, without compilation and with it.
        self._warm_up = {False: 0.0, True: _SECONDS_TO_COMPILE}
        self._step_seconds: dict[Any, float] = {}
        self._traces: dict[Any, Result] = {}
        self._alone: dict[Any, Result] = {}

    def survey(self) -> Result:
        """Run stock, to learn where its step goes and how the other trials can run."""
        self.runner.progress.begin("stock")
        spec = Spec(plans.options_of({}) | {"step_times": True}, self._config, survey=True)
        with self.runner.running([({}, spec)]) as (trial,):
            self.runner.advance(trial, 1)  # a later pause would count in the step's split
            facts = trial.result.facts
            self.steps = min(self.steps, facts.get("length") or self.steps)
            # Workers deliver their batches in bursts.
            self.runner.advance(trial, min(self.steps, max(_SURVEY_STEPS, 4 * facts.get("workers", 0))))
        stock = self._stock = trial.result
        if stock.failure:
            raise TuneError(stock.complaint("without any change"))
        self._learn(stock)
        if not (self.runner.job.steps or self.finished):
            self.steps = most_steps(stock)
        self.lanes = lanes_for(stock, limits.memory()[1])
        # In the first step, an accelerator's kernels are built and tested.
        least = 20 if stock.facts["device"] == "cpu" else 120
        self.runner.patience = least + 2 * self.lanes * stock.start_up + 20 * max(stock.warm_up + stock.turns)
        return stock

    def trace(self, plan: Plan, calm: bool = False) -> Result:
        """The plan's first steps, with every kernel that it could choose."""
        if (key := (plans.key(plan), calm)) not in self._traces:
            self.runner.progress.begin("checking without randomness" if calm else "checking")
            spec = Spec(plans.options_of(plan), self._config, untimed=True, calm=calm)
            with self.runner.running([(plan, spec)]) as (trial,):
                self.runner.advance(trial, CHECKED_STEPS)
            self._traces[key] = trial.result
        return self._traces[key]

    def race(
        self, label: str, base: Plan, others: Sequence[Plan], *, nudge: bool = False, final: bool = False
    ) -> list[Match]:
        """Time each of the others against `base`. A final race is fresh and longer, and never ends early."""
        contenders = [base, *others]
        pace = self._fitted(contenders, _TURNS_SHARE * (2 if final else 1))
        alone = (plans.key(base), pace.warm_up, pace.turn)
        known = None if final or self.lanes > 1 else self._alone.get(alone)
        if self.cost(others if known else contenders) > self.runner.remaining:
            raise OutOfTime
        self.runner.progress.begin(label)
        spec = Spec({}, self._config, pace.warm_up, pace.turn, freeze=self.lanes > 1)
        entries = [
            (plan, replace(spec, options=plans.options_of(plan), nudge=nudge and index > 0))
            for index, plan in enumerate(contenders)
        ]
        if self.lanes > 1:
            results = self.runner.heat(entries, base, pace, None if final else self.noise)
            if results[0].failure or (nudge and results[1].failure):
                self.lanes = 1  # two copies of the job may want the same port or lock
                return self.race(label, base, others, nudge=nudge, final=final)
        else:
            results = [known] if known else []
            results += [self.runner.heat([entry], base, pace)[0] for entry in entries[len(results) :]]
            self._alone[alone] = results[0]
        for result in results:
            self._learn(result)
        if self.steps < pace.steps_after(timing.LEAST_TURNS):  # the job turned out shorter
            return self.race(label, base, others, nudge=nudge, final=final)
        return [Match(results[0], result) for result in results[1:]]

    def cost(self, contenders: Sequence[Plan], turns: int = timing.LEAST_TURNS) -> float:
        """Seconds that a race is expected to take."""
        pace = self._schedule(contenders)
        steps = pace.steps_after(min(turns, pace.turns)) - CHECKED_STEPS
        starts = math.ceil(len(contenders) / min(self.lanes, len(limits.allowed_cpus())))
        warm_up = sum(self._warm_up[COMPILE in plan] for plan in contenders)
        return starts * self._stock.start_up + warm_up + steps * sum(self._step_times(contenders))

    def _step_times(self, contenders: Sequence[Plan]) -> list[float]:
        """Each one's step as last measured, or else that of the one before it."""
        found = [statistics.fmean(self._stock.turns)]
        for plan in contenders:
            found.append(self._step_seconds.get(plans.key(plan), found[-1]))
        return found[1:]

    def _schedule(self, contenders: Sequence[Plan]) -> Schedule:
        facts = self._stock.facts
        workers = [plan.get(WORKERS, facts.get("workers", 0)) for plan in contenders]
        return schedule(min(self._step_times(contenders)), self.steps, workers, facts.get("epoch"))

    def _fitted(self, contenders: Sequence[Plan], share: float) -> Schedule:
        """The schedule, with as many turns as fit into that share of the budget for each contender."""
        pace = self._schedule(contenders)
        spare = 0.7 * (self.runner.remaining - self.cost(contenders, 0))
        seconds = min(spare, share * self.runner.job.budget * len(contenders))
        turns = int(seconds / (pace.turn * sum(self._step_times(contenders))))
        return replace(pace, turns=min(pace.turns, max(timing.LEAST_TURNS, turns)))

    def _learn(self, result: Result) -> None:
        plan, compiled = result.plan, COMPILE in result.plan
        # Once stock has shown where the job ends, no trial goes past its last step.
        if result.ended and not plan:
            self.finished, self.steps = True, len(result.losses)
        if self.steps < LEAST_STEPS:
            made = f"only {self.steps} steps, and a trial needs {LEAST_STEPS}"
            raise TuneError(f"the job makes {made if self.steps else 'no step with a torch optimizer'}.")
        if result.turns:
            self._step_seconds[plans.key(plan)] = statistics.fmean(result.turns)
            seconds = sum(result.warm_up[:CHECKED_STEPS])
            self._warm_up[compiled] = seconds if compiled else max(seconds, self._warm_up[False])
        if plan == plans.loader_part(plan):  # it has no kernel to choose
            self._traces.setdefault((plans.key(plan), False), result)
