"""What is tried, and in which order."""

from __future__ import annotations

import math
from collections.abc import Callable

from hyperacc.options.kinds import AUTO, ON
from hyperacc.options.table import OPTIONS, SETTINGS
from hyperacc.runtime import timing
from hyperacc.tools.tune import plans
from hyperacc.tools.tune.checking import Checker
from hyperacc.tools.tune.findings import KEPT, NO_EFFECT, NO_GAIN, NOT_TRIED, SUGGESTED, Findings, Row
from hyperacc.tools.tune.groups import Group
from hyperacc.tools.tune.judging import Judge
from hyperacc.tools.tune.lab import Lab
from hyperacc.tools.tune.plans import COMPILE, LOADER, MODE, WORKERS
from hyperacc.tools.tune.progress import Progress
from hyperacc.tools.tune.results import OutOfTime, Result, TuneError
from hyperacc.tools.tune.schedule import STEPS_PER_WORKER

#: Workers are tried where the step waits this much for data, and before all else from the second share on.
_SOME_WAIT, _LONG_WAIT = 0.05, 0.25
_MOST_WORKERS = next(setting.default for setting in SETTINGS if setting.name == WORKERS)
#: A tolerance for the loss beyond this says little about a kernel.
_LOOSE = 0.05
_NO_TIME = "the budget had no room for it"


def search(lab: Lab, findings: Findings, progress: Progress) -> None:
    """Fill in the findings. Whenever this raises, they hold the best plan so far."""
    try:
        stock = findings.stock = lab.survey()
        progress.surveyed(stock)
        (same,) = lab.race("stock against stock", {}, [{}], nudge=True)
    except OutOfTime:
        raise TuneError("the budget ended before stock had been measured. Raise --budget.") from None
    for repeat in (same.before, same.after):
        if repeat.failure:
            raise TuneError(repeat.complaint("when it was run again"))
    findings.calibration, findings.took_turns = same, lab.lanes > 1
    findings.noise = lab.noise = timing.noise_of(same.speedup or timing.Speedup(), findings.took_turns)
    checker = Checker(lab, stock, [same.before, same.after])
    if checker.tolerances[0][0] > _LOOSE:
        findings.notes.append(
            "Two seeded stock runs already differ in their first step, so the check catches only gross "
            "errors. The job may seed itself from the clock, or resume from what an earlier trial saved."
        )
    elif checker.tolerances[-1][0] > _LOOSE:
        findings.notes.append(
            "This job amplifies rounding errors, so two stock runs soon drift apart. Only its first step "
            "could be checked closely."
        )
    _Search(Judge(lab, checker, findings, progress), stock).run()


