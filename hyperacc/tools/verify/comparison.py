"""How far two trials' traces are apart, and how far rounding may take them."""

import collections
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from hyperacc.tools.harness.protocol import (
    BUFFERS,
    CHECKPOINTS,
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
from hyperacc.tools.verify import checkpoints, figures
from hyperacc.tools.verify.gap import (
    LATER_LOSSES,
    OUTPUTS,
    QUANTITIES,
    SMALLEST,
    Gap,
    distance,
    largest,
    typical_distance,
)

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
#: Below this share of the largest gradient, Adam's update of a weight is all rounding errors.
_NOISE = 1e-5
#: In units of the loss's floor: the floor of a logged figure, and the absolute difference that is free.
_FIGURE_FLOOR, _FIGURE_SLACK = 10, 0.01


def _floors(stock: Result) -> tuple[float, float, float, float]:
    return max(_FLOORS.get(name, _FLOORS["float32"]) for name in stock.facts.precisions or ["float32"])


def _setting_gap(expected: Any, actual: Any) -> float:
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        return max(map(_setting_gap, expected, actual), default=0.0)
    if isinstance(expected, float) and isinstance(actual, float):  # it may be a result, such as the last loss
        return distance([expected], [actual], 0.0)
    return 0.0 if expected == actual else math.inf


def _gradient_norms(state: dict[str, Any]) -> dict[str, float]:
    return {name: math.hypot(*sketch) for name, (sketch, _) in state.get(GRADIENTS, {}).items()}


def _noisy_parameters(state: dict[str, Any]) -> set[str]:
    norms = _gradient_norms(state)
    least = _NOISE * largest(norms.values())
    return {name for name, norm in norms.items() if 0 < norm < least}


def _state_gaps(rank: int, step: int, stock: dict[str, Any], other: dict[str, Any]) -> Iterator[Gap]:
    expected, actual = stock[SETTINGS], other[SETTINGS]
    for name in expected | actual:
        values = [side.get(name, "missing") for side in (expected, actual)]
        size = _setting_gap(*values)
        yield Gap(
            SETTINGS, rank, step, name, size, f"{name} is {values[1]!r}, not {values[0]!r}" if size else ""
        )
    strongest, noisy = largest(_gradient_norms(stock).values()), _noisy_parameters(stock)
    for quantity in (INITIAL, INPUTS, GRADIENTS, UPDATES, BUFFERS):
        expected, actual = stock.get(quantity, {}), other.get(quantity, {})
        for name in expected | actual:
            if name not in expected or name not in actual:
                size = math.inf
            elif quantity != UPDATES:
                least = SMALLEST * strongest if quantity == GRADIENTS else 0.0
                size = distance(expected[name][0], actual[name][0], expected[name][1], least)
            elif name in noisy:
                continue
            else:
                size = typical_distance(expected[name][0], actual[name][0], expected[name][1])
            yield Gap(quantity, rank, step, name, size)


def _rank_gaps(rank: int, stock: Trace, other: Trace, slack: float) -> Iterator[Gap]:
    pairs = zip(stock.batches, other.batches, strict=False)
    for number, ((step, expected), (_, actual)) in enumerate(pairs, start=1):
        words = f"batch {number} holds other samples, or has them in another order"
        yield Gap(SAMPLES, rank, step, f"batch {number}", 0.0 if expected == actual else math.inf, words)
    least = largest(map(abs, stock.losses)) / 10  # a loss may pass through zero
    for step, losses in enumerate(zip(stock.losses, other.losses, strict=False), start=1):
        quantity = LOSSES if step <= len(stock.states) else LATER_LOSSES
        yield Gap(quantity, rank, step, f"step {step}", distance(losses[:1], losses[1:], 0.0, least))
    for step, states in enumerate(zip(stock.states, other.states, strict=False), start=1):
        yield from _state_gaps(rank, step, *states)
    last_step = min(len(trace.losses) + trace.ended for trace in (stock, other))
    yield from (logged := figures.gaps(rank, stock.figures, other.figures, last_step, slack))
    flipped_by = min((gap.step for gap in logged if gap.is_excused), default=math.inf)
    noisy = set.intersection(*map(_noisy_parameters, stock.states or [{}]))
    yield from checkpoints.gaps(rank, stock.saves, other.saves, last_step, flipped_by, noisy)


def gaps(stock: Result, other: Result) -> list[Gap]:
    """Of everything that both have traced, earliest first."""
    slack = _FIGURE_SLACK * _floors(stock)[0]
    found = [
        gap
        for rank, trace in stock.traces.items()
        for gap in _rank_gaps(rank, trace, other.traces.get(rank, Trace()), slack)
    ]
    if other.failure:
        what = f"or before, the job {other.what_failed} ({other.cause})"
        found.append(Gap(LOSSES, 0, max(1, other.failed_by), "", math.inf, what))
    elif other.ended and (made := other.traced_steps) < stock.traced_steps:
        found.append(Gap(LOSSES, 0, made + 1, "", math.inf, "the job has ended"))
    return sorted(
        found, key=lambda gap: (gap.step, gap.latest_step, QUANTITIES.index(gap.quantity), gap.rank)
    )


class Tolerance:
    """The floors of the job's coarsest precision, widened by what rounding has been seen to do to it."""

    def __init__(self, stock: Result) -> None:
        loss, gradient, update, later = _floors(stock)
        self._floors = {SAMPLES: 0.0, SETTINGS: loss, INITIAL: loss, INPUTS: loss, LOSSES: loss}
        self._floors |= {GRADIENTS: gradient, UPDATES: update, BUFFERS: gradient, LATER_LOSSES: later}
        self._floors |= dict.fromkeys(OUTPUTS, _FIGURE_FLOOR * loss) | {CHECKPOINTS: gradient}
        self._thorough = max((len(trace.states) for trace in stock.traces.values()), default=0)
        #: By a figure's or a saved tensor's quantity and name, and then by step.
        self._output_drift: dict[tuple[str, str], dict[int, float]] = collections.defaultdict(dict)
        #: The figures and saved tensors in which stock differs from stock, by quantity and name.
        self.unsteady: set[tuple[str, str]] = set()
        #: Those for which no difference is excused, because they are known to differ too often.
        self.suspect: set[tuple[str, str]] = set()
        #: By quantity and step, and by a weight's name and step. The later losses share step 0.
        self._drift: dict[tuple[str, int], float] = collections.defaultdict(float)
        self._own_drift: dict[tuple[str, int], float] = collections.defaultdict(float)
        #: Attributes in which stock differs from stock, such as a module's own timer.
        self.not_settings: set[str] = set()

    def ignore_settings(self, between_stocks: Iterable[Gap]) -> None:
        self.not_settings |= {gap.name for gap in between_stocks if gap.quantity == SETTINGS and gap.size}

    def ignore_unsteady_outputs(self, between_stocks: Sequence[Gap]) -> None:
        """Where the training itself repeats exactly, any difference shows that something else decides."""
        is_exact = not any(
            gap.size for gap in between_stocks if gap.quantity in (LOSSES, GRADIENTS, LATER_LOSSES)
        )
        outputs = [gap for gap in between_stocks if gap.quantity in OUTPUTS and gap.size]
        self.unsteady |= {
            (gap.quantity, gap.name) for gap in (outputs if is_exact else self.exceeded(outputs))
        }

    def widen_outputs(self, by_rounding: Sequence[Gap]) -> None:
        saved = collections.defaultdict(list)
        for gap in by_rounding:
            if gap.name == checkpoints.FILE:  # rounding decides which model is the best
                self.unsteady.add((gap.quantity, gap.name))
            elif gap.quantity in OUTPUTS and math.isfinite(gap.size):
                drifts = self._output_drift[gap.quantity, gap.name]
                drifts[gap.step] = max(drifts.get(gap.step, 0.0), gap.size)
                if gap.quantity == CHECKPOINTS and gap.size:
                    saved[gap.step].append(gap.size)
        for step, sizes in saved.items():
            key = CHECKPOINTS, step
            self._drift[key] = max(self._drift[key], statistics.median(sizes))

    def widen(self, by_rounding: Sequence[Gap], from_step: int = 1) -> None:
        """`by_rounding` are the gaps of a stock run whose weights started a rounding error away."""
        self.ignore_settings(by_rounding)
        self.widen_outputs(by_rounding)
        sizes = collections.defaultdict(list)
        for gap in by_rounding:
            if (
                gap.step >= from_step
                and math.isfinite(gap.size)
                and gap.quantity not in (SETTINGS, INITIAL, *OUTPUTS)
            ):
                sizes[gap.quantity, gap.step].append(gap.size)
                if gap.quantity == UPDATES:
                    key = gap.name, gap.step
                    self._own_drift[key] = max(self._own_drift[key], gap.size)
        for (quantity, step), found in sizes.items():
            # One update that is all noise, as that of an attention's key bias, says nothing about the others.
            drift = statistics.median(found) if quantity == UPDATES else max(found)
            key = quantity, 0 if quantity == LATER_LOSSES else step
            self._drift[key] = max(self._drift[key], drift)

    def _of_output(self, gap: Gap) -> float:
        key = gap.quantity, gap.name
        if key in self.unsteady:
            return math.inf
        is_late = gap.latest_step > self._thorough
        floor = max(self._floors[gap.quantity], self._floors[LATER_LOSSES] if is_late else 0.0)
        own = self._output_drift.get(key, {})
        drifts = [size for step, size in own.items() if step <= gap.step]
        if any(own.values()):  # it depends on the weights, and its own drift may be small by chance
            shared = CHECKPOINTS if gap.quantity == CHECKPOINTS else LOSSES
            drifts += [self._drift.get((shared, step), 0.0) for step in range(1, gap.step + 1)]
            drifts += [self._drift.get((LATER_LOSSES, 0), 0.0)] * is_late
        excused = gap.size if gap.is_excused and key not in self.suspect else 0.0
        return max(floor, excused, _MARGIN * max(drifts, default=0.0))

    def of(self, gap: Gap) -> float:
        if gap.quantity in OUTPUTS:
            return self._of_output(gap)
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
