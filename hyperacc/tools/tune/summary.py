"""The findings in words and as a table."""

from __future__ import annotations

import shlex
import statistics
import textwrap

from hyperacc.options.kinds import OFF
from hyperacc.tools.tune import plans
from hyperacc.tools.tune.findings import SUGGESTED, Findings, Row
from hyperacc.tools.tune.results import Result

COLUMNS = ("feature", "speed-up (95%)", "memory", "loss difference", "verdict")
_WIDTH = 110
_LONGEST_NAME = 30


def describe_stock(stock: Result) -> str:
    shares = sorted(stock.shares.items(), key=lambda item: -item[1])
    split = ", ".join(f"{part} {share:.0%}" for part, share in shares if share >= 0.005)
    step = 1000 * statistics.fmean(stock.turns)
    return f"Stock: {step:.1f} ms a step on {stock.facts['device']}" + (f" ({split})." if split else ".")


def rows(findings: Findings) -> list[Row]:
    return findings.rows + ([findings.confirmation] if findings.confirmation else [])


def cells(row: Row) -> tuple[str, ...]:
    memory = loss = ""
    if row.match and row.match.before.memory and row.match.after.memory:
        before, after = row.match.before.memory, row.match.after.memory
        memory = f"{after / 2**20:,.0f} MB ({round(100 * (after / before - 1)):+d}%)"
    if row.agreement:
        loss = (f"{row.agreement.loss:.0e}" if row.agreement.loss else "0") + " *" * row.agreement.calm
    return row.name, str(row.speedup or ""), memory, loss, row.verdict


def headline(findings: Findings) -> str:
    if not findings.plan:
        so_far = f" before {findings.cut_short}" if findings.cut_short else ""
        return f"No gain: nothing that was tried{so_far} is both right and faster than the noise."
    how = (
        "confirmed in fresh processes"
        if findings.confirmation
        else f"not confirmed, because {findings.cut_short}"
    )
    return f"The plan is {findings.speedup} as fast as stock, {how}."


def method(findings: Findings) -> list[str]:
    order = "took turns" if findings.took_turns else "ran one after another"
    lines = [
        f"{findings.trials} trials {order}, in {findings.seconds:.0f} s. "
        f"A gain had to exceed {findings.noise:.1%}. "
        "A feature's figures compare the plan of that moment with it and without it."
    ]
    if any(row.agreement and row.agreement.calm for row in rows(findings)):
        lines.append(
            "* Compared with randomness off, after a difference that other random draws could explain."
        )
    return lines


def advice(findings: Findings) -> list[str]:
    lines = [
        f"`{row.name}: on` would add {row.speedup}. It is outside the default set, so the choice is yours."
        for row in findings.rows
        if row.verdict == SUGGESTED
    ]
    overrides = findings.stock.facts.get("overrides", {}) if findings.stock else {}
    wanted = dict.fromkeys(plans.DEFAULT_SET + plans.OPT_IN, OFF) | findings.plan
    sources = {
        f"the script's `{source.split()[0] if ' ' in source else name}=`"
        if "keyword" in source
        else source: None
        for name, (value, source) in overrides.items()
        if wanted.get(name, value) != value
    }
    if sources:
        lines.append(
            f"Trials ignored {', '.join(sources)}, which a real run puts above the file. Remove them."
        )
    return lines + findings.notes


def usage(findings: Findings, path: str) -> str:
    return shlex.join(["hyperacc", "run", "--config", path, "--", *findings.command])


def text(findings: Findings) -> str:
    shown = rows(findings)
    table = [COLUMNS, *map(cells, shown)]
    widths = [
        max(len(cell) for cell in column if len(cell) <= _LONGEST_NAME) for column in zip(*table, strict=True)
    ]
    lines: list[str] = []
    for (name, *rest), note in zip(table, ["", *(row.note for row in shown)], strict=True):
        if len(name) > widths[0]:
            lines, name = [*lines, name], ""
        lines.append("  ".join(cell.ljust(w) for cell, w in zip([name, *rest], widths, strict=True)).rstrip())
        lines += textwrap.wrap(note, _WIDTH, initial_indent="    ", subsequent_indent="    ")
    stock = [describe_stock(findings.stock)] if findings.stock else []
    paragraphs = (stock, method(findings), [headline(findings), *advice(findings)])
    first, *others = ("\n".join(textwrap.fill(line, _WIDTH) for line in group) for group in paragraphs)
    return "\n\n".join([first, "\n".join(lines), *others])
