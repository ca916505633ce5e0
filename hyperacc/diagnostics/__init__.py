"""Step times, flight recorder, memory snapshots and profiler. Importing this does not import torch."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hyperacc.options import Options
from hyperacc.passes import Job
from hyperacc.patching import Edits, Shared

if TYPE_CHECKING:
    from hyperacc.diagnostics.loop import Loop

#: The process has one loop, however many entry points watch it. None while none does.
loop: Loop | None = None


def _watch(edits: Edits) -> None:
    from hyperacc.diagnostics.loop import Loop

    global loop
    loop = Loop()
    edits.on_undo(lambda: globals().update(loop=None))
    loop.install(edits)


_watching = Shared(_watch)


def as_pause(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For `Edits.wrap`: the call's time belongs to no step."""
    if (watched := loop) is None or watched.paused:
        return original(*args, **kwargs)
    watched.pause(True)
    try:
        return original(*args, **kwargs)
    finally:
        watched.pause(False)


def _wanted(options: Options) -> list[str]:
    asked = {
        "steptimes:StepTimes": options["step_times"] and options.active,
    }
    return [name for name, is_asked in asked.items() if is_asked]


class Diagnostics:
    """The instruments of one set of options. One that another entry point has started is left to it."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._edits = Edits()
        self._begun = False

    def begin(self, job: Job, model: Any = None, step: int = 0) -> None:
        """Training is about to start, after `step` earlier steps. Later calls only add what they know."""
        if not (wanted := _wanted(self._options)):
            return
        import torch

        first, self._begun = not self._begun, True
        if first:
            _watching.acquire(self._edits)
        assert loop is not None
        loop.meet(torch.device(job.device, job.index), model)
        if first:
            loop.claim_thread()
            loop.step = step or loop.step
            for name in wanted:
                self._start(pkgutil.resolve_name(f"{__name__}.{name}"), loop)

    def _start(self, kind: Any, loop: Loop) -> None:
        if any(type(running) is kind for running in loop.instruments):
            return
        instrument = kind(self._options, loop)
        loop.instruments.append(instrument)
        instrument.edits.on_undo(lambda: loop.instruments.remove(instrument))
        self._edits.on_undo(instrument.edits.undo)
        loop.tell("start", only=instrument)
        if instrument in loop.instruments:
            loop.tell("step_begins", only=instrument)

    def close(self) -> None:
        self._begun = False
        self._edits.undo()
