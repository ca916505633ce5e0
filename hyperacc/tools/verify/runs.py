"""Starts the job as stock and as accelerated, and times the two over the same steps."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from hyperacc.options.kinds import OFF
from hyperacc.options.resolve import CONFIG
from hyperacc.options.table import OPTIONS
from hyperacc.runtime.timing import LEAST_TURNS
from hyperacc.tools.harness import schedule
from hyperacc.tools.harness.load import HostLoad
from hyperacc.tools.harness.protocol import (
    BEGAN_SAVING,
    CHECKED_STEPS,
    PAST_TRAINING,
    Result,
    Spec,
    TrialError,
)
from hyperacc.tools.harness.sandbox import Sandbox
from hyperacc.tools.harness.trial import Trial, recording_variables, turn_order

#: Unless `--steps` says otherwise, stock is timed for about this long, and for at least so many steps.
_TIMED_SECONDS, _TIMED_STEPS = 8.0, 2 * LEAST_TURNS + 1
#: What a first step may take to compile, before it counts as hung.
_SECONDS_TO_COMPILE = 1800
#: What stock may take after its last step, to validate and save. The other trials get more.
_SECONDS_TO_FINISH = 120


@dataclass(frozen=True)
class Timed:
    """Two trials that ran the same turns. The first turn only warms up."""

    stock: Result
    accelerated: Result
    #: The step at which each turn ends.
    ends: list[int]
    took_turns: bool


class Runs:
    def __init__(
        self,
        command: list[str],
        steps: int | None,
        config: str | None,
        sandbox: Sandbox,
        say: Callable[[str], None],
    ) -> None:
        self._command, self._sandbox, self._say = command, sandbox, say
        self._variables = recording_variables()
        if config:
            self._variables[CONFIG] = os.path.abspath(os.path.expanduser(config))
        self.starts, self.load = 0, HostLoad(say)
        #: The steps that were asked for, those that a trial makes, and the most that it may.
        self._asked = steps
        self.steps = self._most_steps = steps or CHECKED_STEPS
        thorough = max(min(self.steps, CHECKED_STEPS), self.steps // 2)
        self._stock = Spec({"all": OFF}, warm_up=thorough, turn=0, trace=True, saves=sandbox.can_save)
        # The lines after training may publish the model, so they run only if `--steps` reaches past the job's
        # end. They usually write too, or read a checkpoint.
        if steps and sandbox.can_save:
            self._stock = replace(self._stock, past_training_within=steps)
        self._patience = math.inf
        #: Whether trials go on after the job's last step, and whether they may.
        self._finishes, self._may_finish = False, True
        #: Features that are off in all later trials.
        self._without: Sequence[str] = ()
        #: Why the frameworks' checkpoints are switched off, and why trials stop before the job's end.
        self.why_unsaved = "" if sandbox.can_save else "trials cannot save on a host without an overlay"
        self.why_unfinished = ""

    @contextlib.contextmanager
    def _started(self, label: str, spec: Spec) -> Iterator[Trial]:
        self.starts += 1
        self._say(label)
        flags = {OPTIONS[name].variable: "0" for name in spec.options} if spec.own_options else {}
        folder = self._sandbox.folder / str(self.starts)
        trial = Trial(self._command, self._variables | flags, {}, spec, folder, self._sandbox)
        with contextlib.closing(trial):
            yield trial
        # If the sandbox ended it, that says nothing about hyperacc. The first stock trial has other ways out.
        if trial.result.advice and not spec.watch_precision:
            trial.result.raise_if_failed("at a write")

    def _accelerated(self, without: Sequence[str] = ()) -> Spec:
        return replace(self._stock, options=dict.fromkeys([*self._without, *without], OFF), own_options=True)

    def _advance(self, trial: Trial, *ends: int) -> None:
        for steps in ends:
            compiling = _SECONDS_TO_COMPILE if trial.steps < CHECKED_STEPS else 0
            trial.advance(steps, lambda: None, self._patience + compiling)

    def _finish(self, *trials: Trial) -> None:
        """A short job's last validation and checkpoint come after its last step."""
        for trial in trials if self._finishes else ():
            more = 0 if math.isinf(self._patience) else self._patience + 2 * _SECONDS_TO_FINISH
            trial.finish(lambda: None, _SECONDS_TO_FINISH + more)

    def first_stock(self) -> Result:
        """It shows how long the other trials can be."""
        stock = self._measure_stock("running stock")
        while stock.failure and (label := self._ask_less(stock)):
            stock = self._measure_stock(label)
        stock.raise_if_failed("at a write" if stock.advice else "as stock")
        if not stock.traced_steps:
            raise TrialError("the job makes no step with a torch optimizer.")
        if stock.applied:  # what a job may not run without. If it does run, those are compared too.
            finishes = self._finishes
            needed, self._stock = self._stock, replace(self._stock, keep_enabling=False)
            bare = self._measure_stock(f"running stock without {', '.join(stock.applied)}")
            if bare.advice:
                bare.raise_if_failed("at a write")
            if bare.failure:
                self._stock, self._finishes = needed, finishes
            else:
                stock = bare
        self._patience = schedule.patience(stock, 2)
        self.load.stock_took(stock.step_seconds)
        return stock

    def _ask_less(self, failed: Result) -> str:
        """Leave out the part of the job in which stock may have failed. Returns a label, or nothing."""
        what = f"{failed.what_failed} ({failed.cause})"
        if PAST_TRAINING in failed.marks:
            self._stock = replace(self._stock, past_training_within=0)
            self.why_unfinished = f"In the script's lines after training, stock {what}"
            return "running stock without the lines after training"
        if BEGAN_SAVING in failed.marks:
            self._stock = replace(self._stock, saves=False, past_training_within=0)
            self.why_unsaved = f"stock {what} in a trial that saved"
            return "running stock without saving"
        if self._finishes:
            self._may_finish, self.why_unfinished = False, f"After its last step, stock {what}"
            return "running stock only to its last step"
        return ""

    def _measure_stock(self, label: str) -> Result:
        spec = replace(self._stock, watch_precision=True)
        with self._started(label, spec) as trial, self.load.watching():
            stock, self._finishes = trial.result, False
            self._advance(trial, 1)
            self._advance(trial, min(spec.warm_up, stock.facts.length or spec.warm_up))
            if trial.is_live:
                self._choose_steps(stock)
                self._advance(trial, *self._turn_ends(stock))
            self._finishes = self._may_finish and trial.is_live and trial.steps == stock.facts.length
            self._finish(trial)
        if stock.ended:
            self.steps = self._most_steps = stock.traced_steps
            self._finishes = True
        return stock

    def _choose_steps(self, stock: Result) -> None:
        if self._asked:
            self.steps = self._most_steps = min(self._asked, stock.facts.length or self._asked)
            return
        wanted = CHECKED_STEPS + max(_TIMED_STEPS, int(_TIMED_SECONDS / stock.step_seconds))
        self._most_steps = schedule.most_steps(stock)
        self.steps = min(self._most_steps, wanted, schedule.ASSUMED_STEPS)

    def _turn_ends(self, stock: Result, added_workers: int = 0) -> list[int]:
        thorough, workers = len(stock.warm_up), [stock.facts.workers or 0, added_workers]
        steps = max(self.steps, min(self._most_steps, thorough + schedule.STEPS_PER_WORKER * max(workers)))
        if steps - thorough <= LEAST_TURNS:
            return list(range(thorough + 1, steps + 1))
        # The step after the thorough ones is left out, because the tracer has just taken its patches away.
        shift = thorough + 1 - CHECKED_STEPS
        planned = schedule.schedule(stock.step_seconds, steps - shift, workers, stock.facts.epoch)
        return [*(shift + planned.steps_after(turn) for turn in range(planned.turns)), steps]

    def timed(self, first: Result) -> Timed:
        """The accelerated job and stock once more. They take turns where two copies of the job can run."""
        if schedule.concurrency(first) > 1:
            timed = self._in_turns(first)
            # Two copies may want the same port or lock, or not fit.
            if not timed.stock.failure:
                return timed
        with self._started("running accelerated", self._accelerated()) as trial, self.load.watching():
            self._advance(trial, len(first.warm_up))
            ends = self._turn_ends(first, added_workers(trial.result))
            self._advance(trial, *ends)
            self._finish(trial)
        with self._started("running stock again", self._stock) as stock, self.load.watching():
            self._advance(stock, len(first.warm_up), *ends)
            self._finish(stock)
        return Timed(stock.result, trial.result, ends, took_turns=False)

    def _in_turns(self, first: Result) -> Timed:
        specs = {"running accelerated": self._accelerated(), "running stock again, in turns": self._stock}
        with contextlib.ExitStack() as stack, self.load.watching():
            trials = []
            for label, spec in specs.items():
                trials.append(stack.enter_context(self._started(label, replace(spec, freeze=True))))
                self._advance(trials[-1], len(first.warm_up))
            accelerated, stock = trials
            ends = self._turn_ends(first, added_workers(accelerated.result))
            for turn, steps in enumerate(ends):
                for trial in turn_order(trials, turn):
                    self._advance(trial, steps)
            self._finish(*trials)
        return Timed(stock.result, accelerated.result, ends, took_turns=True)

    def _check(self, label: str, spec: Spec, steps: int) -> Result:
        with self._started(label, spec) as trial:
            self._advance(trial, min(steps, self._most_steps))
            if steps > self._most_steps:
                self._finish(trial)
        return trial.result

    def stock(self, label: str, steps: int, perturb: int = 0) -> Result:
        result = self._check(label, replace(self._stock, perturb=perturb), steps)
        result.raise_if_failed("when stock was run again")
        return result

    def accelerated(self, label: str, steps: int, without: Sequence[str] = ()) -> Result:
        return self._check(label, self._accelerated(without), steps)

    def turn_randomness_off(self) -> None:
        """In all later trials."""
        self._stock = replace(self._stock, derandomize=True)

    def seed_batches(self, is_on: bool) -> None:
        """In all later trials."""
        self._stock = replace(self._stock, seed_batches=is_on)

    def leave_out(self, *features: str) -> None:
        """In all later trials."""
        self._without = features


def added_workers(result: Result) -> int:
    return result.features.get("dataloader", {}).get("workers", 0)
