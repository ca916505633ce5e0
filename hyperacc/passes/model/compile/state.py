"""Where a thread is among the regions, and what is known of each. A recomputation repeats its forward."""

from __future__ import annotations

import collections
import enum
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from hyperacc.compat.torch import checkpoint
from hyperacc.runtime.edits import Shared
from hyperacc.runtime.log import fallbacks

Call = Callable[..., Any]


class Place(enum.Enum):
    #: In no call of the model.
    OUTSIDE = enum.auto()
    #: In eager code, whose calls may be compiled.
    BETWEEN = enum.auto()
    #: In eager code that stays so, whatever it calls.
    EAGER = enum.auto()
    COMPILED = enum.auto()


@dataclass(eq=False)
class Region:
    """One method of equal modules, in training or in evaluation."""

    label: str
    compiled: Call
    note: Callable[[str], None]
    #: Where its calls run. Falling back changes this for good.
    place: Place = Place.COMPILED
    #: How often each function has been compiled for each module, by its id.
    compilations: collections.Counter[Hashable] = field(default_factory=collections.Counter)
    #: Its compiled graphs with static shapes, by their fingerprints.
    graphs: dict[Hashable, Call] = field(default_factory=dict)
    #: Tells, before the next call, whether the caller has written into an input of the last one.
    was_written_to: Callable[[], bool] | None = None

    def fall_back(self, place: Place, cause: str) -> None:
        """With `Place.BETWEEN`, the modules within it may still be compiled."""
        if self.place is Place.COMPILED:
            self.place = place
            message = f"{self.label} runs eagerly, because {cause}"
            self.note(message)
            fallbacks.warn("compile", message)


@dataclass(eq=False)
class _Link:
    """The tape of decisions is linked forwards, so it lives only from the oldest recomputation on."""

    decision: Any = None
    following: _Link | None = None


class _Thread(threading.local):
    place = Place.OUTSIDE
    #: In a compiled call: its region, its module's id, and whether a compiled graph has run.
    region: Region | None = None
    module = 0
    has_run_graph = False
    is_recomputing = False

    def __init__(self) -> None:
        self.latest = _Link()


thread = _Thread()


def stays_eager() -> bool:
    return thread.place is Place.EAGER


def decided(decide: Callable[[], Any]) -> Any:
    """A recomputation reads the decision from the tape, because the region may have fallen back since."""
    if thread.latest.following is None or not thread.is_recomputing:
        decision = decide()
        thread.latest.following = _Link(decision)
    thread.latest = thread.latest.following
    return thread.latest.decision


def _bind(function: Call) -> Call:
    # Where torch runs a checkpoint eagerly inside a compiled call, it compiles nothing within.
    place, start = Place.EAGER if thread.place is Place.COMPILED else thread.place, thread.latest

    def recompute(*args: Any, **kwargs: Any) -> Any:
        before = thread.place, thread.latest, thread.is_recomputing
        thread.place, thread.latest, thread.is_recomputing = place, start, True
        try:
            return function(*args, **kwargs)
        finally:
            thread.place, thread.latest, thread.is_recomputing = before

    return recompute


recomputation = Shared(lambda edits: checkpoint.bind_recomputation(edits, _bind))
