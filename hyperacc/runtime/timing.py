"""Timing one thing against another: turns, and speed-ups with their uncertainty."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

#: With fewer pairs, not even their whole range is a 95% interval.
LEAST_TURNS = 6
#: Two processes of one program differ by this much through the placement of their memory alone.
LEAST_NOISE = 0.02


Work = Callable[[], object]


def timed_rounds(works: Sequence[Work], seconds: Callable[[Work], float]) -> Iterator[list[list[float]]]:
    """After each round, every work's times so far. They take turns, so that noise hits all alike."""
    times: list[list[float]] = [[] for _ in works]
    while True:
        for work, own in zip(works, times, strict=True):
            own.append(seconds(work))
        yield times


@dataclass(frozen=True)
class Speedup:
    """A ratio of step times, above 1 where the change is faster, and its 95% interval."""

    value: float = 1.0
    low: float = 1.0
    high: float = 1.0

    def __str__(self) -> str:
        return f"{self.value:.2f}x ({self.low:.2f}-{self.high:.2f})"

    def __mul__(self, other: Speedup) -> Speedup:
        """One change after another. The errors of separate measurements add in quadrature."""
        value = self.value * other.value
        below = math.hypot(math.log(self.value / self.low), math.log(other.value / other.low))
        above = math.hypot(math.log(self.high / self.value), math.log(other.high / other.value))
        return Speedup(value, value / math.exp(below), value * math.exp(above))

    @property
    def inverse(self) -> Speedup:
        return Speedup(1 / self.value, 1 / self.high, 1 / self.low)

    def is_gain(self, noise: float) -> bool:
        """The interval covers the noise from step to step, and `noise` that from process to process."""
        return self.low > 1 and self.value > 1 + noise

    def is_loss(self, noise: float) -> bool:
        return self.inverse.is_gain(noise)

    def is_settled(self, noise: float) -> bool:
        """True if the whole interval lies on one side of each threshold, so that more turns are wasted."""
        return not any(self.low <= edge <= self.high for edge in (1 + noise, 1 / (1 + noise)))


def paired_ratios(before: Sequence[float], after: Sequence[float]) -> list[float]:
    """The speed-up in each turn that both have taken."""
    return [a / b for a, b in zip(before, after, strict=False)]


def compare(before: Sequence[float], after: Sequence[float]) -> Speedup:
    """The median of the paired ratios. The interval is the sign test's, which assumes no distribution."""
    ratios = sorted(map(math.log, paired_ratios(before, after)))
    count = len(ratios)
    # Leave out the most ratios at each end for which P(Binomial(count, 1/2) <= outside) <= 2.5%.
    outside, tail = 0, 1 + count
    while 40 * tail <= 2**count:
        outside += 1
        tail += math.comb(count, outside + 1)
    return Speedup(*map(math.exp, (statistics.median(ratios), ratios[outside], ratios[-1 - outside])))


def noise_of(same: Speedup, took_turns: bool) -> float:
    """The smallest gain to believe, given the apparent speed-up of stock over stock."""
    if took_turns:
        return max(LEAST_NOISE, same.value - 1, 1 / same.value - 1)
    # One after the other, a change in the host's load shifts all pairs alike, unseen by their interval.
    return max(LEAST_NOISE, 2 * (max(same.value, 1 / same.value) - 1), same.high - 1, 1 / same.low - 1)


def payback(extra_seconds: float, step_before: float, speedup: Speedup) -> int | None:
    """After how many steps a slower start is won back. None if it never is."""
    saved = step_before * (1 - 1 / speedup.value)
    return max(0, math.ceil(extra_seconds / saved)) if saved > 0 else None
