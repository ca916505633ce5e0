"""Tries a group of features at once, and then takes out those that are wrong, slow or idle.

Going backwards finds features that only pay together, and leaves a good plan early if the budget ends.
"""

from __future__ import annotations

import dataclasses

from hyperacc.runtime.timing import Speedup
from hyperacc.tools.tune import plans
from hyperacc.tools.tune.checking import WRONG
from hyperacc.tools.tune.findings import KEPT, NO_EFFECT, NO_GAIN, NOT_TRIED, SLOWER, Row
from hyperacc.tools.tune.judging import Judge
from hyperacc.tools.tune.plans import Plan
from hyperacc.tools.tune.results import Match

_ALONE = "the search ended before it was tried alone"


class Group:
    def __init__(
        self, judge: Judge, name: str, features: Plan, shares: dict[str, float], suffix: str = ""
    ) -> None:
        self._judge, self._lab, self._name = judge, judge.lab, name
        self._features, self._shares, self._suffix = features, shares, suffix
        self._base, self._base_speedup = judge.findings.plan, judge.findings.speedup
        #: What is left of the group against the base.
        self._speedup = Speedup()
        #: The features that found nothing to do.
        self.declined: list[str] = []

    def explore(self) -> None:
        whole = self._sound_part()
        if whole is None or whole.speedup is None:
            return
        self._speedup = whole.speedup
        if len(self._features) == 1:
            self._judge.record(
                dataclasses.replace(whole, name=self._label(*self._features), change=self._features)
            )
        else:
            note = ", ".join(self._features)
            self._judge.record(dataclasses.replace(whole, name=self._name, note=note, change={}))
        self._offer()
        if len(self._features) > 1:
            self._prune(whole)

    def _label(self, feature: str) -> str:
        return feature + self._suffix

    def _offer(self) -> None:
        if self._features and self._judge.verdict(self._speedup) == KEPT:
            self._judge.adopt(self._base | self._features, self._base_speedup * self._speedup)
        else:
            self._judge.adopt(self._base, self._base_speedup)

    def _sound_part(self) -> Row | None:
        """Race the group, and again without each feature that fails. Only those that act stay in it."""
        while self._features:
            (match,) = self._lab.race(self._name, self._base, [self._base | self._features])
            row, trial = self._judge.row(self._name, self._features, match), match.after
            for name in (name for name in self._features if name in trial.features and not trial.failure):
                if (found := trial.features[name])["status"] == "reverted":
                    self._judge.record(Row(self._label(name), "reverted", found["reason"]))
                elif found["status"] != "applied":
                    self.declined.append(name)
            if trial.features and not trial.failure:
                self._features = {n: value for n, value in self._features.items() if n in trial.applied}
            if row.verdict == NO_EFFECT:
                self._judge.record(dataclasses.replace(row, note="nothing in it applies to this job"))
                return None
            if row.verdict not in (WRONG, trial.failure):
                return row
            self._judge.record(row)
            if (
                not self._features
                or (blamed := self._judge.checker.culprit(self._base, self._features)) is None
            ):
                return None
            name, check = blamed
            self._judge.record(Row(self._label(name), check.fault, check.cause, agreement=check.agreement))
            self._features = plans.without(self._features, [name])
        return None

    def _reach(self, feature: str) -> float:
        """The share of the step that a feature can shorten. Those named after a part shorten that part."""
        return self._shares.get(feature, 1 - self._shares.get("data", 0.0))

    def _prune(self, whole: Row) -> None:
        # A trial cannot show a gain in a part that is smaller than the noise.
        waiting = [name for name in self._features if self._reach(name) > self._lab.noise]
        waiting.sort(key=self._reach, reverse=True)
        rows = {n: Row(self._label(n), NOT_TRIED, _ALONE, {n: value}) for n, value in self._features.items()}
        for name in rows.keys() - waiting:
            rows[name].verdict, rows[name].note = NO_GAIN, f"its part is {self._reach(name):.1%} of the step"
        try:
            while waiting:
                plan = self._base | self._features
                others = {name: plans.without(plan, [name]) for name in waiting}
                for name, match in self._judge.heat("without", plan, others).items():
                    waiting.remove(name)
                    rows[name] = self._weigh(rows[name], match.reversed, whole)
            self._settle([row for row in rows.values() if row.verdict == NO_GAIN], whole)
        finally:
            # After an early end, those that are still in the plan are there on the group's evidence.
            for row in (row for row in rows.values() if row.verdict in (NOT_TRIED, NO_GAIN)):
                if row.change.items() <= self._judge.findings.plan.items():
                    row.note = "only together with the others" if row.verdict == NO_GAIN else row.note
                    row.verdict = KEPT
                self._judge.findings.add(row)

    def _weigh(self, row: Row, match: Match, whole: Row) -> Row:
        row = Row(row.name, self._judge.verdict(match.speedup), "", row.change, match, whole.agreement)
        if row.verdict == SLOWER and row.speedup:
            row.note = "the step is faster without it"
            self._remove([row], row.speedup)
        return self._judge.record(row)

    def _remove(self, rows: list[Row], their_speedup: Speedup) -> None:
        self._features = plans.without(self._features, (name for row in rows for name in row.change))
        self._speedup *= their_speedup.inverse
        self._offer()

    def _settle(self, unclear: list[Row], whole: Row) -> None:
        """Features that are each within the noise stay only if they beat it together."""
        plan = self._base | self._features
        lean = plans.without(plan, (name for row in unclear for name in row.change))
        if len(unclear) == 1:
            self._remove(unclear, unclear[0].speedup or Speedup())
        elif unclear and (lean != self._base or self._speedup != whole.speedup):
            name = " + ".join(row.name for row in unclear)
            (match,) = self._lab.race(name, lean, [plan])
            change = plans.without(plan, lean)
            row = Row(name, self._judge.verdict(match.speedup), "", change, match, whole.agreement)
            if self._judge.record(row).verdict != KEPT:
                self._remove(unclear, row.speedup or Speedup())
        # Each step of the chain has widened the interval, so a direct race may still show a gain.
        undecided = self._judge.findings.plan == self._base and self._speedup != whole.speedup
        if self._features and undecided and self._speedup.high > 1 + self._lab.noise:
            (match,) = self._lab.race(self._name, self._base, [self._base | self._features])
            self._speedup = match.speedup or Speedup()
            self._offer()
