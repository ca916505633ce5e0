"""Starts trials and moves them along, until the budget ends or a signal arrives."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hyperacc.tools.harness.protocol import CHECKED_STEPS, Spec
from hyperacc.tools.harness.trial import Trial
from hyperacc.tools.tune.plans import COMPILE, Plan
from hyperacc.tools.tune.progress import Progress
from hyperacc.tools.tune.results import Interrupted, Match, OutOfTime, Result
from hyperacc.tools.tune.schedule import Schedule

#: Looking after every turn would find significance in noise.
_LOOKS = (9, 15, 24, 36, 54)

Entries = Sequence[tuple[Plan, Spec]]


@dataclass(frozen=True)
class Job:
    command: list[str]
    budget: float
    #: The most steps of a trial. None derives them from stock.
    steps: int | None = None
    #: Seconds of silence that count as a hang. None derives them from stock.
    timeout: float | None = None
    #: The config file to write. If it exists, its other settings apply.
    out: str = ""


class Runner:
    def __init__(self, job: Job, folder: Path, progress: Progress, interrupted: Callable[[], bool]) -> None:
        self.job, self.progress, self._folder, self._interrupted = job, progress, folder, interrupted
        self.trials = 0
        #: Seconds of silence that count as a hang, once stock has shown what is usual.
        self.patience = math.inf
        self._deadline = time.monotonic() + job.budget
        self._reserve: Callable[[], float] = float

    @property
    def remaining(self) -> float:
        return self._deadline - time.monotonic() - self._reserve()

    @contextlib.contextmanager
    def leaving(self, seconds: Callable[[], float]) -> Iterator[None]:
        """Keep that much of the budget for later."""
        self._reserve = seconds
        try:
            yield
        finally:
            self._reserve = float

    @contextlib.contextmanager
    def running(self, entries: Entries) -> Iterator[list[Trial]]:
        with contextlib.ExitStack() as stack:
            trials = []
            for plan, spec in entries:
                self.trials += 1
                trial = Trial(self.job.command, plan, spec, self._folder / str(self.trials))
                trials.append(stack.enter_context(contextlib.closing(trial)))
            yield trials

    def advance(self, trial: Trial, steps: int) -> None:
        def tick() -> None:
            self.progress.tick(trial.steps)
            if self._interrupted():
                raise Interrupted
            if self.remaining < 0:
                raise OutOfTime

        compiles = COMPILE in trial.result.plan and trial.steps < CHECKED_STEPS
        trial.advance(steps, self.job.timeout or (math.inf if compiles else self.patience), tick)

    def heat(self, entries: Entries, base: Plan, pace: Schedule, noise: float | None = None) -> list[Result]:
        """Run trials together. Given the noise, each ends once it is clear how it compares with the first."""
        with self.running(entries) as trials:
            for steps, trial in itertools.product((0, CHECKED_STEPS), trials):
                self.advance(trial, steps)
            for trial in trials:
                added = (trial.result.plan.keys() - base.keys()) & trial.result.features.keys()
                if added and added.isdisjoint(trial.result.applied):
                    trial.close()  # it is the same as the base
            if len(trials) == 1:
                self.advance(trials[0], pace.steps_after(pace.turns))
            else:
                self._take_turns(trials, pace, noise)
        return [trial.result for trial in trials]

    def _take_turns(self, trials: list[Trial], pace: Schedule, noise: float | None) -> None:
        base, *others = trials
        for turn in range(pace.turns + 1):
            # Alternating the order cancels drift, and whatever a trial leaves in the caches.
            for trial in trials[:: -1 if turn % 2 else 1]:
                if not (base.is_live and any(other.is_live for other in others)):
                    return
                self.advance(trial, pace.steps_after(turn))
            for other in others if turn in _LOOKS else ():
                found = Match(base.result, other.result).speedup
                if noise and found and found.is_settled(noise):
                    other.close()
