"""Compares the figures that two trials have logged, value by value."""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hyperacc.tools.harness.protocol import FIGURES, VALIDATION, Figure
from hyperacc.tools.verify import names
from hyperacc.tools.verify.gap import Gap, largest

#: Rounding may move this many samples across a threshold at once, and in this share of a figure's values.
_MOST_FLIPS, _RARELY = 3, 0.25
#: The least number of samples for each flip: among equal values, and where there are too few values to tell.
_FEW_SAMPLES, _MANY_SAMPLES = 4, 30
#: How exactly float32 holds a share.
_EXACT = 1e-6

#: The values of one figure from one source, by step.
Series = dict[int, list[Figure]]


def _by_name(figures: Sequence[Figure], last_step: int) -> dict[tuple[str, str], Series]:
    found: dict[tuple[str, str], Series] = collections.defaultdict(lambda: collections.defaultdict(list))
    for figure in figures:
        if figure.step <= last_step and not names.is_left_out(figure.name):
            found[figure.source, figure.name][figure.step].append(figure)
    return found


def samples_per_flip(name: str, a: float, b: float) -> float:
    """If the values are shares such as 41/64 and 42/64, or counts one apart: that 64. Otherwise 0."""
    if not (math.isfinite(a) and math.isfinite(b)) or a == b or min(a, b) < 0:
        return 0
    for whole in (1, 100) if names.may_be_percent(name) else (1,):
        shares = a / whole, b / whole
        for flips in range(1, _MOST_FLIPS + 1) if max(shares) <= 1 else ():
            samples = round(flips / max(abs(a - b) / whole, _EXACT))
            counts = [round(share * samples) for share in shares]
            is_exact = all(abs(n / samples - share) < _EXACT for n, share in zip(counts, shares, strict=True))
            if is_exact and abs(counts[0] - counts[1]) == flips:
                return samples / flips
    return _FEW_SAMPLES if abs(a - b) == 1 and a.is_integer() and min(a, b) else 0


def _gap(rank: int, stock: Figure | None, other: Figure | None, least: float, slack: float) -> Gap:
    figure = stock or other
    assert figure
    is_validation = figure.kind == VALIDATION or names.is_validation(figure.name)
    subject = f"the {'validation result' if is_validation else 'logged figure'} {figure.name}"
    if stock is None or other is None:
        size, words = math.inf, f"only {'stock' if stock else 'the accelerated run'} has {subject}"
    else:
        a, b = stock.value, other.value
        words = f"{subject} is {b:.6g}, not {a:.6g}"
        if math.isfinite(a) and math.isfinite(b):
            size = max(0.0, abs(a - b) - slack) / (max(abs(a), least) or 1.0)
        else:
            size = 0.0 if repr(a) == repr(b) else math.inf
    quantity = VALIDATION if is_validation else FIGURES
    return Gap(quantity, rank, figure.step, figure.name, size, words, precedes_step=not figure.in_step)


def _series_gaps(rank: int, name: str, stock: Series, other: Series, slack: float) -> Iterator[Gap]:
    steps = sorted(stock.keys() | other.keys())
    pairs = [pair for step in steps for pair in itertools.zip_longest(stock[step], other[step])]
    least = largest(abs(a.value) for a, _ in pairs if a) / 10  # a figure may pass through zero
    found = [_gap(rank, a, b, least, slack) for a, b in pairs]
    differing = sum(gap.size > 0 for gap in found)
    if differing < len(found) and differing <= max(1, _RARELY * len(found)):
        needed: float = _FEW_SAMPLES
    else:
        needed = _MANY_SAMPLES if len(found) < 1 / _RARELY else math.inf
    for gap, (a, b) in zip(found, pairs, strict=True):
        is_flip = gap.size and a and b and samples_per_flip(name, a.value, b.value) >= needed
        yield replace(gap, is_excused=True) if is_flip else gap


def gaps(
    rank: int, stock: Sequence[Figure], other: Sequence[Figure], last_step: int, slack: float
) -> list[Gap]:
    """In the order in which the figures were first logged. An absolute difference up to `slack` is free."""
    expected, actual = _by_name(stock, last_step), _by_name(other, last_step)
    keys = list(expected | actual)
    return [gap for key in keys for gap in _series_gaps(rank, key[1], expected[key], actual[key], slack)]