class _Search:
    def __init__(self, judge: Judge, stock: Result) -> None:
        self._judge, self._lab, self._findings, self._stock = judge, judge.lab, judge.findings, stock
        self._on_cpu = stock.facts["device"] == "cpu"
        self._wait = stock.shares.get("data", _SOME_WAIT)
        #: The default set, and the speed-up at which the worker count was chosen.
        self._on_auto: Group | None = None
        self._loader_tuned_at: float | None = None

    def run(self) -> None:
        if self._wait >= _LONG_WAIT:
            self._stage(LOADER, self._loader)
        # On an accelerator, compiling is too likely to pay to be left without time.
        self._stage("default set", self._default_set, spare=0.0 if self._on_cpu else 0.5)
        self._stage("more workers" if WORKERS in self._findings.plan else LOADER, self._loader)
        later = [(", ".join(plans.OPT_IN), self._opt_in), ("features that auto declines", self._forced)]
        later.insert(len(later) if self._on_cpu else 0, (COMPILE, self._compile))
        for name, stage in later:
            self._stage(name, stage)
        try:
            self._confirm()
        except OutOfTime:
            self._findings.cut_short = "the budget ended"

    def _stage(self, name: str, work: Callable[[], None], spare: float = 0.0) -> None:
        runner = self._lab.runner
        for_later_stages = spare * runner.remaining

        def reserve() -> float:
            if not (plan := self._findings.plan):
                return 0.0
            return max(for_later_stages, min(self._lab.cost([{}, plan], 15), 0.3 * runner.job.budget))

        rows = list(self._findings.rows)
        try:
            with runner.leaving(reserve):
                work()
        except OutOfTime:
            self._findings.cut_short = "the budget ended"
            if self._findings.rows == rows:
                self._judge.record(Row(name, NOT_TRIED, _NO_TIME))

    def _default_set(self) -> None:
        features = dict.fromkeys((name for name in plans.DEFAULT_SET if name not in (LOADER, COMPILE)), AUTO)
        self._on_auto = Group(self._judge, "default set", features, self._stock.shares)
        self._on_auto.explore()

    def _forced(self) -> None:
        """Auto goes by rules of thumb and by timing operators alone. A whole step may say otherwise."""
        declined = self._on_auto.declined if self._on_auto else []
        if features := {name: ON for name in declined if name in plans.HOOKS}:
            Group(self._judge, "features that auto declines", features, self._stock.shares, "=on").explore()

    def _opt_in(self) -> None:
        best, waiting = self._findings.plan, list(plans.OPT_IN)
        while waiting:
            for name, match in self._judge.heat("with", best, {n: best | {n: ON} for n in waiting}).items():
                waiting.remove(name)
                row = self._judge.row(name, {name: ON}, match)
                if row.verdict == KEPT:
                    row.verdict, row.note = SUGGESTED, OPTIONS[name].doc
                self._judge.record(row)

    def _loader(self) -> None:
        own, gained = self._stock.facts.get("workers"), self._findings.speedup.value
        # Loading takes as long as it did, so its share grows as the rest gets faster.
        wait = min(0.95, self._wait * gained)
        if self._loader_tuned_at is not None:
            if WORKERS in self._findings.plan and gained > self._loader_tuned_at:
                self._climb(2 * self._findings.plan[WORKERS])
        elif own is None or wait < _SOME_WAIT:
            why = "the job has no torch DataLoader" if own is None else f"the step waits {wait:.0%} for data"
            self._judge.record(Row(LOADER, NOT_TRIED, why))
        else:
            # Enough to load a batch in the time that the rest of the step takes.
            needed = max(own + 1, math.ceil(own / (1 - wait) if own else 1.25 * wait / (1 - wait)))
            first = min(needed, self._most_workers)
            if first <= own:
                self._judge.record(Row(LOADER, NOT_TRIED, f"it has {own} workers, and trials allow {first}"))
            elif self._climb(first) not in (KEPT, NO_EFFECT) and (fewer := (own + first) // 2) > own:
                self._try_workers(fewer)
            self._loader_tuned_at = self._findings.speedup.value

    @property
    def _most_workers(self) -> int:
        return min(_MOST_WORKERS, self._lab.steps // STEPS_PER_WORKER)

    def _try_workers(self, count: int) -> str:
        return self._judge.attempt(f"{WORKERS}={count}", {LOADER: AUTO, WORKERS: count}).verdict

    def _climb(self, count: int) -> str:
        """Double the workers while that pays. Returns the first verdict."""
        verdicts = []
        while (count := min(count, self._most_workers)) > self._findings.plan.get(WORKERS, 0):
            verdicts.append(self._try_workers(count))
            if verdicts[-1] != KEPT:
                break
            count *= 2
        return next(iter(verdicts), NO_GAIN)

    def _compile(self) -> None:
        default, *modes = OPTIONS[MODE].kind.words
        first = self._judge.attempt(COMPILE, {COMPILE: ON, MODE: default})
        # CUDA graphs can pay where plain compilation does not. On CPU there are none.
        if first.verdict == KEPT or (first.verdict == NO_GAIN and not self._on_cpu):
            for mode in (mode for mode in modes if ("no-cudagraphs" in mode) == self._on_cpu):
                self._judge.attempt(f"{MODE}={mode}", {COMPILE: ON, MODE: mode})

    def _confirm(self) -> None:
        """The winner of many races was partly lucky, so its figure comes from one more."""
        if not (plan := self._findings.plan):
            return
        (match,) = self._lab.race("confirming the plan", {}, [plan], final=True)
        row = self._findings.confirmation = self._judge.row("the plan", {}, match)
        if row.verdict == KEPT and row.speedup:
            self._judge.adopt(plan, row.speedup)
        else:
            self._judge.adopt({}, timing.Speedup())
