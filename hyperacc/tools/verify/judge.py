"""Reaches the verdict, with further trials only where the first three leave it open."""

import bisect
import functools
import math
from dataclasses import dataclass, field

from hyperacc.options import FEATURES
from hyperacc.tools.harness.protocol import PAST_TRAINING, SAMPLES, WAYS_IN, Result, ended_note
from hyperacc.tools.verify import speed
from hyperacc.tools.verify.checkpoints import FILE
from hyperacc.tools.verify.comparison import Tolerance, gaps
from hyperacc.tools.verify.gap import OUTPUTS, Gap
from hyperacc.tools.verify.runs import Runs, Timed, added_workers

SAME, DIFFERS, UNREPEATABLE = "same", "differs", "differs from itself"
_CHANGE_DRAWS = [
    feature.name for feature in FEATURES if feature.changes_draws and feature.name != "dataloader"
]
#: The rounding errors of a second perturbed run. A flipped ReLU is rare, and then outweighs all others.
_STRONGER = 10


@dataclass
class Verdict:
    name: str
    #: The first stock trial, with which the others are compared.
    first: Result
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
    #: The added workers give other batches than stock, and only because they draw other random numbers.
    workers_redraw: bool = False
    #: Why the trials could not save, and why they stopped before the job's end. As in `Runs`.
    why_unsaved: str = ""
    why_unfinished: str = ""
    notes: list[str] = field(default_factory=list)


def judge(runs: Runs) -> Verdict:
    stock = runs.first_stock()
    timed = runs.timed(stock)
    timed.stock.raise_if_failed("when stock was run again")
    runs.load.stock_took(timed.stock.step_seconds if timed.stock.warm_up else stock.step_seconds)
    tolerance, repeat = Tolerance(stock), gaps(stock, timed.stock)
    tolerance.ignore_settings(repeat)
    tolerance.ignore_unsteady_outputs(repeat)
    measured = speed.measure(stock, timed)
    verdict = Verdict(UNREPEATABLE, stock, timed, measured, repeat, tolerance.exceeded(repeat), tolerance)
    if stock.ended and (PAST_TRAINING in stock.marks or not stock.facts.length):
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
        self._is_random, self._has_dropout = stock.facts.draws_random_numbers, True

    def run(self) -> None:
        verdict = self._verdict
        self._compare(self._accelerated)
        has_workers = added_workers(self._accelerated) and not self._accelerated.failure
        if has_workers and any(gap.quantity == SAMPLES for gap in verdict.faults):
            self._set_workers_apart()
        else:
            self._rule_out_chance()
        verdict.name = DIFFERS if verdict.faults else SAME
        if verdict.faults:
            self._blame(verdict.faults[0].step)

    @property
    def _all_steps(self) -> int:
        """What a further trial needs in order to show all that the first ones did."""
        stock = self._verdict.first
        return stock.traced_steps + stock.ended

    def _run_both(self, how: str) -> None:
        self._stock = self._runs.stock(f"running stock {how}", self._all_steps)
        self._compare(self._runs.accelerated(f"running accelerated {how}", self._all_steps))

    def _set_workers_apart(self) -> None:
        """Check that added workers change nothing but random numbers. Then compare the rest without them.

        A seed for each batch answers the first question. It would hide other differences in what is drawn, so
        the verdict `SAME` never rests on it alone.
        """
        verdict, runs, unseeded = self._verdict, self._runs, self._stock
        runs.seed_batches(True)
        self._run_both("with a seed for each batch")
        self._rule_out_chance()
        verdict.workers_redraw = not any(gap.quantity == SAMPLES for gap in verdict.faults)
        if verdict.faults:
            return
        runs.seed_batches(False)
        runs.leave_out("dataloader")
        if self._has_dropout:
            self._stock = unseeded
            self._compare(runs.accelerated("running accelerated without added workers", self._all_steps))
        else:
            self._run_both("without added workers")
        self._rule_out_chance()

    def _rule_out_chance(self) -> None:
        """Take from the faults what other dropout masks or rounding explain."""
        verdict = self._verdict
        redrawn = [name for name in self._accelerated.applied if name in _CHANGE_DRAWS]
        if (
            verdict.faults
            and redrawn
            and self._is_random
            and self._has_dropout
            and not self._accelerated.failure
        ):
            self._has_dropout = False
            self._runs.turn_randomness_off()
            self._run_both("with randomness off")
            verdict.notes.append(
                f"Compared with dropout off, as {' and '.join(redrawn)} may draw other masks."
            )
        if self._may_be_rounding():
            self._tolerance.widen(self._drift(1))
        if self._may_be_rounding() and (self._faults[0].step > 1 or self._faults[0].quantity in OUTPUTS):
            self._tolerance.widen(self._drift(_STRONGER), from_step=2)
        # A sample at the threshold of a metric crosses it for one of two opposite errors.
        if self._may_be_rounding() and self._faults[0].quantity in OUTPUTS:
            self._tolerance.widen_outputs(self._drift(-_STRONGER))
        verdict.faults = self._faults

    @property
    def _faults(self) -> list[Gap]:
        return self._tolerance.exceeded(self._verdict.gaps)

    def _drift(self, errors: int) -> list[Gap]:
        label = "running stock from weights that are a rounding error away"
        return gaps(self._stock, self._runs.stock(label, self._faults[-1].step, errors))

    def _compare(self, accelerated: Result) -> None:
        self._verdict.gaps = gaps(self._stock, accelerated)
        self._verdict.faults = self._faults

    def _may_be_rounding(self) -> bool:
        first = next(iter(self._faults), None)
        if first is not None and first.quantity in OUTPUTS:
            return math.isfinite(first.size) or first.name == FILE
        return (
            first is not None and first.step <= self._accelerated.traced_steps and first.quantity != SAMPLES
        )

    def _blame(self, steps: int) -> None:
        """Bisect for a feature whose absence cures the job, and again until all such are off."""
        verdict, acted = self._verdict, self._accelerated.applied
        faulty = {(gap.quantity, gap.name) for gap in verdict.faults}
        self._tolerance.suspect = faulty  # in a shorter trial, a steady difference can look like a rare one
        idle = [n for n, found in self._accelerated.features.items() if found["status"] != "off"]
        # A run that failed before its first step has not said which features it had.
        others = [n for n in idle or [f.name for f in FEATURES] if n not in acted]
        suspects = [
            n for n in acted + sorted(others, key=WAYS_IN.__contains__) if n not in self._stock.applied
        ]

        @functools.cache
        def is_same(*without: str) -> bool:
            shown = ", ".join(without) if len(without) < 6 else f"{len(without)} features"
            label = f"looking for the cause: without {shown}" if without else "running accelerated again"
            result = self._runs.accelerated(label, steps, without)
            found = [gap for gap in self._tolerance.exceeded(gaps(self._stock, result)) if gap.step <= steps]
            return not any(gap.quantity not in OUTPUTS or (gap.quantity, gap.name) in faulty for gap in found)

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
