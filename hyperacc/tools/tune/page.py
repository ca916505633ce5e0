"""The findings as one HTML page, without scripts and without anything to fetch."""

from __future__ import annotations

import re
import shlex
from html import escape

from hyperacc.tools.tune import charts, plans, summary
from hyperacc.tools.tune.checking import WRONG
from hyperacc.tools.tune.findings import KEPT, SLOWER, SUGGESTED, Findings, Row
from hyperacc.tools.tune.results import CRASHED, HUNG, OUT_OF_MEMORY

_TONES = {KEPT: "good", SUGGESTED: "hint"} | dict.fromkeys(
    (WRONG, SLOWER, CRASHED, HUNG, OUT_OF_MEMORY), "bad"
)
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


def _charts(findings: Findings) -> str:
    """The confirming race, or else the latest that stock ran in."""
    timed = [row for row in summary.rows(findings) if row.match and row.speedup and not row.match.before.plan]
    name, match = (timed[-1].name, timed[-1].match) if timed else ("stock again", findings.calibration)
    if match is None:
        return ""
    trials = {"stock": match.before, name: match.after}
    times = {label: [1000 * seconds for seconds in trial.turns] for label, trial in trials.items()}
    losses = {label: trial.losses for label, trial in trials.items()}
    return charts.lines("Step time, ms", "timed turn", times, from_zero=True) + charts.lines(
        "Loss", "step", losses
    )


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
