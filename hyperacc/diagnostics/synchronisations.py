"""Names the lines at which a step makes the host wait for the device. It watches one early step."""

from __future__ import annotations

import collections
import inspect
import re
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from hyperacc.diagnostics.training_loop import Instrument, Loop
from hyperacc.options import Options
from hyperacc.outcomes import Report
from hyperacc.runtime import ranks
from hyperacc.runtime.edits import Edits
from hyperacc.runtime.log import logger

#: Earlier steps compile, and verify kernels.
_WATCHED_STEP = 5
_MOST_LINES = 10
_WARNING = re.compile("called a synchronizing")
_PLUMBING = (f"{Path(torch.__file__).parent}/", warnings.__file__, __file__, inspect.getfile(Edits))


def _caller() -> str:
    frame = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(_PLUMBING)][-1]
    return f"{frame.filename}:{frame.lineno}"


class Synchronisations(Instrument):
    name = "step_times"

    def __init__(self, options: Options, loop: Loop, report: Report) -> None:
        super().__init__(options, loop)
        self._report, self._steps = report, 0
        self._lines: collections.Counter[str] = collections.Counter()

    def step_ended(self) -> None:
        self._steps += 1
        if self._steps == _WATCHED_STEP - 1 and self.loop.device.warn_of_synchronisations(self.edits):
            self._catch_warnings()
        elif self._steps >= _WATCHED_STEP - 1:
            self.edits.undo()
            self._tell()

    def _catch_warnings(self) -> None:
        def show(stock: Callable[..., None], message: object, /, *args: Any, **kwargs: Any) -> None:
            if not _WARNING.match(str(message)):
                stock(message, *args, **kwargs)
            elif not self.loop.paused:
                self._lines[_caller()] += 1

        warnings.filterwarnings("always", _WARNING.pattern)
        ours = warnings.filters[0]
        self.edits.on_undo(lambda: ours in warnings.filters and warnings.filters.remove(ours))  # type: ignore[attr-defined]
        self.edits.wrap(warnings, "showwarning", show)

    def _tell(self) -> None:
        found = self._lines.most_common(_MOST_LINES)
        self._report.synchronisations = [{"line": line, "count": count} for line, count in found]
        if found and ranks.current().rank == 0:
            others = f", and at {len(found) - 1} more lines that the report has" if found[1:] else ""
            logger.info("In each step, the host waits for the device at %s%s.", found[0][0], others)
