"""Memory snapshots for https://pytorch.org/memory_viz, every so many steps and on out-of-memory."""

from __future__ import annotations

import contextlib
import functools
import gc
import pickle
import re
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from hyperacc.compat.torch import module_calls
from hyperacc.compat.torch.profiler import (
    allocator_snapshot,
    is_profiling,
    observe_out_of_memory,
    profile_as_snapshot,
    record_allocations,
)
from hyperacc.diagnostics import folders
from hyperacc.diagnostics.profiler import TIMELINE, Profiler
from hyperacc.diagnostics.training_loop import Instrument, Loop
from hyperacc.hardware.devices import is_out_of_memory
from hyperacc.runtime import ranks
from hyperacc.runtime.log import logger

Frames = list[dict[str, Any]]

#: The loop to tell when a device's allocator runs out, while snapshots are on.
_observed: list[Loop] = []


@functools.cache
def _observe(kind: str) -> None:
    """The allocator calls this before it raises, while everything is still allocated. It has no undo."""

    def observer(*_: int) -> None:
        for loop in _observed:
            loop.failed(MemoryError())

    observe_out_of_memory(kind, observer)


class Snapshots(Instrument):
    """For devices with a caching allocator, which keeps the history itself."""

    name = "memory snapshots"

    def start(self) -> None:
        self._folder = folders.make(self.options, folders.SNAPSHOTS)
        self._entries = self.options["profiling.memory_max_entries"]
        # By the folder's suffix, so that periodic snapshots do not push out those of a failure.
        self._files: dict[str, list[Path]] = {"": [], "_exit": []}
        self._failed_in: int | None = None
        self.watch_uncaught_errors()
        self._record()

    def _record(self) -> None:
        kind = self.loop.device.kind
        record_allocations(kind, self._entries)
        self.edits.on_undo(lambda: record_allocations(kind, 0))
        self.edits.append(_observed, self.loop)
        _observe(kind)

    def _take(self, error: BaseException | None) -> dict[str, Any]:
        return allocator_snapshot(self.loop.device.kind)

    def _is_due(self, step: int) -> bool:
        return step % self.options["profiling.profile_freq"] == 0

    def step_ended(self) -> None:
        if self._is_due(self.loop.step):
            self._save(self.loop.step, "", None)

    def failed(self, error: BaseException) -> None:
        # Once a step: the first sight of a failure is the one closest to it.
        if is_out_of_memory(error) and self._failed_in != self.loop.step:
            self._failed_in = self.loop.step
            if path := self._save(self.loop.step + 1, "_exit", error):
                logger.warning("Out of memory. Open %s at https://pytorch.org/memory_viz", path)

    def _save(self, step: int, suffix: str, error: BaseException | None) -> Path | None:
        name = f"rank{ranks.current().rank}_memory_snapshot.pickle"
        path, snapshot = self._folder / f"iteration_{step}{suffix}" / name, self._take(error)
        if not folders.save(path, lambda file: file.write_bytes(pickle.dumps(snapshot))):
            return None
        files = self._files[suffix]
        files.append(path)
        if len(files) > self.options["profiling.memory_snapshots_kept"]:
            with contextlib.suppress(OSError):  # other ranks' files may still be in the folder
                (oldest := files.pop(0)).unlink()
                oldest.parent.rmdir()
        return path


