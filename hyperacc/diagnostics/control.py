"""Prepares the process for the diagnostics, and starts them. Importing this does not import torch."""

from __future__ import annotations

import atexit
import contextlib
import importlib.metadata
import os
import re
import sys
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from hyperacc import compat
from hyperacc.diagnostics import folders
from hyperacc.errors import ConfigError
from hyperacc.hardware import hccl
from hyperacc.options import Options
from hyperacc.options.sections import recorder_entries
from hyperacc.outcomes import Report
from hyperacc.passes import Job
from hyperacc.passes.host import collectives
from hyperacc.runtime import ranks
from hyperacc.runtime.edits import Edits, Shared
from hyperacc.runtime.imports import when_imported
from hyperacc.runtime.log import logger

if TYPE_CHECKING:
    from torch import nn

    from hyperacc.diagnostics.training_loop import Instrument, Loop

_PROFILE, _SNAPSHOT = "profiling.enable_profiling", "profiling.enable_memory_snapshot"
_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_FORMER_NAMES = {
    "TORCH_FR_BUFFER_SIZE": "TORCH_NCCL_TRACE_BUFFER_SIZE",
    "TORCH_FR_DUMP_TEMP_FILE": "TORCH_NCCL_DEBUG_INFO_TEMP_FILE",
}
#: The timeouts that a group has been given in time.
_timed: set[int | None] = set()
#: What has changed the process since `prepare`, whether or not its engine has started.
_prepared: list[Diagnostics] = []


def _watch_loop(edits: Edits) -> Loop:
    from hyperacc.diagnostics.training_loop import Loop

    return Loop(edits)


#: The process has one loop, however many entry points watch it.
_shared_loop = Shared(_watch_loop)


def as_pause(kind: str) -> Callable[..., Any]:
    """For `Edits.wrap`: the call's time is validation's or a checkpoint's, and belongs to no step."""

    def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        loop = _shared_loop.installed
        with loop.pausing(kind) if loop else contextlib.nullcontext():
            return original(*args, **kwargs)

    return around


@atexit.register
def undo() -> None:
    for prepared in _prepared[::-1]:
        prepared.close()


class Diagnostics:
    """The instruments of one set of options. One that another entry point has started is left to it."""

    def __init__(self, options: Options) -> None:
        self._options, self._records = options, recorder_entries(options.values) > 0
        #: Undone before the passes are.
        self.edits = Edits()
        self._joined: Loop | None = None
        #: Those that have stopped stay here, so that they are not started again.
        self._started: list[type[Instrument]] = []

    @property
    def loop(self) -> Loop | None:
        """Where a framework tells its events. None while no entry point has a diagnostic running."""
        return _shared_loop.installed

    def prepare(self) -> None:
        """Refuse unwritable folders, and set what a process group reads when it is made."""
        options = self._options
        if self in _prepared or not options.active:
            return
        for key, switch in ((folders.TRACES, _PROFILE), (folders.SNAPSHOTS, _SNAPSHOT)):
            if options[switch]:
                folders.make(options, key)
        dumps = folders.make(options, folders.DUMPS) if self._records else None
        self.edits.append(_prepared, self)

        def set_variables(_: object = None) -> None:
            collectives.preset(options, self.edits)
            if dumps:
                _set_recorder_variables(options, dumps, self.edits)

        set_variables()
        if "torch_npu" not in sys.modules:  # only it knows the product for certain
            self.edits.on_undo(when_imported("torch_npu", set_variables))
        if self._records or options["comm.init_timeout_seconds"]:
            _watch_group_creation(options, self.start_flight_recorder, self.edits)

    def start_flight_recorder(self) -> None:
        """It starts before the others, because it has to see hangs before the first step too."""
        if self._records:
            from hyperacc.diagnostics.flight_recorder import FlightRecorder

            self._start(FlightRecorder(self._options, self._join_loop()))

    def begin(
        self,
        job: Job,
        report: Report,
        model: nn.Module | None = None,
        *,
        step: int | None = None,
        guessed: bool = False,
    ) -> None:
        """Training is about to start, after `step` earlier steps. Later calls only add what they know."""
        options = self._options
        if not (options.diagnoses or (options.active and options["step_times"])):
            return
        self._check_ranks(job)
        loop = self._join_loop()
        if step is not None:
            loop.step = step
        if job.device and (not guessed or options[_PROFILE] or options[_SNAPSHOT]):
            loop.meet(job.device, model)
        self.start_flight_recorder()
        # In this order: snapshots may use the profiler's trace, and the timer leaves out the time of both.
        if options["comm.train_timeout_seconds"]:
            from hyperacc.diagnostics.flight_recorder import CollectiveTimeout

            self._start(CollectiveTimeout(options, loop))
        if options[_PROFILE]:
            from hyperacc.diagnostics.profiler import Profiler

            self._start(Profiler(options, loop))
        if options[_SNAPSHOT]:
            from hyperacc.diagnostics.memory import CpuSnapshots, Snapshots

            self._start(CpuSnapshots(options, loop) if loop.device.is_host else Snapshots(options, loop))
        if options["step_times"] or options["log_metrics"]:
            from hyperacc.diagnostics.steptimes import StepTimes

            self._start(StepTimes(options, loop, report, job))
            if not loop.device.is_host:
                from hyperacc.diagnostics.synchronisations import Synchronisations

                self._start(Synchronisations(options, loop, report))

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

    def _join_loop(self) -> Loop:
        if self._joined is None:
            self._joined = _shared_loop.acquire(self.edits)
        return self._joined

    def _start(self, instrument: Instrument) -> None:
        kind, loop = type(instrument), instrument.loop
        if kind in self._started or kind in map(type, loop.instruments):
            return
        self.edits.append(self._started, kind)
        if reason := compat.missing(kind.name):
            logger.warning("[%s] Not started, because %s", kind.name, reason)
        else:
            self.edits.on_undo(instrument.edits.undo)
            loop.add(instrument)

    def close(self) -> None:
        self.edits.undo()
        self._joined = None


