"""Runs the trials that the search asks for, until the budget ends or a signal arrives."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from hyperacc.runtime.timing import LEAST_NOISE, LEAST_TURNS
from hyperacc.tools.harness import schedule
from hyperacc.tools.harness.load import HostLoad
from hyperacc.tools.harness.protocol import CHECKED_STEPS, Comparison, Plan, Result, Spec, TrialError
from hyperacc.tools.harness.sandbox import Sandbox
from hyperacc.tools.harness.schedule import ASSUMED_STEPS, LEAST_STEPS, Schedule
from hyperacc.tools.harness.trial import Trial, recording_variables, turn_order
from hyperacc.tools.tune import config, plans
from hyperacc.tools.tune.costs import CostModel
from hyperacc.tools.tune.plans import COMPILE
from hyperacc.tools.tune.summary import Progress

_PROFILED_STEPS = 12
#: The share of the budget for one trial's timed turns.
_TURNS_SHARE = 0.025
#: The turns after which a clear comparison ends. Looking after every turn would find significance in noise.
_LOOKS = (9, 15, 24, 36, 54)

Entries = Sequence[tuple[Plan, Spec]]


class Interrupted(Exception):
    """A signal has asked the search to end."""


class OutOfTime(Exception):
    """The budget has no room for this trial."""


@dataclass(frozen=True)
class Request:
    """What the user has asked for."""

    command: list[str]
    budget: float
    #: The most steps of a trial. None derives them from stock.
    steps: int | None = None
    #: Seconds of silence that count as a hang. None derives them from stock.
    timeout: float | None = None
    #: The config file to write. If it exists, its other settings apply.
    out: str = ""
    allow_writes: bool = False


class TrialRunner:
    def __init__(self, request: Request, sandbox: Sandbox, progress: Progress, signals: list[int]) -> None:
        self.request, self.progress, self._sandbox, self._signals = request, progress, sandbox, signals
        self.trials = 0
        #: How many trials may be alive at once, and the most steps of each.
        self.concurrency = 1
        self.steps = request.steps or ASSUMED_STEPS
        self.noise = LEAST_NOISE
        self.load = HostLoad(progress.say)
        #: The job has run to its own end.
        self.finished = False
        #: Gives the seconds of the budget that are kept for later.
        self.reserve: Callable[[], float] = lambda: 0.0
        self._deadline = time.monotonic() + request.budget
        self._timeout = math.inf
        self._config = request.out if config.holds_options(request.out) else ""
        self._costs = CostModel(Result({}))
        self._first_steps: dict[tuple[plans.Key, bool], Result] = {}
        #: Trials that ran alone, by plan, warm-up and length of a turn. They can serve as a base again.
        self._baselines: dict[tuple[plans.Key, int, int], Result] = {}

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def remaining(self) -> float:
        """The seconds that the present stage may still use."""
        return self.seconds_left - self.reserve()

    def cost(self, contenders: Sequence[Plan], turns: int = LEAST_TURNS) -> float:
        """Seconds that a comparison is expected to take."""
        return self._costs.seconds(contenders, self.steps, turns, self.concurrency)

    def profile_stock(self) -> Result:
        """Learn where the step goes, and how the other trials can run."""
        self.progress.begin("stock")
        spec = Spec(plans.options_of({}) | {"step_times": True}, self._config, watch_precision=True)
        with self.running([({}, spec)]) as (trial,):
            self.advance(trial, 1)  # a later pause would count in the step's split
            facts = trial.result.facts
            self.steps = min(self.steps, facts.length or self.steps)
            # Workers deliver their batches in bursts.
            self.advance(trial, min(self.steps, max(_PROFILED_STEPS, 4 * (facts.workers or 0))))
        stock = trial.result
        stock.raise_if_failed("without any change")
        self._costs = CostModel(stock)
        self._learn(stock)
        if not (self.request.steps or self.finished):
            self.steps = schedule.most_steps(stock)
        self.concurrency = schedule.concurrency(stock)
        self._timeout = schedule.patience(stock, self.concurrency)
        return stock

    def first_steps(self, plan: Plan, derandomize: bool = False) -> Result:
        """The plan's checked steps, with every kernel that it could choose."""
        if (key := (plans.key(plan), derandomize)) not in self._first_steps:
            self.progress.begin("checking without randomness" if derandomize else "checking")
            spec = Spec(
                plans.options_of(plan),
                self._config,
                untimed=True,
                derandomize=derandomize,
                seed_batches=derandomize,
            )
            with self.running([(plan, spec)]) as (trial,):
                self.advance(trial, CHECKED_STEPS)
            self._first_steps[key] = trial.result
        return self._first_steps[key]

    def compare(
        self, label: str, base: Plan, others: Sequence[Plan], *, perturb: bool = False, final: bool = False
    ) -> list[Comparison]:
        """Time each of the others against `base`. The final one is fresh and longer, and never ends early."""
        contenders, take_turns = [base, *others], self.concurrency > 1
        planned = self._fitted_schedule(contenders, 2 * _TURNS_SHARE if final else _TURNS_SHARE)
        baseline = (plans.key(base), planned.warm_up, planned.turn)
        known = None if final or take_turns else self._baselines.get(baseline)
        if self.cost(others if known else contenders) > self.remaining:
            raise OutOfTime
        self.progress.begin(label)
        spec = Spec({}, self._config, warm_up=planned.warm_up, turn=planned.turn, freeze=take_turns)
        entries = [
            (plan, replace(spec, options=plans.options_of(plan), perturb=perturb and index > 0))
            for index, plan in enumerate(contenders)
        ]
        if take_turns:
            results = self._run_together(entries, base, planned, stop_early=not final)
            if results[0].failure or (perturb and results[1].failure):
                self.concurrency = 1  # two copies of the job may want the same port or lock
                return self.compare(label, base, others, perturb=perturb, final=final)
        else:
            results = [known] if known else []
            for entry in entries[len(results) :]:
                results += self._run_together([entry], base, planned)
            self._baselines[baseline] = results[0]
        for result in results:
            self._learn(result)
        if self.steps < planned.steps_after(LEAST_TURNS):  # the job turned out shorter
            return self.compare(label, base, others, perturb=perturb, final=final)
        return [Comparison(results[0], result) for result in results[1:]]

    @contextlib.contextmanager
    def running(self, entries: Entries) -> Iterator[list[Trial]]:
        with contextlib.ExitStack() as stack:
            trials = []
            for plan, spec in entries:
                self.trials += 1
                folder = self._sandbox.folder / str(self.trials)
                trial = Trial(self.request.command, recording_variables(), plan, spec, folder, self._sandbox)
                trials.append(stack.enter_context(contextlib.closing(trial)))
            with self.load.watching():
                yield trials

    def advance(self, trial: Trial, steps: int) -> None:
        def tick() -> None:
            self.progress.tick(trial.steps)
            if self._signals:
                raise Interrupted
            if self.remaining < 0:
                raise OutOfTime

        compiles = COMPILE in trial.result.plan and trial.steps < CHECKED_STEPS
        trial.advance(steps, tick, self.request.timeout or (math.inf if compiles else self._timeout))

    def _run_together(
        self, entries: Entries, base: Plan, planned: Schedule, stop_early: bool = False
    ) -> list[Result]:
        with self.running(entries) as trials:
            for steps, trial in itertools.product((0, CHECKED_STEPS), trials):
                self.advance(trial, steps)
            for trial in trials:
                added = (trial.result.plan.keys() - base.keys()) & trial.result.features.keys()
                if added and added.isdisjoint(trial.result.applied):
                    trial.close()  # it is the same as the base
            if len(trials) == 1:
                self.advance(trials[0], planned.steps_after(planned.turns))
            else:
                self._take_turns(trials, planned, stop_early)
        return [trial.result for trial in trials]

    def _take_turns(self, trials: list[Trial], planned: Schedule, stop_early: bool) -> None:
        base, *others = trials
        for turn in range(planned.turns + 1):
            for trial in turn_order(trials, turn):
                if not (base.is_live and any(other.is_live for other in others)):
                    return
                self.advance(trial, planned.steps_after(turn))
            if stop_early and turn in _LOOKS:
                for other in others:
                    speedup = Comparison(base.result, other.result).speedup
                    if speedup and speedup.is_settled(self.noise):
                        other.close()

    def _fitted_schedule(self, contenders: Sequence[Plan], share: float) -> Schedule:
        """With as many turns as fit into that share of the budget for each contender."""
        longest = self._costs.schedule(contenders, self.steps)
        spare = 0.7 * (self.remaining - self.cost(contenders, 0))
        seconds = min(spare, share * self.request.budget * len(contenders))
        count = int(seconds / (longest.turn * sum(self._costs.step_times(contenders))))
        return replace(longest, turns=min(longest.turns, max(LEAST_TURNS, count)))

    def _learn(self, result: Result) -> None:
        plan = result.plan
        # Once stock has shown where the job ends, no trial goes past its last step.
        if result.ended and not plan:
            self.finished, self.steps = True, len(result.losses)
        if self.steps == 0:
            raise TrialError("the job makes no step with a torch optimizer.")
        if self.steps < LEAST_STEPS:
            raise TrialError(f"the job makes only {self.steps} steps, and a trial needs {LEAST_STEPS}.")
        self._costs.learn(result)
        if not plan and result.turns:
            self.load.stock_took(result.step_seconds)
        if plan == plans.loader_part(plan):  # it has no kernel to choose
            self._first_steps.setdefault((plans.key(plan), False), result)
