"""One recording with torch's profiler or with Ascend's, behind the same three calls."""

from __future__ import annotations

import importlib
import mmap
import multiprocessing
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from hyperacc.compat.torch_npu import npu_utilisation_metrics
from hyperacc.diagnostics import folders
from hyperacc.hardware.devices import Device
from hyperacc.options import Options
from hyperacc.runtime.log import logger


class Tracer:
    """Warms up from step `now`, and records the steps in `steps`. The trace numbers them alike."""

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
TRACERS = {"torch": Tracer, "torch_npu": AscendTracer}
