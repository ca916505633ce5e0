"""What `compile` has learnt about a method of equal modules."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass

from hyperacc.runtime.log import fallbacks


class Runs(enum.Enum):
    """How a call runs."""

    COMPILED = enum.auto()
    #: Eagerly, but the modules that it calls may be compiled.
    EAGER_PARENT = enum.auto()
    #: Eagerly, with all that it calls.
    EAGER = enum.auto()


@dataclass(eq=False)
class CompiledMethod:
    """There is one for training and one for evaluation."""

    label: str
    note: Callable[[str], None]
    prefers_channels_last: bool
    #: Falling back changes this for good.
    runs: Runs = Runs.COMPILED
    #: Tells, before the next call, whether the caller has written into an input of the last one.
    was_written_to: Callable[[], bool] | None = None

    def fall_back(self, runs: Runs, cause: str) -> None:
        if self.runs is Runs.COMPILED:
            self.runs = runs
            message = f"{self.label} runs eagerly, because {cause}"
            self.note(message)
            fallbacks.warn("compile", message)
