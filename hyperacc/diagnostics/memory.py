"""Memory snapshots for https://pytorch.org/memory_viz, every so many steps and on out-of-memory."""

from __future__ import annotations

import collections
import contextlib
import functools
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from hyperacc import diagnostics
from hyperacc.compat.torch import module_calls
from hyperacc.compat.torch.profiler import (
    allocator_snapshot,
    is_profiling,
    observe_out_of_memory,
    record_allocations,
)
from hyperacc.diagnostics import folders, timeline
from hyperacc.diagnostics.instrument import Instrument
from hyperacc.diagnostics.profiler import TIMELINE, Profiler
from hyperacc.runtime import ranks
from hyperacc.runtime.log import logger

_SIGNS = ("DefaultCPUAllocator", "out of memory")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)


@functools.cache
def _observe(kind: str) -> None:
    """The allocator calls this before it raises, while everything is still allocated. It has no undo."""

    def observer(*_: int) -> None:
        if diagnostics.loop:
            diagnostics.loop.failed(MemoryError())

    observe_out_of_memory(kind, observer)


class Snapshots(Instrument):
    """For devices with a caching allocator, which keeps the history itself."""

    name = "memory snapshots"

    def start(self) -> None:
        self._folder = folders.make(self.options, folders.SNAPSHOTS)
        self._entries = self.options["profiling.memory_max_entries"]
        # Periodic snapshots must not push out those of a failure.
        self._files: dict[str, collections.deque[Path]] = {
            "": collections.deque(),
            "_exit": collections.deque(),
        }
        self._failed_in: int | None = None
        self.watch_uncaught_errors()
        self._record()

    def _record(self) -> None:
        kind = self.loop.device.type
        record_allocations(kind, self._entries)
        self.edits.on_undo(lambda: record_allocations(kind, 0))
        _observe(kind)

    def _take(self, error: BaseException | None) -> dict[str, Any]:
        return allocator_snapshot(self.loop.device.type)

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
                (oldest := files.popleft()).unlink()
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

        self._profile: Any = None
        self.edits.on_undo(self._stop_profile)
        self.loop.end_steps_outside_optimizer(self.edits)
        # There is no observer either, and the program may catch the error.
        module_calls.intercept(self.edits, call)

    def _profiler(self) -> Profiler | None:
        return next((found for found in self.loop.instruments if isinstance(found, Profiler)), None)

    def step_begins(self) -> None:
        if self.loop.device.type != "cpu":  # the model was first seen on its way to a device
            return self.edits.undo()
        tracing = getattr(self._profiler(), "tracer", None) or is_profiling()
        if self._is_due(self.loop.step + 1) and not tracing:
            cpu = [torch.profiler.ProfilerActivity.CPU]
            self._profile = torch.profiler.profile(activities=cpu, **TIMELINE)  # type: ignore[arg-type]
            self._profile.start()
            self.loop.distorted = True

    def _stop_profile(self) -> Any:
        profile, self._profile = self._profile, None
        if profile is not None:
            profile.stop()
        return profile

    def _take(self, error: BaseException | None) -> dict[str, Any]:
        if error is None:
            profile = self._stop_profile() or getattr(self._profiler(), "finished", None)
            with contextlib.suppress(Exception):  # torch's converter gives up on some steps
                if profile is not None:
                    return timeline.of_profile(profile, self._entries)
        return timeline.of_live_tensors(self.loop.state(), error, self._entries)
