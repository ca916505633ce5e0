"""Races changes against the best plan so far, and keeps those that are right and faster."""

from __future__ import annotations

import statistics

from hyperacc.runtime import timing
from hyperacc.runtime.timing import Speedup
from hyperacc.tools.harness.protocol import CHECKED_STEPS
from hyperacc.tools.tune.checking import Checker
from hyperacc.tools.tune.findings import KEPT, NO_EFFECT, NO_GAIN, SLOWER, Findings, Row
from hyperacc.tools.tune.lab import Lab
from hyperacc.tools.tune.plans import COMPILE, Plan
from hyperacc.tools.tune.progress import Progress
from hyperacc.tools.tune.results import Match


class Judge:
    def __init__(self, lab: Lab, checker: Checker, findings: Findings, progress: Progress) -> None:
        self.lab, self.checker, self.findings, self._progress = lab, checker, findings, progress

    def verdict(self, found: Speedup | None) -> str:
        if found and found.is_gain(self.lab.noise):
            return KEPT
        return SLOWER if found and found.is_loss(self.lab.noise) else NO_GAIN

    def record(self, row: Row) -> Row:
        self._progress.say(self.findings.add(row))
        return row

    def adopt(self, plan: Plan, speedup: Speedup) -> None:
        self.findings.plan, self.findings.speedup = plan, speedup

    def row(self, name: str, change: Plan, match: Match) -> Row:
        """The verdict on a change that `match.after` has and `match.before` lacks."""
        features = [match.after.features[n] for n in change if n in match.after.features]
        if not match.after.failure and features and all(found["status"] != "applied" for found in features):
            unused = features[0]["status"] == "pending"
            return Row(name, NO_EFFECT, "the job never calls it" if unused else features[0]["reason"], change)
        check = self.checker.check(match.after)
        row = Row(
            name, check.fault or self.verdict(match.speedup), check.cause, change, match, check.agreement
        )
        if COMPILE in change and row.verdict in (KEPT, NO_GAIN, SLOWER):
            _weigh_compilation(row, match)
        return row

    def attempt(self, name: str, change: Plan) -> Row:
        best = self.findings.plan
        (match,) = self.lab.race(name, best, [best | change])
        row = self.record(self.row(name, change, match))
        if row.verdict == KEPT and row.speedup:
            self.adopt(best | change, self.findings.speedup * row.speedup)
        return row

    def heat(self, verb: str, base: Plan, others: dict[str, Plan]) -> dict[str, Match]:
        """Race as many of the others as the lanes and the budget allow, starting from the first."""
        names = list(others)[: max(1, self.lab.lanes - 1)]
        while (
            names[1:] and self.lab.cost([base, *map(others.__getitem__, names)]) > self.lab.runner.remaining
        ):
            names.pop()
        matches = self.lab.race(f"{verb} {', '.join(names)}", base, [others[name] for name in names])
        return dict(zip(names, matches, strict=True))


def _weigh_compilation(row: Row, match: Match) -> None:
    extra = max(0.0, sum(match.after.warm_up[:CHECKED_STEPS]) - sum(match.before.warm_up[:CHECKED_STEPS]))
    row.note = f"compiling takes {extra:.0f} s"
    if row.verdict != KEPT or row.speedup is None:
        row.note += " and never pays for itself"
        return
    steps = timing.payback(extra, statistics.median(match.before.turns), row.speedup) or 0
    row.note += f" and pays for itself after {steps:,} steps"
    if (length := match.before.facts.get("length")) and length < steps:
        row.verdict, row.note = NO_GAIN, f"{row.note}, but the job has {length:,}"
