"""Decides which changes stay in the plan: those that are right, and faster than the best plan so far."""

import itertools
import statistics
from dataclasses import replace

from hyperacc.runtime import timing
from hyperacc.runtime.timing import Speedup
from hyperacc.tools.harness.protocol import CHECKED_STEPS, Comparison, Plan, Result
from hyperacc.tools.tune import plans
from hyperacc.tools.tune.checking import WRONG, Checker
from hyperacc.tools.tune.findings import KEPT, NO_EFFECT, NO_GAIN, NOT_TRIED, SLOWER, TOGETHER, Findings, Row
from hyperacc.tools.tune.plans import COMPILE
from hyperacc.tools.tune.runner import TrialRunner

_ALONE = "the search ended before it was tried alone"


class Selector:
    def __init__(self, runner: TrialRunner, checker: Checker, findings: Findings) -> None:
        self.runner, self.checker, self.findings = runner, checker, findings

    def record(self, row: Row) -> Row:
        figure = f", {row.speedup}" if row.speedup else ""
        self.runner.progress.say(f"{row.name}: {row.verdict}{figure}")
        return self.findings.add(row)

    def row(self, name: str, change: Plan, comparison: Comparison) -> Row:
        """The verdict on a change that `comparison.after` has and `comparison.before` lacks."""
        trial = comparison.after
        outcomes = [trial.features[n] for n in change if n in trial.features]
        if outcomes and not trial.failure and all(outcome["status"] != "applied" for outcome in outcomes):
            unused = outcomes[0]["status"] == "pending"
            return Row(name, NO_EFFECT, "the job never calls it" if unused else outcomes[0]["reason"], change)
        check = self.checker.check(trial)
        verdict = check.fault or self.findings.verdict(comparison.speedup)
        row = Row(name, verdict, check.cause, change, comparison, check)
        if COMPILE in change and row.verdict in (KEPT, NO_GAIN, SLOWER):
            _weigh_compilation(row, comparison.before, trial)
        return row

    def attempt(self, name: str, change: Plan) -> Row:
        best = self.findings.plan
        (comparison,) = self.runner.compare(name, best, [best | change])
        row = self.record(self.row(name, change, comparison))
        if row.verdict == KEPT and row.speedup:
            self.findings.adopt(best | change, self.findings.speedup * row.speedup)
        return row

    def compare_some(self, verb: str, base: Plan, others: dict[str, Plan]) -> dict[str, Comparison]:
        """Compare as many of the others as can run at once and fit the budget, starting from the first."""
        runner = self.runner
        some = dict(itertools.islice(others.items(), max(1, runner.concurrency - 1)))
        while len(some) > 1 and runner.cost([base, *some.values()]) > runner.remaining:
            some.popitem()
        comparisons = runner.compare(f"{verb} {', '.join(some)}", base, list(some.values()))
        return dict(zip(some, comparisons, strict=True))


def _weigh_compilation(row: Row, eager: Result, compiled: Result) -> None:
    extra = max(0.0, sum(compiled.warm_up[:CHECKED_STEPS]) - sum(eager.warm_up[:CHECKED_STEPS]))
    row.note = f"compiling takes {extra:.0f} s"
    if row.verdict != KEPT or row.speedup is None:
        row.note += " and never pays for itself"
        return
    steps = timing.payback(extra, statistics.median(eager.turns), row.speedup) or 0
    row.note += f" and pays for itself after {steps:,} steps"
    if (length := eager.facts.length) and length < steps:
        row.verdict, row.note = NO_GAIN, f"{row.note}, but the job has {length:,}"