class CpuSnapshots(Snapshots):
    """The CPU's allocator keeps no history, so the profiler records the tensors of each step that is due."""

    def _record(self) -> None:
        def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            except (RuntimeError, MemoryError) as error:
                self.loop.tell("failed", error, only=self)
                raise

        self._profile: torch.profiler.profile | None = None
        self.edits.on_undo(self._stop_profile)
        self.loop.end_steps_outside_optimizer(self)
        # There is no observer either, and the program may catch the error.
        module_calls.intercept(self.edits, call)

    def _profiler(self) -> Profiler | None:
        return next((found for found in self.loop.instruments if isinstance(found, Profiler)), None)

    def step_begins(self) -> None:
        if not self.loop.device.is_host:  # the model was first seen on its way to a device
            self.edits.undo()
            return
        tracing = getattr(self._profiler(), "tracer", None) or is_profiling()
        if self._is_due(self.loop.step + 1) and not tracing:
            cpu = [torch.profiler.ProfilerActivity.CPU]
            self._profile = torch.profiler.profile(activities=cpu, **TIMELINE)  # type: ignore[arg-type]
            self._profile.start()
            self.loop.distorted = True

    def _stop_profile(self) -> torch.profiler.profile | None:
        profile, self._profile = self._profile, None
        if profile is not None:
            profile.stop()
        return profile

    def _take(self, error: BaseException | None) -> dict[str, Any]:
        if error is None:
            profile = self._stop_profile() or getattr(self._profiler(), "finished", None)
            with contextlib.suppress(Exception):  # torch's converter gives up on some steps
                if profile is not None:
                    return _profiled_tensors(profile, self._entries)
        return _live_tensors(self.loop.state(), error, self._entries)


def _snapshot(tensors: Iterable[tuple[int, int, Frames]], trace: list[Any], covers: str) -> dict[str, Any]:
    """Tensors on the CPU in a snapshot's format. Each is a segment of its own, because there is no pool."""
    common = {"device": 0, "stream": 0, "segment_type": "large", "segment_pool_id": (0, 0)}
    segments = []
    for address, size, frames in tensors:
        block = {"address": address, "size": size, "requested_size": size, "state": "active_allocated"}
        sizes = dict.fromkeys(("total_size", "allocated_size", "active_size"), size)
        segments.append(common | sizes | {"address": address, "blocks": [block | {"frames": frames}]})
    return {"segments": segments, "device_traces": [trace], "hyperacc": {"covers": covers}}


def _profiled_tensors(profile: torch.profiler.profile, entries: int) -> dict[str, Any]:
    """The tensors that the profiled steps made, used or freed, with their stacks."""
    converted, alive = profile_as_snapshot(profile), []
    cpu = len(converted["device_traces"]) - 1
    # torch puts them all into one invented segment, with the gaps between them as free memory.
    for segment in (segment for segment in converted["segments"] if segment["device"] == cpu):
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                alive.append((address, block["size"], block["frames"]))
            address += block["size"]
    return _snapshot(alive, converted["device_traces"][cpu][-entries:], "tensors of the profiled steps")


def _live_tensors(known: list[Any], error: BaseException | None, entries: int) -> dict[str, Any]:
    """The tensors that Python can reach now. `known` adds those that the program's `gc.freeze` hides."""
    found: dict[int, tuple[int, int, Frames]] = {}
    for tensor in (*known, *gc.get_objects()):
        plain = type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter
        if plain and tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested:
            try:
                address, size = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
            except RuntimeError:  # a wrapper without storage, as under vmap
                continue
            label = f"{type(tensor).__name__} {tensor.dtype} {list(tensor.shape)}"
            if size:
                found.setdefault(address, (address, size, [{"filename": "live", "line": 0, "name": label}]))
    tensors = sorted(found.values(), key=lambda tensor: tensor[1], reverse=True)[: max(1, entries - 1)]
    trace = [{"action": "alloc", "addr": a, "size": n, "stream": 0, "frames": f} for a, n, f in tensors]
    if error is not None:
        asked = re.search(r"allocate (\d+) bytes", str(error))
        stack = traceback.extract_tb(error.__traceback__)[::-1]
        frames = [{"filename": frame.filename, "line": frame.lineno, "name": frame.name} for frame in stack]
        size = int(asked[1]) if asked else 0
        trace.append({"action": "oom", "size": size, "device_free": 0, "stream": 0, "frames": frames})
    return _snapshot(tensors, trace[-entries:], "tensors that Python could reach, largest first")
