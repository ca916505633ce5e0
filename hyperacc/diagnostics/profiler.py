"""Profiler traces, every so many steps or of one window, with torch's profiler or with Ascend's."""

from __future__ import annotations

import importlib
import math
import mmap
import multiprocessing
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from hyperacc.compat.torch.profiler import is_profiling
from hyperacc.compat.torch_npu import npu_utilisation_metrics
from hyperacc.diagnostics import folders
from hyperacc.diagnostics.training_loop import Instrument
from hyperacc.errors import summary
from hyperacc.hardware.devices import Device
from hyperacc.options import Options
from hyperacc.runtime import ranks
from hyperacc.runtime.log import logger

#: What a tensor timeline needs.
TIMELINE = {"record_shapes": True, "profile_memory": True, "with_stack": True}


class Tracer:
    """One recording with torch's profiler. It warms up from step `now`, and records those in `steps`."""

    def __init__(self, options: Options, device: Device, now: int, steps: range, path: Path) -> None:
        self.options, self.device, self.steps, self.path = options, device, steps, path
        self.now = now
        self.profile: Any = None
        self.saved = False
        #: False drops what has been recorded.
        self.wanted = True

    def start(self, forced: dict[str, bool]) -> None:
        keys = {"record_shapes": "record_shapes", "profile_memory": "with_memory", "with_stack": "with_stack"}
        flags = {flag: self.options[f"profiling.profile_{key}"] for flag, key in keys.items()}
        self.profile = self._build(flags | forced)
        self.profile.step_num, self.profile.current_action = self.now, self.profile.schedule(self.now)
        self.profile.start()

    def step(self) -> None:
        self.now += 1
        self.profile.step()

    def stop(self) -> None:
        """Also saves what a run that ends inside the window has recorded."""
        self.profile.stop()

    def _schedule(self, profiler: Any) -> Callable[[int], Any]:
        warmup, active = self.steps[0] - self.now, len(self.steps)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about a window without warm-up, which is the user's choice
            return profiler.schedule(skip_first=self.now, wait=0, warmup=warmup, active=active, repeat=1)

    def _build(self, flags: dict[str, bool]) -> Any:
        kinds = torch.profiler.ProfilerActivity
        on_device = getattr(kinds, self.device.kind.upper(), kinds.CPU)
        return torch.profiler.profile(
            activities={kinds.CPU, on_device},
            schedule=self._schedule(torch.profiler),
            on_trace_ready=self._export,
            **flags,  # type: ignore[arg-type]
        )

    def _export(self, profile: Any) -> None:
        wanted = rf'"cat":\s*"{self.device.trace_category}"'.encode()

        def write(partial: Path) -> None:
            profile.export_chrome_trace(str(partial))
            # The exporter does not report a full disk.
            with partial.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
                if not text[-64:].rstrip().endswith(b"}"):
                    raise OSError("the trace is cut short, as on a full disk")
                if not re.search(wanted, text):
                    self._warn_empty("Another profiler, or missing permissions for the device's, can do that")

        if self.wanted:
            self.saved = folders.save(self.path, write)

    def _warn_empty(self, hint: str) -> None:
        logger.warning("[profiler] The trace %s is empty: no work on %s. %s.", self.path, self.device, hint)


class AscendTracer(Tracer):
    """Writes a `*_ascend_pt` folder. torch_npu prints its errors and goes on, so only files show success."""

    def _build(self, flags: dict[str, bool]) -> Any:
        profiler = importlib.import_module("torch_npu").profiler
        self._parse = self.options["profiling.enable_online_parse"]
        if self._parse and multiprocessing.current_process().daemon:
            self._parse = False
            logger.warning("[profiler] A daemon process cannot parse its trace, so it is left raw.")
        self._worker = self.path.stem.removesuffix("_trace")
        self.path = self.path.parent
        self._earlier = set(self._outputs())
        self._handler = profiler.tensorboard_trace_handler(
            str(self.path), worker_name=self._worker, analyse_flag=self._parse
        )
        return profiler.profile(
            activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
            schedule=self._schedule(profiler),
            on_trace_ready=self._export,
            experimental_config=npu_utilisation_metrics(profiler),
            **flags,
        )

    def _outputs(self) -> list[Path]:
        return list(self.path.glob(f"{self._worker}_*_ascend_pt"))

    def _export(self, profile: Any) -> None:
        method = multiprocessing.get_start_method(allow_none=True)
        try:
            self._handler(profile)
        finally:
            multiprocessing.set_start_method(method, force=True)  # parsing forces it to fork

    def stop(self) -> None:
        super().stop()
        pattern = "ASCEND_PROFILER_OUTPUT/trace_view.json" if self._parse else "PROF_*/**/*"
        files = [file for folder in {*self._outputs()} - self._earlier for file in folder.glob(pattern)]
        self.saved = any(file.is_file() and file.stat().st_size > len("[]") for file in files)
        if not self.saved and self.wanted:
            self._warn_empty("See what torch_npu has printed, and check the disk")


