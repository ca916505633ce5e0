"""Reaches the verdict, with further trials only where the first three leave it open."""

import bisect
import functools
from dataclasses import dataclass, field

from hyperacc.options import FEATURES
from hyperacc.tools.harness.protocol import SAMPLES, WAYS_IN, Result, ended_note
from hyperacc.tools.verify import speed
from hyperacc.tools.verify.comparison import Gap, Tolerance, gaps
from hyperacc.tools.verify.runs import Runs, Timed

SAME, DIFFERS, UNREPEATABLE = "same", "differs", "differs from itself"
_CHANGE_DRAWS = [feature.name for feature in FEATURES if feature.changes_draws]
#: The rounding errors of a second perturbed run. A flipped ReLU is rare, and then outweighs all others.
_STRONGER = 10


@dataclass
class Verdict:
    name: str
    timed: Timed
    speed: speed.Speed | None
    #: Between stock and the run that the verdict is about, and those of them beyond the tolerance.
    gaps: list[Gap]
    faults: list[Gap]
    tolerance: Tolerance
    #: The features to turn off, and whether the job was then seen to be the same.
    culprits: list[str] = field(default_factory=list)
    is_cured: bool = False
    recurs: bool = True
    notes: list[str] = field(default_factory=list)


def judge(runs: Runs) -> Verdict:
    stock = runs.first_stock()
    timed = runs.timed(stock)
    timed.stock.raise_if_failed("when stock was run again")
    runs.load.stock_took(timed.stock.step_seconds if timed.stock.warm_up else stock.step_seconds)
    tolerance, repeat = Tolerance(stock), gaps(stock, timed.stock)
    tolerance.ignore_settings(repeat)
    measured = speed.measure(stock, timed)
    verdict = Verdict(UNREPEATABLE, timed, measured, repeat, tolerance.exceeded(repeat), tolerance)
    if stock.ended and not stock.facts.length:
        verdict.notes.append(ended_note(runs.steps))
    if stock.applied:
        verdict.notes.append(f"Stock fails without {', '.join(stock.applied)}, so both sides had that on.")
    if not verdict.faults:
        _Judge(runs, stock, verdict).run()
    return verdict


class _Judge:
    def __init__(self, runs: Runs, stock: Result, verdict: Verdict) -> None:
        self._runs, self._stock, self._verdict = runs, stock, verdict
        self._tolerance, self._accelerated = verdict.tolerance, verdict.timed.accelerated

    def run(self) -> None:
        verdict, runs = self._verdict, self._runs
        self._compare(self._accelerated)
        redrawn = [name for name in self._accelerated.applied if name in _CHANGE_DRAWS]
        # The loader's draws are already seeded, batch by batch.
        may_be_luck = set(redrawn) - {"dataloader"} and self._stock.facts.draws_random_numbers
        if verdict.faults and may_be_luck and not self._accelerated.failure:
            runs.turn_randomness_off()
            self._stock = runs.stock("running stock with randomness off", runs.steps)
            self._compare(runs.accelerated("running accelerated with randomness off", runs.steps))
            verdict.notes.append(
                f"Compared with dropout off, as {' and '.join(redrawn)} may draw other masks."
            )
        for perturb, from_step in ((1, 1), (_STRONGER, 2)):
            if self._may_be_rounding(from_step):
                label = "running stock from weights that are a rounding error away"
                moved = runs.stock(label, verdict.faults[-1].step, perturb)
                self._tolerance.widen(gaps(self._stock, moved), from_step)
                verdict.faults = self._tolerance.exceeded(verdict.gaps)
        verdict.name = DIFFERS if verdict.faults else SAME
        if verdict.faults:
            self._blame(verdict.faults[0].step)

    def _compare(self, accelerated: Result) -> None:
        self._verdict.gaps = gaps(self._stock, accelerated)
        self._verdict.faults = self._tolerance.exceeded(self._verdict.gaps)

    def _may_be_rounding(self, from_step: int) -> bool:
        first = next(iter(self._verdict.faults), None)
        if first is None or first.step > self._accelerated.traced_steps:
            return False
        return first.quantity != SAMPLES and first.step >= from_step

    def _blame(self, steps: int) -> None:
        """Bisect for a feature whose absence cures the job, and again until all such are off."""
        verdict, acted = self._verdict, self._accelerated.applied
        idle = [n for n, found in self._accelerated.features.items() if found["status"] != "off"]
        # A run that failed before its first step has not said which features it had.
        others = [n for n in idle or [f.name for f in FEATURES] if n not in acted]
        suspects = [
            n for n in acted + sorted(others, key=WAYS_IN.__contains__) if n not in self._stock.applied
        ]

        @functools.cache
        def is_same(*without: str) -> bool:
            shown = ", ".join(without) if len(without) < 6 else f"{len(without)} features"
            result = self._runs.accelerated(f"looking for the cause: without {shown}", steps, without)
            return not any(gap.step <= steps for gap in self._tolerance.exceeded(gaps(self._stock, result)))

        def cures(count: int) -> bool:
            return is_same(*verdict.culprits, *suspects[:count])

        likely = len(set(acted) & set(suspects))
        low, high = (0, likely) if likely and cures(likely) else (likely, len(suspects))
        if not (high and cures(high)):
            return
        while high and not verdict.is_cured:
            high = bisect.bisect_left(range(high), True, low + 1, key=cures) - 1
            if not (high or verdict.culprits) and cures(0):
                verdict.recurs = False  # or the first suspect would be blamed for it
                return
            verdict.culprits.append(suspects.pop(high))
            verdict.is_cured, low = cures(0), 0
