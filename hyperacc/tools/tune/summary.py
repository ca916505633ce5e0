"""What the user reads: the search's progress, and then its findings in words and as a table."""

import contextlib
import shlex
import textwrap
import time
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bars
from rich.table import Table

from hyperacc.options.kinds import OFF
from hyperacc.tools.harness.protocol import Result
from hyperacc.tools.tune import plans
from hyperacc.tools.tune.findings import SUGGESTED, Findings, Row

COLUMNS = ("feature", "speed-up (95%)", "memory", "loss difference", "verdict")
_WIDTH = 110
_LONGEST_NAME = 30
_BAR = 20
_SECONDS_BETWEEN_DRAWS = 0.2
_ABOUT_WORKERS = (
    "The plan adds DataLoader workers, as `num_workers` would. They draw other random numbers, hold a copy "
    "of the dataset and read ahead. So an edit to the dataset may reach them late or never, and what the "
    "dataset changes in itself is lost. The trials checked only the first steps."
)


def describe_stock(stock: Result) -> str:
    shares = sorted(stock.shares.items(), key=lambda item: -item[1])
    split = ", ".join(f"{part} {share:.0%}" for part, share in shares if share >= 0.005)
    step = 1000 * stock.step_seconds
    return f"Stock: {step:.1f} ms a step on {stock.facts.device}" + (f" ({split})." if split else ".")


def rows(findings: Findings) -> list[Row]:
    return findings.rows + ([findings.confirmation] if findings.confirmation else [])


def cells(row: Row) -> tuple[str, ...]:
    memory = loss = ""
    if row.comparison and row.comparison.before.memory and row.comparison.after.memory:
        before, after = row.comparison.before.memory, row.comparison.after.memory
        memory = f"{after / 2**20:,.0f} MB ({round(100 * (after / before - 1)):+d}%)"
    if row.check.loss is not None:
        loss = f"{row.check.loss:.0e}" if row.check.loss else "0"
        if row.check.derandomized:
            loss += " *"
    return row.name, str(row.speedup or ""), memory, loss, row.verdict


def headline(findings: Findings) -> str:
    if not findings.plan:
        so_far = f" before {findings.cut_short}" if findings.cut_short else ""
        return f"No gain: nothing that was tried{so_far} is both right and faster than the noise."
    claim = f"The plan is {findings.speedup} as fast as stock"
    if findings.confirmation:
        return f"{claim}, confirmed in fresh processes."
    return f"{claim}, not confirmed, because {findings.cut_short}."


def method(findings: Findings) -> list[str]:
    order = "took turns" if findings.took_turns else "ran one after another"
    lines = [
        f"{findings.trials} trials {order}, in {findings.seconds:.0f} s. "
        f"A gain had to exceed {findings.noise:.1%}. "
        "A feature's figures compare the plan of that moment with it and without it."
    ]
    if any(row.check.derandomized for row in rows(findings)):
        lines.append(
            "* Compared with randomness off, after a difference that other random draws could explain."
        )
    return lines


def _spelled(option: str, source: str) -> str:
    """A source is a variable's name, "keyword", or "NAME (keyword)" where another keyword set the option."""
    if "keyword" not in source:
        return source
    return f"the script's `{source.split()[0] if ' ' in source else option}=`"


def advice(findings: Findings) -> list[str]:
    lines = [
        f"`{row.name}: on` would add {row.speedup}. It is outside the default set, so the choice is yours."
        for row in findings.rows
        if row.verdict == SUGGESTED
    ]
    if plans.WORKERS in findings.plan:
        lines.append(_ABOUT_WORKERS)
    overrides = findings.stock.facts.overrides if findings.stock else {}
    wanted = dict.fromkeys(plans.DEFAULT_SET + plans.OPT_IN, OFF) | findings.plan
    sources = dict.fromkeys(
        _spelled(name, source)
        for name, (value, source) in overrides.items()
        if wanted.get(name, value) != value
    )
    if sources:
        ignored = ", ".join(sources)
        lines.append(f"Trials ignored {ignored}, which a real run puts above the file. Remove them.")
    return lines + findings.notes


def usage(findings: Findings, path: str) -> str:
    return shlex.join(["hyperacc", "run", "--config", path, "--", *findings.command])


def _table(shown: list[Row]) -> list[str]:
    """A note, or a name too long for its column, takes the whole width, which no cell of a table can."""
    table = Table(*COLUMNS, box=None, pad_edge=False)
    for name, *figures in map(cells, shown):
        table.add_row(name if len(name) <= _LONGEST_NAME else "", *figures)
    console = Console(markup=False, emoji=False)
    rendered = console.render_lines(table, console.options.update_width(2 * _WIDTH))  # one line for each row
    header, *body = ("".join(segment.text for segment in line).rstrip() for line in rendered)
    lines = [header]
    for row, line in zip(shown, body, strict=True):
        lines += [line] if len(row.name) <= _LONGEST_NAME else [row.name, line]
        lines += textwrap.wrap(row.note, _WIDTH, initial_indent="    ", subsequent_indent="    ")
    return lines


def text(findings: Findings) -> str:
    stock = [describe_stock(findings.stock)] if findings.stock else []
    paragraphs = (stock, method(findings), [headline(findings), *findings.warnings, *advice(findings)])
    first, *others = ("\n".join(textwrap.fill(line, _WIDTH) for line in group) for group in paragraphs)
    return "\n\n".join([first, "\n".join(_table(rows(findings))), *others])


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit here."""


class Progress:
    """A line for each event, with a bar below on a terminal. One that has gone must not cost the result."""

    def __init__(self, findings: Findings, budget: float, stream: TextIO) -> None:
        self._findings, self._budget = findings, budget
        self._console = _Console(file=stream, force_terminal=stream.isatty())
        status = TextColumn("{task.description}", markup=False)
        # Without a thread of its own, which would take time from the trials.
        self._bar = Bars(BarColumn(_BAR), status, console=self._console, auto_refresh=False, transient=True)
        self._task = self._bar.add_task("", total=budget)
        self._started = time.monotonic()
        self._drawn = 0.0
        self._label = ""

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def begin(self, label: str) -> None:
        self._label = label
        if not self._console.is_interactive:
            self.say(f"running: {label}")

    def tick(self, steps: int) -> None:
        if not self._console.is_interactive or self.elapsed - self._drawn < _SECONDS_BETWEEN_DRAWS:
            return
        self._drawn = self.elapsed
        stage = f"step {steps}" if steps else "starting"
        status = f"{self._drawn:.0f}/{self._budget:.0f} s  best {self._findings.speedup.value:.2f}x  {stage}"
        status = f"{status}: {self._label}"[: self._console.width - _BAR - 1]
        with contextlib.suppress(OSError):
            self._bar.start()
            self._console.show_cursor()  # or a killed tuner would leave it hidden
            self._bar.update(self._task, completed=self._drawn, description=status, refresh=True)

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._console.out(f"[{self.elapsed:4.0f} s] {text}", highlight=False)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._bar.live.stop()
