"""What is tried, and in which order."""

import math
from collections.abc import Callable

from hyperacc.options.kinds import AUTO, ON
from hyperacc.options.table import OPTIONS, SETTINGS
from hyperacc.runtime import timing
from hyperacc.tools.harness.protocol import Result, TrialError
from hyperacc.tools.harness.schedule import STEPS_PER_WORKER
from hyperacc.tools.tune import plans, summary
from hyperacc.tools.tune.checking import Checker
from hyperacc.tools.tune.findings import KEPT, NO_EFFECT, NO_GAIN, NOT_TRIED, SUGGESTED, Findings, Row
from hyperacc.tools.tune.plans import COMPILE, LOADER, MODE, WORKERS
from hyperacc.tools.tune.runner import OutOfTime, TrialRunner
from hyperacc.tools.tune.selection import Ablation, Selector

#: Workers are tried where the step waits this much for data, and before all else from the second share on.
_SOME_WAIT, _LONG_WAIT = 0.05, 0.25
_MOST_WORKERS = next(setting.default for setting in SETTINGS if setting.name == WORKERS)
#: A tolerance for the loss beyond this says little about a kernel.
_LOOSE = 0.05
_NO_TIME = "the budget had no room for it"


def search(runner: TrialRunner, findings: Findings) -> None:
    """Fill in the findings. Whenever this raises, they hold the best plan so far."""
    try:
        stock = findings.stock = runner.profile_stock()
        runner.progress.say(summary.describe_stock(stock))
        (same,) = runner.compare("stock against stock", {}, [{}], perturb=True)
    except OutOfTime:
        raise TrialError("the budget ended before stock had been measured. Raise --budget.") from None
    for repeat in (same.before, same.after):
        repeat.raise_if_failed("when it was run again")
    findings.calibration, findings.took_turns = same, runner.concurrency > 1
    findings.noise = runner.noise = timing.noise_of(same.speedup or timing.Speedup(), findings.took_turns)
    checker = Checker(runner.first_steps, stock, [same.before, same.after])
    for_losses = [loss for loss, _, _ in checker.tolerances]
    if for_losses[0] > _LOOSE:
        findings.notes.append(
            "Two seeded stock runs already differ in their first step, so the check catches only gross "
            "errors. The job may seed itself from the clock, or resume from what an earlier trial saved."
        )
    elif for_losses[-1] > _LOOSE:
        findings.notes.append(
            "This job amplifies rounding errors, so two stock runs soon drift apart. Only its first step "
            "could be checked closely."
        )
    _Search(Selector(runner, checker, findings), stock).run()