#: By `Device.profiler_package`.
_TRACERS = {"torch": Tracer, "torch_npu": AscendTracer}


def next_window(options: Options, step: int) -> tuple[int, range]:
    """The first window that has not ended before `step`: where its warm-up starts, and its steps."""
    start, active = options["profiling.profile_step_start"], options["profiling.profiler_active"]
    if start:
        return start - 1, range(max(start, step), options["profiling.profile_step_end"] or start + active)
    every = options["profiling.profile_freq"]
    end = math.ceil(step / every) * every + 1
    return end - active - options["profiling.profiler_warmup"], range(max(end - active, step), end)


class Profiler(Instrument):
    name = "profiler"

    def start(self) -> None:
        self._folder = folders.make(self.options, folders.TRACES)
        self.tracer: Tracer | None = None
        #: The profile whose last step has just ended.
        self.finished: Any = None
        #: The steps of the latest window that was opened or given up. Neither is tried again.
        self._tried = range(0)
        self._reached = self._failed = False
        self.loop.end_steps_outside_optimizer(self)
        self.watch_uncaught_errors()
        self.edits.on_undo(self._close)

    def step_begins(self) -> None:
        self.finished, self._failed = None, False
        step, rank = self.loop.step + 1, ranks.current().rank
        warm_up, steps = next_window(self.options, step)
        chosen = any(wanted in (-1, rank) for wanted in self.options["profiling.profile_ranks"])
        self._reached |= not chosen
        if chosen and self.tracer is None and steps and step >= warm_up and step not in self._tried:
            self._tried = range(step, steps.stop)
            if is_profiling():
                logger.warning("[profiler] No trace of step %d: another profiler is running.", steps[-1])
            else:
                self._open(step, steps, rank)
        self.loop.distorted |= self.tracer is not None

    def _open(self, step: int, steps: range, rank: int) -> None:
        device = self.loop.device
        self._select(device)
        path = self._folder / f"iteration_{steps[-1]}" / f"rank{rank}_trace.json"
        tracer = _TRACERS[device.profiler_package](self.options, device, step, steps, path)
        # torch runs one profiler at a time, so on CPU the memory snapshots share this one.
        shared = device.is_host and self.options["profiling.enable_memory_snapshot"]
        try:
            tracer.start(TIMELINE if shared else {})
        except Exception as error:
            logger.warning("[profiler] No trace of step %d: %s", steps[-1], summary(error))
        else:
            self.tracer = tracer

    def _select(self, device: Device) -> None:
        """`.to(device)` does not make it the current one, which is the one that the profiler records."""
        if not device.is_host and device.index is not None:
            runtime = device.runtime
            before = runtime.current_device()
            runtime.set_device(device.index)
            if before != device.index:
                self.edits.on_undo(lambda: runtime.set_device(before))
                self.edits.on_undo(self._stop)

    def step_ended(self) -> None:
        if tracer := self.tracer:
            self._reached |= self.loop.step in tracer.steps
            tracer.step()
            if self.loop.step >= tracer.steps[-1]:
                self._stop()
                self.finished = tracer.profile

    def failed(self, error: BaseException) -> None:
        self._failed = True

    def _stop(self) -> None:
        tracer, self.tracer = self.tracer, None
        if tracer:
            # After the run's last step there is nothing to see, unless the run failed there.
            last = tracer.now if self._failed else tracer.now - 1
            tracer.wanted = last >= tracer.steps[0]
            tracer.stop()
            if tracer.saved:
                last = min(last, tracer.steps[-1])
                logger.info("[profiler] Steps %d to %d are in %s", tracer.steps[0], last, tracer.path)

    def _close(self) -> None:
        self._stop()
        if not (self._reached or self._failed):
            logger.warning("[profiler] The run ended after step %d, before any traced step.", self.loop.step)
