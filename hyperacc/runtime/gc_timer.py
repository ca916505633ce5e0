"""Times the pauses of Python's cycle collector."""

from __future__ import annotations

import gc
import operator
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, count, repeat
from time import perf_counter
from typing import Any

from hyperacc.runtime.edits import Edits

COLLECTIONS, SECONDS = "collections", "pause_seconds"


def time_collections(edits: Edits, totals: dict[str, Any]) -> None:
    """Add each collection to `totals[COLLECTIONS]` and its time to `totals[SECONDS]`, until undone.

    A Ctrl-C during a collection is raised in the next Python code that runs, and the collector drops what its
    callbacks raise. So this callback is put together from C functions, and does what this one would:

        def callback(phase, info):
            if phase == "start":
                began[0] = perf_counter()
            else:
                totals[COLLECTIONS] += 1
                totals[SECONDS] += perf_counter() - began[0]
    """
    began, now = [perf_counter()], iter(perf_counter, None)
    pauses = map(operator.sub, now, map(began.__getitem__, repeat(0)))
    seconds = accumulate(pauses, initial=totals.get(SECONDS, 0.0))
    figures = zip(count(totals.get(COLLECTIONS, 0)), seconds)
    starts = map(began.__setitem__, repeat(0), now)
    stops = map(totals.update, map(zip, repeat((COLLECTIONS, SECONDS)), figures))
    next(stops)  # writes the initial figures

    class Phases:
        start, stop = _advancing(starts), _advancing(stops)

    callback: Any = partial(getattr, Phases())  # `info` becomes the default of `getattr`
    edits.append(gc.callbacks, callback)


def _advancing(iterator: Iterator[None]) -> property:
    """A property that takes the iterator's next item whenever it is read."""
    return property(partial(next, iterator))
