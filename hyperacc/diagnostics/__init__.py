"""Step times, flight recorder, memory snapshots and profiler. Importing this does not import torch."""

from __future__ import annotations

import atexit
import pkgutil
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hyperacc.diagnostics import folders, groups
from hyperacc.errors import ConfigError
from hyperacc.options import Options
from hyperacc.options.sections import recorder_entries
from hyperacc.passes import Job
from hyperacc.passes.host import collectives
from hyperacc.runtime.edits import Edits, Shared
from hyperacc.runtime.imports import when_imported

if TYPE_CHECKING:
    from hyperacc.diagnostics.training_loop import Loop

_PROFILE, _SNAPSHOT = "profiling.enable_profiling", "profiling.enable_memory_snapshot"

#: The process has one loop, however many entry points watch it. None while none does.
loop: Loop | None = None
#: What has changed the process since `prepare`, whether or not its engine has started.
_prepared: list[Diagnostics] = []


def _watch(edits: Edits) -> None:
    from hyperacc.diagnostics.training_loop import Loop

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


@atexit.register
def undo() -> None:
    for prepared in _prepared[::-1]:
        prepared.close()


class Diagnostics:
    """The instruments of one set of options. One that another entry point has started is left to it."""

    def __init__(self, options: Options) -> None:
        self._options, self._records = options, recorder_entries(options.values) > 0
        self._edits = Edits()
        self._started: set[str] = set()

    def prepare(self) -> None:
        """Refuse unwritable folders, and set what a process group reads when it is made."""
        options = self._options
        if self in _prepared or not options.active:
            return
        for key, switch in ((folders.TRACES, _PROFILE), (folders.SNAPSHOTS, _SNAPSHOT)):
            if options[switch]:
                folders.make(options, key)
        dumps = folders.make(options, folders.DUMPS) if self._records else None
        _prepared.append(self)
        self._edits.on_undo(lambda: _prepared.remove(self))

        def set_variables(_: object = None) -> None:
            collectives.preset(options, self._edits)
            if dumps:
                groups.set_recorder_variables(options, dumps, self._edits)

        set_variables()
        if "torch_npu" not in sys.modules:  # only it knows the product for certain
            self._edits.on_undo(when_imported("torch_npu", set_variables))
        if self._records or options["comm.init_timeout_seconds"]:
            groups.watch_creation(options, self.record, self._edits)

    def record(self) -> None:
        """Start the flight recorder, which has to see hangs before the first step too."""
        if self._records:
            self._start("recorder:Recorder")

    def begin(self, job: Job, model: Any = None, step: int | None = None, *, guessed: bool = False) -> None:
        """Training is about to start, after `step` earlier steps. Later calls only add what they know."""
        options = self._options
        if not (options.diagnoses or (options.active and options["step_times"])):
            return
        import torch

        self._check_ranks(job)
        watched = self._loop()
        if step is not None:
            watched.step = step
        if not guessed or options[_PROFILE] or options[_SNAPSHOT]:
            watched.meet(torch.device(str(job.device)), model)
        self.record()
        on_cpu = watched.device.type == "cpu"
        # In this order: snapshots may use the profiler's trace, and the timer leaves out the time of both.
        for name, wanted in {
            "recorder:CollectiveTimeout": options["comm.train_timeout_seconds"],
            "profiler:Profiler": options[_PROFILE],
            "memory:CpuSnapshots" if on_cpu else "memory:Snapshots": options[_SNAPSHOT],
            "steptimes:StepTimes": options["step_times"],
        }.items():
            if wanted:
                self._start(name)

    def check_window(self, last: Callable[[], float]) -> None:
        """Refuse a window that starts after the run's last step, for frameworks that know that step."""
        start = self._options["profiling.profile_step_start"]
        if self._options[_PROFILE] and start and 0 <= (total := last()) < start:
            raise ConfigError(
                f"profiling: profile_step_start is {start}, but the run has only {total} steps."
            )

    def _check_ranks(self, job: Job) -> None:
        key, size = "profiling.profile_ranks", job.ranks.world_size
        if self._options[_PROFILE] and (highest := max(self._options[key])) >= size:
            raise ConfigError(
                f"{self._options.sources[key]}: {key} names rank {highest}, but the job's ranks are 0 to "
                f"{size - 1}."
            )

    def _loop(self) -> Loop:
        if not self._started:
            self._started.add("loop")
            self._edits.on_undo(self._started.clear)
            _watching.acquire(self._edits)
        assert loop is not None
        return loop

    def _start(self, name: str) -> None:
        watched, kind = self._loop(), pkgutil.resolve_name(f"{__name__}.{name}")
        if name in self._started or any(type(running) is kind for running in watched.instruments):
            return
        self._started.add(name)
        instrument = kind(self._options, watched)
        watched.instruments.append(instrument)
        instrument.edits.on_undo(lambda: watched.instruments.remove(instrument))
        self._edits.on_undo(instrument.edits.undo)
        watched.tell("start", only=instrument)
        watched.tell("step_begins", only=instrument)

    def close(self) -> None:
        self._edits.undo()
