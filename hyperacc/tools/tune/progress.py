"""Shows what the search is doing: a line for each event, and on a terminal a progress bar below them."""

from __future__ import annotations

import contextlib
import time
from typing import TextIO

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from hyperacc.tools.tune.findings import Findings

_SECONDS_BETWEEN_DRAWS = 0.2


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit here."""


class Progress:
    """Every write ignores OSError, because a terminal that has gone must not cost the result."""

    def __init__(self, findings: Findings, budget: float, stream: TextIO) -> None:
        self._findings, self._budget = findings, budget
        self._console = _Console(file=stream, force_terminal=stream.isatty())
        # Without a thread of its own, which would take time from the trials.
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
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
        line = Table.grid(padding=(0, 1))
        line.add_column(width=20)
        line.add_row(
            ProgressBar(self._budget, self._drawn),
            Text(f"{status}: {self._label}", no_wrap=True, overflow="ellipsis"),
        )
        with contextlib.suppress(OSError):
            self._live.start()
            self._console.show_cursor()  # or a killed tuner would leave it hidden
            self._live.update(line, refresh=True)

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._console.out(f"[{self.elapsed:4.0f} s] {text}", highlight=False)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._live.stop()
