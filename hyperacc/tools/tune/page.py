"""The findings as one HTML page, without scripts and without anything to fetch."""

import math
import re
import shlex
from collections.abc import Mapping, Sequence
from html import escape

from hyperacc.tools.harness.protocol import CRASHED, HUNG, OUT_OF_MEMORY
from hyperacc.tools.tune import plans, summary
from hyperacc.tools.tune.checking import WRONG
from hyperacc.tools.tune.findings import KEPT, SLOWER, SUGGESTED, TOGETHER, Findings, Row

_BAD = (WRONG, SLOWER, CRASHED, HUNG, OUT_OF_MEMORY)
_TONES = {KEPT: "good", TOGETHER: "hint", SUGGESTED: "hint"} | dict.fromkeys(_BAD, "bad")
#: A chart's size and margins, in pixels.
_WIDTH, _HEIGHT = 520, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 12, 30, 42
_STYLE = """
:root { color-scheme: light dark; --text: #1c2330; --soft: #5b6575; --line: #dde1e8; --fill: #f3f5f8;
  --good: #0a7040; --bad: #b3261e; --hint: #1a5fb4; --page: #fff }
@media (prefers-color-scheme: dark) { :root { --text: #e6e9ef; --soft: #a0a9b8; --line: #363d4a;
  --fill: #222833; --good: #5fd39a; --bad: #ff8a80; --hint: #82b4ff; --page: #161a21 } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--text); background: var(--page); max-width: 1080px;
  margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; line-height: 1.3; margin: .2rem 0 1rem } h2 { font-size: 1.1rem; margin-top: 2rem }
pre { background: var(--fill); padding: .7rem 1rem; border-radius: 6px; white-space: pre-wrap;
  overflow-wrap: anywhere }
.soft, small, th { color: var(--soft) } small { display: block }
.wide { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .4rem 1rem .4rem 0;
  border-bottom: 1px solid var(--line) }
th, td:not(:first-child, :last-child) { white-space: nowrap }
.good { color: var(--good) } .bad { color: var(--bad) } .hint { color: var(--hint) }
.charts { display: flex; flex-wrap: wrap; gap: 1.5rem; margin-top: 2rem }
figure { flex: 1 1 340px; margin: 0 } figcaption { font-weight: 600 }
svg text { fill: var(--soft); font-size: 12px } .grid { stroke: var(--line) }
.s0, .s1 { fill: none; stroke-linejoin: round } .s0 { stroke: var(--soft); stroke-width: 3; opacity: .6 }
.s1 { stroke: var(--hint); stroke-width: 2; stroke-dasharray: 6 3 }
"""


def _paragraphs(lines: list[str], kind: str = "") -> str:
    marked = (re.sub("`([^`]+)`", r"<code>\1</code>", escape(line)) for line in lines)
    return "".join(f'<p class="{kind}">{line}</p>' for line in marked)


def _row(row: Row) -> str:
    *figures, verdict = map(escape, summary.cells(row))
    last = f'<b class="{_TONES.get(row.verdict, "soft")}">{verdict}</b><small>{escape(row.note)}</small>'
    return "<tr>" + "".join(f"<td>{cell}</td>" for cell in (*figures, last)) + "</tr>"


def _ticks(low: float, high: float, least: float = 0.0) -> list[float]:
    """Round numbers that enclose the range."""
    rough = max((high - low) / 5, least) or abs(high) / 5 or 1.0
    unit = 10 ** math.floor(math.log10(rough))
    step = unit * next(factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    first = math.floor(low / step)
    return [step * index for index in range(first, max(first + 1, math.ceil(high / step)) + 1)]


def _line_chart(
    title: str, x_label: str, series: Mapping[str, Sequence[float]], from_zero: bool = False
) -> str:
    """The series are styled by the classes `s0`, `s1`, ... Values that are not finite are left out."""
    values = [value for points in series.values() for value in points if math.isfinite(value)] or [0.0]
    ys = _ticks(0.0 if from_zero else min(values), max(values))
    xs = _ticks(0, max(map(len, series.values())), least=1)

    def x(value: float) -> str:
        return f"{_LEFT + (_WIDTH - _LEFT - _RIGHT) * value / xs[-1]:.1f}"

    def y(value: float) -> str:
        return f"{_TOP + (_HEIGHT - _TOP - _BOTTOM) * (ys[-1] - value) / (ys[-1] - ys[0]):.1f}"

    parts = [f'<text x="{x(xs[-1] / 2)}" y="{_HEIGHT - 4}" text-anchor="middle">{escape(x_label)}</text>']
    for tick in ys:
        parts.append(f'<path class="grid" d="M{_LEFT} {y(tick)}H{_WIDTH - _RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(tick)}" dy="4" text-anchor="end">{tick:.6g}</text>')
    parts += [f'<text x="{x(t)}" y="{_HEIGHT - _BOTTOM + 17}" text-anchor="middle">{t:g}</text>' for t in xs]
    for index, (name, points) in enumerate(series.items()):
        numbered = enumerate(points, start=1)
        path = " ".join(f"{x(at)},{y(value)}" for at, value in numbered if math.isfinite(value))
        left = _LEFT + 130 * index
        parts.append(
            f'<polyline class="s{index}" points="{path}"/><path class="s{index}" d="M{left} 10h26"/>'
        )
        parts.append(f'<text x="{left + 32}" y="14">{escape(name)}</text>')
    title = escape(title)
    return (
        f'<figure><figcaption>{title}</figcaption><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="{title}">{"".join(parts)}</svg></figure>'
    )


def _charts(findings: Findings) -> str:
    """The confirming comparison, or else the latest that stock ran in."""
    name, shown = "stock again", findings.calibration
    for row in summary.rows(findings):
        if row.comparison and row.speedup and not row.comparison.before.plan:
            name, shown = row.name, row.comparison
    if shown is None:
        return ""
    trials = {"stock": shown.before, name: shown.after}
    times = {label: [1000 * seconds for seconds in trial.turns] for label, trial in trials.items()}
    losses = {label: trial.losses for label, trial in trials.items()}
    time_chart = _line_chart("Step time, ms", "timed turn", times, from_zero=True)
    return time_chart + _line_chart("Loss", "step", losses)


def render(findings: Findings, config: str) -> bytes:
    options = "".join(f"\n  {name}: {value}" for name, value in plans.options_of(findings.plan).items())
    usage = f"<pre>{escape(summary.usage(findings, config))}</pre>" if findings.plan else ""
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>hyperacc tune</title>
<style>{_STYLE}</style>
<div class="soft">hyperacc tune</div>
<h1>{escape(summary.headline(findings))}</h1>
<pre>{escape(shlex.join(findings.command))}</pre>
{_paragraphs([summary.describe_stock(findings.stock)] if findings.stock else [])}
{_paragraphs(findings.warnings, "bad")}
{_paragraphs(summary.advice(findings))}
<div class="charts">{_charts(findings)}</div>
<h2>Trials</h2>
<div class="wide"><table>
<tr>{"".join(f"<th>{column.capitalize()}</th>" for column in summary.COLUMNS)}</tr>
{"".join(map(_row, summary.rows(findings)))}
</table></div>
{_paragraphs(summary.method(findings), "soft")}
<h2>Plan</h2>
<pre>hyperacc:{escape(options)}</pre>
{usage}
</html>
""".encode(errors="backslashreplace")