class Ablation:
    """Tries a group of features at once, and then takes out those that are wrong, slow or idle.

    Going backwards finds features that only pay together, and leaves a good plan early if the budget ends.
    """

    def __init__(
        self, selector: Selector, name: str, features: Plan, shares: dict[str, float], suffix: str = ""
    ) -> None:
        self._selector, self._runner, self._findings = selector, selector.runner, selector.findings
        self._name, self._features, self._shares, self._suffix = name, features, shares, suffix
        self._base, self._base_speedup = selector.findings.plan, selector.findings.speedup
        #: What is left of the group against the base.
        self._speedup = Speedup()
        #: The features that found nothing to do.
        self.declined: list[str] = []

    def run(self) -> None:
        whole = self._without_faults()
        if whole is None or whole.speedup is None:
            return
        self._speedup = whole.speedup
        self._adopt_if_faster()
        if len(self._features) == 1:
            self._selector.record(replace(whole, name=self._label(*self._features), change=self._features))
        else:
            self._selector.record(replace(whole, name=self._name, note=", ".join(self._features), change={}))
        if len(self._features) > 1:
            self._prune(whole)

    def _label(self, feature: str) -> str:
        return feature + self._suffix

    def _adopt_if_faster(self) -> None:
        if self._features and self._findings.verdict(self._speedup) == KEPT:
            self._findings.adopt(self._base | self._features, self._base_speedup * self._speedup)
        else:
            self._findings.adopt(self._base, self._base_speedup)

    def _without_faults(self) -> Row | None:
        """Time the group, and again without each feature that fails. Only those that act stay in it."""
        while self._features:
            (comparison,) = self._runner.compare(self._name, self._base, [self._base | self._features])
            row, trial = self._selector.row(self._name, self._features, comparison), comparison.after
            if trial.features and not trial.failure:
                self._keep_applied(trial)
            if row.verdict == NO_EFFECT:
                self._selector.record(replace(row, note="nothing in it applies to this job"))
                return None
            if row.verdict not in (WRONG, trial.failure):
                return row
            self._selector.record(row)
            blamed = self._selector.checker.culprit(self._base, self._features) if self._features else None
            if blamed is None:
                return None
            name, check = blamed
            self._selector.record(Row(self._label(name), check.fault, check.cause, check=check))
            self._features = plans.without(self._features, [name])
        return None

    def _keep_applied(self, trial: Result) -> None:
        for name in filter(trial.features.__contains__, self._features):
            outcome = trial.features[name]
            if outcome["status"] == "reverted":
                self._selector.record(Row(self._label(name), "reverted", outcome["reason"]))
            elif outcome["status"] != "applied":
                self.declined.append(name)
        self._features = {name: value for name, value in self._features.items() if name in trial.applied}

    def _share_of(self, feature: str) -> float:
        """The share of the step that a feature can shorten. Those named after a part shorten that part."""
        return self._shares.get(feature, 1 - self._shares.get("data", 0.0))

    def _prune(self, whole: Row) -> None:
        # A trial cannot show a gain in a part that is smaller than the noise.
        waiting = [name for name in self._features if self._share_of(name) > self._findings.noise]
        waiting.sort(key=self._share_of, reverse=True)
        rows = {n: Row(self._label(n), NOT_TRIED, _ALONE, {n: value}) for n, value in self._features.items()}
        for name in rows.keys() - waiting:
            rows[name].verdict = NO_GAIN
            rows[name].note = f"its part is {self._share_of(name):.1%} of the step"
        try:
            while waiting:
                plan = self._base | self._features
                others = {name: plans.without(plan, [name]) for name in waiting}
                for name, comparison in self._selector.compare_some("without", plan, others).items():
                    waiting.remove(name)
                    added = Comparison(before=comparison.after, after=comparison.before)
                    row = rows[name] = self._weigh(rows[name], added, whole)
                    if row.verdict == SLOWER and row.speedup:
                        row.note = "the step is faster without it"
                        self._remove([row], row.speedup)
            self._settle([row for row in rows.values() if row.verdict == NO_GAIN], whole)
        finally:
            # After an early end, those that are still in the plan are there on the group's evidence.
            for row in rows.values():
                if row.verdict not in (NOT_TRIED, NO_GAIN):
                    continue
                if row.change.items() <= self._findings.plan.items():
                    if row.verdict == NO_GAIN:
                        row.note = f"not tried alone, as {row.note}" if row.note else "within the noise alone"
                    row.verdict = TOGETHER
                self._findings.add(row)

    def _weigh(self, part: Row, comparison: Comparison, whole: Row) -> Row:
        """The verdict on a part of the group, which has passed its check as a whole."""
        verdict = self._findings.verdict(comparison.speedup)
        return self._selector.record(Row(part.name, verdict, "", part.change, comparison, whole.check))

    def _remove(self, rows: list[Row], their_speedup: Speedup) -> None:
        self._features = plans.without(self._features, (name for row in rows for name in row.change))
        self._speedup *= their_speedup.inverse
        self._adopt_if_faster()

    def _settle(self, unclear: list[Row], whole: Row) -> None:
        """Features that are each within the noise stay only if they beat it together."""
        plan = self._base | self._features
        lean = plans.without(plan, (name for row in unclear for name in row.change))
        if len(unclear) == 1:
            self._remove(unclear, unclear[0].speedup or Speedup())
        elif unclear and (lean != self._base or self._speedup != whole.speedup):
            name = " + ".join(row.name for row in unclear)
            (comparison,) = self._runner.compare(name, lean, [plan])
            row = self._weigh(Row(name, NOT_TRIED, change=plans.without(plan, lean)), comparison, whole)
            if row.verdict != KEPT:
                self._remove(unclear, row.speedup or Speedup())
        # Each step of the chain has widened the interval, so a direct comparison may still show a gain.
        undecided = self._findings.plan == self._base and self._speedup != whole.speedup
        if self._features and undecided and self._speedup.high > 1 + self._findings.noise:
            (comparison,) = self._runner.compare(self._name, self._base, [self._base | self._features])
            self._speedup = comparison.speedup or Speedup()
            self._adopt_if_faster()
