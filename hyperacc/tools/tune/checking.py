"""Checks by its first losses and gradient norms that a plan trains as stock does, or finds the culprit."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from hyperacc.tools.harness.protocol import CHECKED_STEPS, Plan, Result
from hyperacc.tools.tune import plans

WRONG = "wrong"
QUANTITIES = ("loss", "gradient norm", "gradient norm of one parameter")
#: The least relative tolerance for each of the quantities.
FLOORS: dict[str, tuple[float, ...]] = {
    "float64": (1e-6, 1e-5, 1e-4),
    "float32": (1e-4, 1e-3, 1e-2),
    "tf32": (2e-3, 1e-2, 5e-2),
    "float16": (2e-3, 2e-2, 5e-2),
    "bfloat16": (1e-2, 5e-2, 1.5e-1),
}
#: What two stock runs differ by is one draw, which a third would often exceed.
MARGIN = 5
#: A gradient that is zero in exact arithmetic holds only rounding errors, so none counts as smaller than
#: this share of the largest.
_SMALLEST = 1e-3

#: For each checked step, a relative difference in each of the quantities.
Gaps = list[tuple[float, ...]]


@dataclass(frozen=True)
class Check:
    #: `WRONG`, a trial's failure, or nothing, and then what is beyond its tolerance or made the trial fail.
    fault: str = ""
    cause: str = ""
    #: The largest relative difference of a loss. None if the trial failed.
    loss: float | None = None
    #: Compared with randomness off.
    derandomized: bool = False


def _gap(expected: float, actual: float, least: float = 0.0) -> float:
    if not (math.isfinite(expected) and math.isfinite(actual)):
        return 0.0 if math.isfinite(expected) == math.isfinite(actual) else math.inf
    return abs(actual - expected) / max(abs(expected), least, 1e-30)


def _largest(values: Iterable[float]) -> float:
    return max((abs(value) for value in values if math.isfinite(value)), default=0.0)


def _gaps(stock: Result, other: Result) -> Iterator[tuple[float, ...]]:
    scale = _largest(stock.losses[:CHECKED_STEPS])  # a loss may pass through zero
    for loss, other_loss, norms, other_norms in zip(
        stock.losses, other.losses, stock.norms, other.norms, strict=False
    ):
        least = _SMALLEST * _largest(norms)
        each = [_gap(a, b, least) for a, b in itertools.zip_longest(norms, other_norms, fillvalue=math.inf)]
        total = _gap(math.hypot(*norms), math.hypot(*other_norms))
        yield _gap(loss, other_loss, scale / 10), total, max(each, default=0.0)


def tolerances(stock: Result, repeats: Iterable[Result]) -> Gaps:
    """The floor of the coarsest precision in use, or more where stock's repeats have drifted that far."""
    limits = max(FLOORS.get(name, FLOORS["float32"]) for name in stock.facts.precisions or ["float32"])
    found: Gaps = []
    for step in zip(*(_gaps(stock, repeat) for repeat in repeats), strict=False):
        loss, total, each = (_largest(gaps) for gaps in zip(*step, strict=True))
        # In a job that amplifies rounding, one number can still agree by chance, but not every parameter's.
        # The first loss precedes any update, so far less of the gradients' drift is in it.
        least_for_loss = each if found else each / 100
        drift = max(MARGIN * loss, least_for_loss), max(MARGIN * total, each), MARGIN * each
        limits = tuple(map(max, limits, drift))
        found.append(limits)
    return found


def compare(stock: Result, other: Result, allowed: Gaps, derandomized: bool = False) -> Check:
    gaps = list(_gaps(stock, other))
    problems = [
        f"the {quantity} differs by {gap:.1e} in step {step}, and {limit:.1e} is allowed"
        for step, (found, limits) in enumerate(zip(gaps, allowed, strict=False), start=1)
        for quantity, gap, limit in zip(QUANTITIES, found, limits, strict=True)
        if gap > limit
    ]
    if len(gaps) < len(allowed):
        problems.append(f"the job ended after {len(gaps)} steps")
    if all(map(math.isfinite, stock.losses)) and not all(map(math.isfinite, other.losses)):
        problems.append("the loss is not finite")
    loss = max((loss for loss, _, _ in gaps), default=0.0)
    return Check(WRONG, problems[0], loss, derandomized) if problems else Check("", "", loss, derandomized)


class Checker:
    """`first_steps(plan, derandomize=False)` runs a trial for the checked steps."""

    def __init__(self, first_steps: Callable[..., Result], stock: Result, repeats: Sequence[Result]) -> None:
        self._first_steps, self._stock = first_steps, stock
        self.tolerances = tolerances(stock, repeats)

    def check(self, result: Result) -> Check:
        if result.failure:
            return Check(result.failure, result.cause)
        found = compare(self._stock, result, self.tolerances)
        plan, loader = result.plan, plans.loader_part(result.plan)
        # Other workers draw other augmentations, so the rest of a plan is compared at an equal count.
        held = loader if loader != plan else {}
        if found.fault and held:
            found = compare(self._first_steps(held), result, self.tolerances)
        if found.fault and (self._stock.facts.draws_random_numbers or loader == plan):
            stock, other = (self._first_steps(each, derandomize=True) for each in (held, plan))
            if not (stock.failure or other.failure):
                found = compare(stock, other, self.tolerances, derandomized=True)
        return found

    def culprit(self, base: Plan, group: Plan) -> tuple[str, Check] | None:
        """Bisect a faulty group for the first feature that spoils `base`. None if no fault recurs."""

        def check_first(count: int) -> Check:
            return self.check(self._first_steps(base | dict(itertools.islice(group.items(), count))))

        counts = range(1, len(group))  # all of them together are known to be faulty
        index = bisect.bisect_left(counts, True, key=lambda count: bool(check_first(count).fault))
        found = check_first(index + 1)
        return (list(group)[index], found) if found.fault else None