class _Search:
    def __init__(self, selector: Selector, stock: Result) -> None:
        self._selector, self._runner, self._findings = selector, selector.runner, selector.findings
        self._stock = stock
        self._wait = stock.shares.get("data", _SOME_WAIT)
        #: The default set, and the speed-up at which the worker count was chosen.
        self._on_auto: Ablation | None = None
        self._loader_tuned_at: float | None = None

    def run(self) -> None:
        is_host = self._stock.facts.is_host
        if self._wait >= _LONG_WAIT:
            self._stage(LOADER, self._loader)
        # On an accelerator, compiling is too likely to pay to be left without time.
        self._stage("default set", self._default_set, spare=0.0 if is_host else 0.5)
        self._stage("more workers" if WORKERS in self._findings.plan else LOADER, self._loader)
        later = [
            (", ".join(plans.tried(plans.OPT_IN)), self._opt_in),
            ("features that auto declines", self._forced),
        ]
        later.insert(len(later) if is_host else 0, (COMPILE, self._compile))
        for name, stage in later:
            self._stage(name, stage)
        self._runner.reserve = lambda: 0.0
        try:
            self._confirm()
        except OutOfTime:
            self._findings.cut_short = "the budget ended"

    def _stage(self, name: str, work: Callable[[], None], spare: float = 0.0) -> None:
        runner = self._runner
        for_later_stages = spare * runner.seconds_left

        def reserve() -> float:
            if not (plan := self._findings.plan):
                return 0.0
            return max(for_later_stages, min(runner.cost([{}, plan], 15), 0.3 * runner.request.budget))

        rows = list(self._findings.rows)
        runner.reserve = reserve
        try:
            work()
        except OutOfTime:
            self._findings.cut_short = "the budget ended"
            if self._findings.rows == rows:
                self._selector.record(Row(name, NOT_TRIED, _NO_TIME))

    def _default_set(self) -> None:
        features = {name: AUTO for name in plans.tried(plans.DEFAULT_SET) if name not in (LOADER, COMPILE)}
        self._on_auto = Ablation(self._selector, "default set", features, self._stock.shares)
        self._on_auto.run()

    def _forced(self) -> None:
        """Auto goes by rules of thumb and by timing operators alone. A whole step may say otherwise."""
        declined = self._on_auto.declined if self._on_auto else []
        if features := {name: ON for name in declined if name in plans.HOOKS}:
            Ablation(self._selector, "features that auto declines", features, self._stock.shares, "=on").run()

    def _opt_in(self) -> None:
        best, waiting = self._findings.plan, plans.tried(plans.OPT_IN)
        while waiting:
            others = {name: best | {name: ON} for name in waiting}
            for name, comparison in self._selector.compare_some("with", best, others).items():
                waiting.remove(name)
                row = self._selector.row(name, {name: ON}, comparison)
                if row.verdict == KEPT:
                    row.verdict, row.note = SUGGESTED, OPTIONS[name].doc
                self._selector.record(row)

    def _loader(self) -> None:
        own, gained = self._stock.facts.workers, self._findings.speedup.value
        # Loading takes as long as it did, so its share grows as the rest gets faster.
        wait = min(0.95, self._wait * gained)
        if self._loader_tuned_at is not None:
            if WORKERS in self._findings.plan and gained > self._loader_tuned_at:
                self._climb(2 * self._findings.plan[WORKERS])
        elif own is None or wait < _SOME_WAIT:
            why = "the job has no torch DataLoader" if own is None else f"the step waits {wait:.0%} for data"
            self._selector.record(Row(LOADER, NOT_TRIED, why))
        else:
            # Enough to load a batch in the time that the rest of the step takes.
            needed = max(own + 1, math.ceil(own / (1 - wait) if own else 1.25 * wait / (1 - wait)))
            first = min(needed, self._most_workers)
            if first <= own:
                why = f"it has {own} workers, and trials allow {first}"
                self._selector.record(Row(LOADER, NOT_TRIED, why))
            elif self._climb(first) not in (KEPT, NO_EFFECT) and (fewer := (own + first) // 2) > own:
                self._try_workers(fewer)
            self._loader_tuned_at = self._findings.speedup.value

    @property
    def _most_workers(self) -> int:
        return min(_MOST_WORKERS, self._runner.steps // STEPS_PER_WORKER)

    def _try_workers(self, count: int) -> str:
        return self._selector.attempt(f"{WORKERS}={count}", {LOADER: ON, WORKERS: count}).verdict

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
        first = self._selector.attempt(COMPILE, {COMPILE: ON, MODE: default})
        # CUDA graphs can pay where plain compilation does not.
        has_graphs = self._stock.facts.has_graphs
        if first.verdict == KEPT or (first.verdict == NO_GAIN and has_graphs):
            for mode in modes:
                uses_graphs = "no-cudagraphs" not in mode
                if uses_graphs == has_graphs:
                    self._selector.attempt(f"{MODE}={mode}", {COMPILE: ON, MODE: mode})

    def _confirm(self) -> None:
        """The winner of many comparisons was partly lucky, so its figure comes from one more."""
        if not (plan := self._findings.plan):
            return
        (comparison,) = self._runner.compare("confirming the plan", {}, [plan], final=True)
        row = self._findings.confirmation = self._selector.row("the plan", {}, comparison)
        if row.verdict == KEPT and row.speedup:
            self._findings.adopt(plan, row.speedup)
        else:
            self._findings.adopt({}, timing.Speedup())
