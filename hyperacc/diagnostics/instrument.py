"""The shape that every diagnostic shares."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from hyperacc.options import Options
from hyperacc.runtime.edits import Edits

if TYPE_CHECKING:
    from hyperacc.diagnostics.training_loop import Loop


class Instrument(ABC):
    """Listens to the training loop. One that raises is stopped with a warning, and training goes on."""

    name: ClassVar[str]

    def __init__(self, options: Options, loop: Loop) -> None:
        self.options, self.loop = options, loop
        self.edits = Edits()

    @abstractmethod
    def start(self) -> None:
        """Record in `self.edits` what stopping takes."""

    def step_ended(self) -> None:  # noqa: B027
        """Step number `loop.step` has ended."""

    def step_begins(self) -> None:  # noqa: B027
        """Step number `loop.step + 1` is next. Every instrument has seen the end of the one before."""

    def failed(self, error: BaseException) -> None:  # noqa: B027
        """An exception is on its way up. The same one may be seen several times."""

    def watch_uncaught_errors(self) -> None:
        def uncaught(hook: Callable[..., Any], kind: Any, error: BaseException, traceback: Any) -> None:
            self.loop.tell("failed", error, only=self)
            hook(kind, error, traceback)

        self.edits.wrap(sys, "excepthook", uncaught)
