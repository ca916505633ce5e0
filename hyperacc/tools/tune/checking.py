"""Decides whether a plan trains as stock does, and which of its features is to blame if not."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hyperacc.tools.tune import agreement, plans
from hyperacc.tools.tune.agreement import Agreement
from hyperacc.tools.tune.lab import Lab
from hyperacc.tools.tune.plans import Plan
from hyperacc.tools.tune.results import Result

WRONG = "wrong"


@dataclass(frozen=True)
class Check:
    #: `WRONG`, a trial's failure, or nothing.
    fault: str = ""
    cause: str = ""
    agreement: Agreement | None = None


class Checker:
    def __init__(self, lab: Lab, stock: Result, repeats: Sequence[Result]) -> None:
        self._lab, self._stock = lab, stock
        self.tolerances = agreement.tolerances(stock, repeats)

    def check(self, result: Result) -> Check:
        if result.failure:
            return Check(result.failure, result.cause)
        found = agreement.judge(self._stock, result, self.tolerances)
        plan, loader = result.plan, plans.loader_part(result.plan)
        # Other workers draw other augmentations, so the rest of a plan is compared at an equal count.
        held = loader if loader != plan else {}
        if found.problem and held:
            found = agreement.judge(self._lab.trace(held), result, self.tolerances)
        if found.problem and (self._stock.facts["random"] or loader == plan):
            stock, calm = self._lab.trace(held, calm=True), self._lab.trace(plan, calm=True)
            if not (stock.failure or calm.failure):
                found = agreement.judge(stock, calm, self.tolerances, calm=True)
        return Check(WRONG if found.problem else "", found.problem, found)

    def culprit(self, base: Plan, group: Plan) -> tuple[str, Check] | None:
        """Bisect a faulty group for the first feature that spoils `base`. None if no fault recurs."""
        features = list(group.items())

        def check_first(count: int) -> Check:
            return self.check(self._lab.trace(base | dict(features[:count])))

        good, bad = 0, len(features)
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (good, middle) if check_first(middle).fault else (middle, bad)
        found = check_first(bad)
        return (features[bad - 1][0], found) if found.fault else None
