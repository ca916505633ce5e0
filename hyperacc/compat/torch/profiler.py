"""The allocators' history, and the profilers' state."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from hyperacc.compat import find


def record_allocations(kind: str, entries: int) -> None:
    """Has the device's allocator keep its last so many events. 0 stops that."""
    record = getattr(torch, kind).memory._record_memory_history
    record("all", stacks="python", max_entries=entries) if entries else record(None)


def allocator_snapshot(kind: str) -> dict[str, Any]:
    return getattr(torch, kind).memory._snapshot()  # torch_npu's `_dump_snapshot` may start a profiler


def observe_out_of_memory(kind: str, observer: Callable[..., None]) -> None:
    extension = sys.modules["torch_npu" if kind == "npu" else "torch"]._C
    if attach := getattr(extension, f"_{kind}_attach_out_of_memory_observer", None):
        attach(observer)


def profile_as_snapshot(profile: Any) -> dict[str, Any]:
    return find("torch.cuda._memory_viz", "_profile_to_snapshot")(profile)


def is_profiling() -> bool:
    return getattr(torch.autograd, "_profiler_enabled", bool)()


def wrap_profiler_start(wrap: Callable[..., None], around: Callable[..., Any]) -> None:
    """Wrap the function with which torch's profilers begin to record."""
    if hasattr(torch.autograd.profiler, name := "_enable_profiler"):
        wrap(torch.autograd.profiler, name, around)
