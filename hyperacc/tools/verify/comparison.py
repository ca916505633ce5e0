"""How far two trials' traces are apart, and how far rounding may take them."""

import collections
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hyperacc.tools.harness.protocol import (
    BUFFERS,
    GRADIENTS,
    INITIAL,
    INPUTS,
    LOSSES,
    SAMPLES,
    SETTINGS,
    UPDATES,
    Result,
    Trace,
)

#: Those of the steps after the thorough ones, which rounding has had time to move.
LATER_LOSSES = "later losses"
#: Within a step, a cause comes before its effects.
QUANTITIES = (SAMPLES, SETTINGS, INITIAL, INPUTS, LOSSES, GRADIENTS, UPDATES, BUFFERS, LATER_LOSSES)
#: The least relative tolerance for a loss, a gradient, a weight's update and a later loss.
_FLOORS = {
    "float64": (1e-6, 1e-5, 1e-4, 1e-4),
    "float32": (1e-4, 5e-3, 1e-2, 1e-2),
    "tf32": (2e-3, 2e-2, 1e-1, 5e-2),
    "float16": (2e-3, 5e-2, 2e-1, 5e-2),
    "bfloat16": (1e-2, 1.5e-1, 4e-1, 1e-1),
}
#: What a rounding error did in one run is one draw, which another would often exceed.
_MARGIN = 5
#: A gradient that is zero in exact arithmetic holds only rounding errors. So none counts as smaller than
#: the first share of the largest, and below the second, Adam's update of its weight is noise too.
_SMALLEST, _NOISE = 1e-3, 1e-5
_SUBJECTS = {
    INITIAL: "the initial value of {}",
    INPUTS: "the model's input ({})",
    LOSSES: "the loss",
    LATER_LOSSES: "the loss",
    GRADIENTS: "the gradient of {}",
    UPDATES: "the update of {}",
    BUFFERS: "the buffer {}",
}


@dataclass(frozen=True)
class Gap:
    quantity: str
    rank: int
    step: int
    name: str
    #: The relative difference. Infinite for what is either equal or not.
    size: float
    #: Says what differs, where a size does not.
    words: str = ""

    def describe(self, allowed: float, ranks: int) -> str:
        place = f"in step {self.step}" + (f" on rank {self.rank}" if ranks > 1 else "")
        if self.words:
            return f"{place}, {self.words}"
        subject = _SUBJECTS[self.quantity].format(self.name)
        if math.isinf(self.size):
            return f"{place}, {subject} is missing, not finite or of another size in one of the runs"
        return f"{place}, {subject} differs by {self.size:.1e}, and {allowed:.1e} is allowed"


def _distance(expected: Sequence[float], actual: Sequence[float], slack: float, least: float = 0.0) -> float:
    size, other = math.hypot(*expected), math.hypot(*actual)
    if len(expected) != len(actual) or math.isfinite(size) != math.isfinite(other):
        return math.inf
    if not math.isfinite(size):
        return 0.0
    return max(0.0, math.dist(expected, actual) - slack) / (max(size, least) or other or 1.0)


def _typical_distance(expected: Sequence[float], actual: Sequence[float], slack: float) -> float:
    """By the median bucket. Adam moves a weight by its gradient's sign, which rounding flips in a few."""
    whole = _distance(expected, actual, slack)
    if whole in (0, math.inf) or not (size := statistics.median(map(abs, expected))):
        return whole
    return min(whole, statistics.median(abs(a - b) for a, b in zip(expected, actual, strict=True)) / size)


def _largest(sizes: Iterable[float]) -> float:
    return max(filter(math.isfinite, sizes), default=0.0)


def _setting_gap(expected: Any, actual: Any) -> float:
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        return max(map(_setting_gap, expected, actual), default=0.0)
    if isinstance(expected, float) and isinstance(actual, float):  # it may be a result, such as the last loss
        return _distance([expected], [actual], 0.0)
    return 0.0 if expected == actual else math.inf


def _state_gaps(rank: int, step: int, stock: dict[str, Any], other: dict[str, Any]) -> Iterator[Gap]:
    expected, actual = stock[SETTINGS], other[SETTINGS]
    for name in expected | actual:
        values = [side.get(name, "missing") for side in (expected, actual)]
        size = _setting_gap(*values)
        yield Gap(
            SETTINGS, rank, step, name, size, f"{name} is {values[1]!r}, not {values[0]!r}" if size else ""
        )
    norms = {name: math.hypot(*sketch) for name, (sketch, _) in stock.get(GRADIENTS, {}).items()}
    largest = _largest(norms.values())
    for quantity in (INITIAL, INPUTS, GRADIENTS, UPDATES, BUFFERS):
        expected, actual = stock.get(quantity, {}), other.get(quantity, {})
        for name in expected | actual:
            if name not in expected or name not in actual:
                size = math.inf
            elif quantity != UPDATES:
                least = _SMALLEST * largest if quantity == GRADIENTS else 0.0
                size = _distance(expected[name][0], actual[name][0], expected[name][1], least)
            elif 0 < norms.get(name, 0.0) < _NOISE * largest:
                continue
            else:
                size = _typical_distance(expected[name][0], actual[name][0], expected[name][1])
            yield Gap(quantity, rank, step, name, size)


