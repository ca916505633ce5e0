"""The speed-up, and the step from which a slower start has been won back."""

import itertools
import statistics
from dataclasses import dataclass

from hyperacc.runtime import timing
from hyperacc.tools.harness.protocol import Result
from hyperacc.tools.verify.runs import Timed


@dataclass(frozen=True)
class Speed:
    speedup: timing.Speedup
    turns: int
    #: What stock differs from stock by.
    noise: float
    #: The median seconds of a step.
    stock_step: float
    step: float
    #: The seconds by which the accelerated job is behind where it is furthest behind in its first steps.
    start_up: float
    #: None without a gain.
    repaid_from: int | None


def _timeline(result: Result, first_turn_ends: int, first_turn: float) -> list[float]:
    """The seconds from the job's start to the end of each step before the timed ones."""
    steps = [*result.warm_up, *[first_turn] * (first_turn_ends - len(result.warm_up))]
    return list(itertools.accumulate(steps, initial=result.start_up))[1:]


def measure(first: Result, timed: Timed) -> Speed | None:
    """None if fewer than two turns were timed. `first` is the stock trial that ran before the two."""
    before, after = timed.stock.turns[1:], timed.accelerated.turns[1:]
    if (turns := min(len(before), len(after))) < 2:
        return None
    speedup, stock_step = timing.compare(before, after), statistics.median(before)
    noise = timing.LEAST_NOISE
    if not timed.took_turns and first.turns[1:]:
        ratio = statistics.median(first.turns[1:]) / stock_step
        noise = timing.noise_of(timing.Speedup(ratio, ratio, ratio), took_turns=False)
    ours = _timeline(timed.accelerated, timed.ends[0], timed.accelerated.turns[0])
    # A start varies from run to run, so stock gets the better of its two.
    stocks = [_timeline(result, timed.ends[0], timed.stock.turns[0]) for result in (first, timed.stock)]
    lags = [own - min(theirs) for own, *theirs in zip(ours, *stocks, strict=True)]
    repaid_from = None
    if speedup.is_gain(noise):
        behind = max((step for step, lag in enumerate(lags, start=1) if lag > 0), default=0)
        repaid_from = behind + max(1, timing.payback(lags[-1], stock_step, speedup) or 0)
    return Speed(speedup, turns, noise, stock_step, statistics.median(after), max(0.0, *lags), repaid_from)
