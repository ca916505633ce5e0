"""Times the pauses of Python's cycle collector."""

from __future__ import annotations

import gc
from collections.abc import Callable
from time import perf_counter

from hyperacc.runtime.edits import Edits


def time_collections(edits: Edits, collected: Callable[[float], None]) -> None:
    """Call `collected(seconds)` after each collection, until `edits` is undone."""
    started = perf_counter()

    def watch(phase: str, info: dict[str, int]) -> None:
        nonlocal started
        if phase == "start":
            started = perf_counter()
        else:
            collected(perf_counter() - started)

    edits.append(gc.callbacks, watch)