def _rank_gaps(rank: int, stock: Trace, other: Trace) -> Iterator[Gap]:
    pairs = zip(stock.batches, other.batches, strict=False)
    for number, ((step, expected), (_, actual)) in enumerate(pairs, start=1):
        words = f"batch {number} holds other samples, or has them in another order"
        yield Gap(SAMPLES, rank, step, f"batch {number}", 0.0 if expected == actual else math.inf, words)
    least = _largest(map(abs, stock.losses)) / 10  # a loss may pass through zero
    for step, losses in enumerate(zip(stock.losses, other.losses, strict=False), start=1):
        quantity = LOSSES if step <= len(stock.states) else LATER_LOSSES
        yield Gap(quantity, rank, step, f"step {step}", _distance(losses[:1], losses[1:], 0.0, least))
    for step, states in enumerate(zip(stock.states, other.states, strict=False), start=1):
        yield from _state_gaps(rank, step, *states)


def gaps(stock: Result, other: Result) -> list[Gap]:
    """Of everything that both have traced, earliest first."""
    found = [
        gap
        for rank, trace in stock.traces.items()
        for gap in _rank_gaps(rank, trace, other.traces.get(rank, Trace()))
    ]
    if other.failure:
        what = f"or before, the job {other.what_failed} ({other.cause})"
        found.append(Gap(LOSSES, 0, max(1, other.failed_by), "", math.inf, what))
    elif other.ended and (made := other.traced_steps) < stock.traced_steps:
        found.append(Gap(LOSSES, 0, made + 1, "", math.inf, "the job has ended"))
    return sorted(found, key=lambda gap: (gap.step, QUANTITIES.index(gap.quantity), gap.rank))


class Tolerance:
    """The floors of the job's coarsest precision, widened by what rounding has been seen to do to it."""

    def __init__(self, stock: Result) -> None:
        names = stock.facts.precisions or ["float32"]
        loss, gradient, update, later = max(_FLOORS.get(name, _FLOORS["float32"]) for name in names)
        self._floors = {SAMPLES: 0.0, SETTINGS: loss, INITIAL: loss, INPUTS: loss, LOSSES: loss}
        self._floors |= {GRADIENTS: gradient, UPDATES: update, BUFFERS: gradient, LATER_LOSSES: later}
        #: By quantity and step, and by a weight's name and step. The later losses share step 0.
        self._drift: dict[tuple[str, int], float] = collections.defaultdict(float)
        self._own_drift: dict[tuple[str, int], float] = collections.defaultdict(float)
        #: Attributes in which stock differs from stock, such as a module's own timer.
        self.not_settings: set[str] = set()

    def ignore_settings(self, between_stocks: Iterable[Gap]) -> None:
        self.not_settings |= {gap.name for gap in between_stocks if gap.quantity == SETTINGS and gap.size}

    def widen(self, by_rounding: Sequence[Gap], from_step: int = 1) -> None:
        """`by_rounding` are the gaps of a stock run whose weights started a rounding error away."""
        self.ignore_settings(by_rounding)
        sizes = collections.defaultdict(list)
        for gap in by_rounding:
            if gap.step >= from_step and math.isfinite(gap.size) and gap.quantity not in (SETTINGS, INITIAL):
                sizes[gap.quantity, gap.step].append(gap.size)
                if gap.quantity == UPDATES:
                    key = gap.name, gap.step
                    self._own_drift[key] = max(self._own_drift[key], gap.size)
        for (quantity, step), found in sizes.items():
            # One update that is all noise, as that of an attention's key bias, says nothing about the others.
            drift = statistics.median(found) if quantity == UPDATES else max(found)
            key = quantity, 0 if quantity == LATER_LOSSES else step
            self._drift[key] = max(self._drift[key], drift)

    def of(self, gap: Gap) -> float:
        if gap.quantity == SETTINGS and gap.name in self.not_settings:
            return math.inf
        steps = [0] if gap.quantity in (LATER_LOSSES, SAMPLES) else range(1, gap.step + 1)
        drifts = [self._drift.get((gap.quantity, step), 0.0) for step in steps]
        if gap.quantity == UPDATES:
            drifts += [self._own_drift.get((gap.name, step), 0.0) for step in steps]
        if gap.quantity == LOSSES:  # one number can agree by chance, but not every gradient
            drifts += [self._drift.get((GRADIENTS, step - 1), 0.0) / _MARGIN for step in steps]
        return max(self._floors[gap.quantity], _MARGIN * max(drifts))

    def exceeded(self, found: Iterable[Gap]) -> list[Gap]:
        return [gap for gap in found if gap.size and gap.size > self.of(gap)]
