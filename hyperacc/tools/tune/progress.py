"""Shows what the search is doing: a status line on a terminal, and a line for each event elsewhere."""

from __future__ import annotations

import contextlib
import shutil
import time
from typing import TextIO

from hyperacc.tools.tune.findings import Findings, Row
from hyperacc.tools.tune.results import Result
from hyperacc.tools.tune.summary import describe_stock

_BAR = 20


class Progress:
    def __init__(self, findings: Findings, budget: float, stream: TextIO) -> None:
        self._findings, self._budget, self._stream = findings, budget, stream
        self._terminal = stream.isatty()
        self._started = time.monotonic()
        self._drawn = 0.0
        self._label = ""

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def begin(self, label: str) -> None:
        self._label = label
        if not self._terminal:
            self._line(f"running: {label}")

    def tick(self, steps: int) -> None:
        if not self._terminal or self.elapsed - self._drawn < 0.2:
            return
        self._drawn = self.elapsed
        bar = "#" * min(_BAR, int(_BAR * self._drawn / self._budget))
        status = (
            f"[{bar:.<{_BAR}}] {self._drawn:.0f}/{self._budget:.0f} s  "
            f"best {self._findings.speedup.value:.2f}x  "
            f"{f'step {steps}' if steps else 'starting'}: {self._label}"
        )
        self._write(status[: shutil.get_terminal_size().columns - 1])

    def surveyed(self, stock: Result) -> None:
        self._line(describe_stock(stock))

    def say(self, row: Row) -> None:
        self._line(f"{row.name}: {row.verdict}" + (f", {row.speedup}" if row.speedup else ""))

    def close(self) -> None:
        self._write("")

    def _line(self, text: str) -> None:
        self._write(f"[{self.elapsed:4.0f} s] {text}\n")

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a terminal that has gone must not cost the result
            self._stream.write("\r\033[K" * self._terminal + text)
            self._stream.flush()
