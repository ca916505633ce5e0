"""Line charts as inline SVG."""

from __future__ import annotations

import html
import math
from collections.abc import Mapping, Sequence

_WIDTH, _HEIGHT = 520, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 12, 30, 42


def _ticks(low: float, high: float, least: float = 0.0) -> list[float]:
    """Round numbers that enclose the range."""
    rough = max((high - low) / 5, least) or abs(high) / 5 or 1.0
    unit = 10 ** math.floor(math.log10(rough))
    step = unit * next(factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    first = math.floor(low / step)
    return [step * index for index in range(first, max(first + 1, math.ceil(high / step)) + 1)]


def lines(title: str, x_label: str, series: Mapping[str, Sequence[float]], from_zero: bool = False) -> str:
    """The series are styled by the classes `s0`, `s1`, ... Values that are not finite are left out."""
    values = [value for points in series.values() for value in points if math.isfinite(value)] or [0.0]
    ys = _ticks(0.0 if from_zero else min(values), max(values))
    xs = _ticks(0, max(map(len, series.values())), least=1)

    def x(value: float) -> str:
        return f"{_LEFT + (_WIDTH - _LEFT - _RIGHT) * value / xs[-1]:.1f}"

    def y(value: float) -> str:
        return f"{_TOP + (_HEIGHT - _TOP - _BOTTOM) * (ys[-1] - value) / (ys[-1] - ys[0]):.1f}"

    parts = [
        f'<text x="{x(xs[-1] / 2)}" y="{_HEIGHT - 4}" text-anchor="middle">{html.escape(x_label)}</text>'
    ]
    for tick in ys:
        parts.append(f'<path class="grid" d="M{_LEFT} {y(tick)}H{_WIDTH - _RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(tick)}" dy="4" text-anchor="end">{tick:.6g}</text>')
    parts += [f'<text x="{x(t)}" y="{_HEIGHT - _BOTTOM + 17}" text-anchor="middle">{t:g}</text>' for t in xs]
    for index, (name, points) in enumerate(series.items()):
        path = " ".join(
            f"{x(at)},{y(value)}" for at, value in enumerate(points, start=1) if math.isfinite(value)
        )
        left = _LEFT + 130 * index
        parts.append(
            f'<polyline class="s{index}" points="{path}"/><path class="s{index}" d="M{left} 10h26"/>'
        )
        parts.append(f'<text x="{left + 32}" y="14">{html.escape(name)}</text>')
    title = html.escape(title)
    return (
        f'<figure><figcaption>{title}</figcaption><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="{title}">{"".join(parts)}</svg></figure>'
    )