def _torch_version() -> tuple[int, ...]:
    try:
        return tuple(map(int, re.findall(r"\d+", importlib.metadata.version("torch"))[:2]))
    except importlib.metadata.PackageNotFoundError:
        return ()


def _recorder_variables(entries: str, prefix: str) -> dict[str, str]:
    wanted = {"TORCH_NCCL_DUMP_ON_TIMEOUT": "1", "TORCH_NCCL_ENABLE_MONITORING": "1", _ERROR_HANDLING: "3"}
    for (name, former), value in zip(_FORMER_NAMES.items(), (entries, prefix), strict=True):
        # Either spelling of the user's wins. A torch that knows both warns when both are set.
        if not (os.environ.get(name) or os.environ.get(former)):
            wanted[name] = value
            if _torch_version() < (2, 9):
                wanted[former] = value
    if hccl.is_present():
        handling = os.environ.get("HCCL_ASYNC_ERROR_HANDLING") or "1"
        wanted |= {
            "TORCH_HCCL_TRACE_BUFFER_SIZE": entries,
            "TORCH_HCCL_DEBUG_INFO_TEMP_FILE": prefix,
            "TORCH_HCCL_DUMP_ON_TIMEOUT": "1",
            "TORCH_HCCL_ENABLE_MONITORING": "1",
            "HCCL_ASYNC_ERROR_HANDLING": handling,
            "TORCH_HCCL_ASYNC_ERROR_HANDLING": handling,
        }
    return wanted


def _set_recorder_variables(options: Options, folder: Path, edits: Edits) -> None:
    # torchrun sets 1 where the user has set nothing, and with 1 NCCL aborts before it has dumped.
    # https://github.com/pytorch/pytorch/issues/121055
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get(_ERROR_HANDLING) == "1":
        edits.set_variable(_ERROR_HANDLING, "3")
    prefix = str(folder / options["comm.save_traces_file_prefix"])
    variables = _recorder_variables(str(recorder_entries(options.values)), prefix)
    late = collectives.set_before_group(variables, edits)
    if late and ranks.current().rank == 0:
        logger.warning(
            "[flight recorder] Too late for the library's own dumps and for trace_buf_size, because the "
            "process group exists. hyperacc still dumps what torch records by default. Create its callback "
            "or plugin before the group, or start the job with `hyperacc run`."
        )


def _watch_group_creation(options: Options, created: Callable[[], None], edits: Edits) -> None:
    """Give the default group its timeout, and call `created` once it exists."""
    seconds = options["comm.init_timeout_seconds"]

    def init_process_group(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if seconds and len(args) > 2:
            args = (*args[:2], timedelta(seconds=seconds), *args[3:])
        elif seconds:
            kwargs["timeout"] = timedelta(seconds=seconds)
        result = original(*args, **kwargs)
        _timed.add(seconds)
        created()
        return result

    def hook(torch: ModuleType) -> None:
        if torch.distributed.is_available():
            edits.wrap(torch.distributed, "init_process_group", init_process_group)

    if not ranks.has_group():
        edits.on_undo(when_imported("torch", hook))
    elif seconds and seconds not in _timed and ranks.current().rank == 0:
        logger.warning("Too late for comm.init_timeout_seconds, because the process group exists.")
