"""The allocators' history, and the profilers' state."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from hyperacc.compat import Private

_OBSERVERS = {
    "cuda": Private("torch._C", "_cuda_attach_out_of_memory_observer"),
    "npu": Private("torch_npu", "_C._npu_attach_out_of_memory_observer"),
}
# Other devices' `memory` modules copy these two names.
Private("torch.cuda.memory", "_record_memory_history", "memory snapshots")
Private("torch.cuda.memory", "_snapshot", "memory snapshots")
_TO_SNAPSHOT = Private("torch.cuda._memory_viz", "_profile_to_snapshot")
_START = Private("torch.autograd.profiler", "_enable_profiler")
Private("torch.autograd.profiler", "profile.kineto_results")
_COSTS = "operator costs"
_PREPARE = Private("torch.autograd.profiler", "_prepare_profiler", _COSTS)
_STATE = Private("torch._C._profiler", "ProfilerState", _COSTS)
_EXPERIMENTAL = Private("torch._C._profiler", "_ExperimentalConfig", _COSTS)
_START_LEGACY = Private("torch.autograd.profiler_legacy", "_enable_profiler_legacy", _COSTS)
_STOP_LEGACY = Private("torch.autograd.profiler_legacy", "_disable_profiler_legacy", _COSTS)
_CONFIG = Private("torch._C._profiler", "ProfilerConfig", _COSTS)
_ACTIVE = Private("torch._C", "_autograd._profiler_type", _COSTS)
_KINDS = Private("torch._C._profiler", "ActiveProfilerType", _COSTS)
_REPORT = Private("torch.autograd", "_enable_record_function", _COSTS)
_CLEAR = Private("torch._C", "_autograd._clear_callbacks", _COSTS)

#: Where torch does not tell, it answers True, since a second profiler would end the first.
is_profiling = Private("torch.autograd", "_profiler_enabled", "profiler").get(lambda: True)


def record_allocations(kind: str, entries: int) -> None:
    """Has the device's allocator keep its last so many events. 0 stops that."""
    record = getattr(torch, kind).memory._record_memory_history
    if entries:
        record("all", stacks="python", max_entries=entries)
    else:
        record(None)


def allocator_snapshot(kind: str) -> dict[str, Any]:
    return getattr(torch, kind).memory._snapshot()  # torch_npu's `_dump_snapshot` may start a profiler


def observe_out_of_memory(kind: str, observer: Callable[..., None]) -> None:
    if kind in _OBSERVERS and (attach := _OBSERVERS[kind].get()):
        attach(observer)


def profile_as_snapshot(profile: Any) -> dict[str, Any]:
    return _TO_SNAPSHOT.require()(profile)


def raw_events(profile: torch.profiler.profile) -> list[Any]:
    """A finished profile's events as Kineto recorded them, with each allocation."""
    recording: Any = profile.profiler
    return recording.kineto_results.events()


def wrap_profiler_start(wrap: Callable[..., None], around: Callable[..., Any]) -> None:
    """Wrap the function with which torch's profilers begin to record."""
    if _START.exists:
        wrap(_START.owner(), _START.name, around)


def before_any_profiler(wrap: Callable[..., None], action: Callable[[], None]) -> None:
    """Call `action` before the program starts a profiler, of which a thread can have only one."""

    def start(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        action()
        return original(*args, **kwargs)

    for name in (_PREPARE, _START, _START_LEGACY):
        if name.exists:
            wrap(name.owner(), name.name, start)


def record_operators() -> None:
    """Starts the profiler from before Kineto, which is quick, prints nothing and leaves nothing behind."""
    flags = [False] * 5
    _START_LEGACY.require()(_CONFIG.require()(_STATE.require().CPU, *flags, _EXPERIMENTAL.require()()))


def is_recording_operators() -> bool:
    """True while this thread has that profiler, and not another."""
    return _ACTIVE.require()() == _KINDS.require().LEGACY


def stop_recording_operators() -> Iterator[tuple[str | None, int, float]]:
    """For each start and end: the name or None, a number that the two share, and the seconds."""
    threads = _STOP_LEGACY.require()()
    own: list[Any] = next(
        (events for events in threads if events and events[0].name() == "__start_profile"), []
    )
    return (
        (event.name() if kind == "push" else None, event.handle(), own[0].cpu_elapsed_us(event) / 1e6)
        for event in own
        if (kind := event.kind()) in ("push", "pop")
    )


def report_operators(enabled: bool) -> None:
    """Whether this thread tells profilers of its operators."""
    _REPORT.require()(enabled)


def drop_callbacks() -> None:
    """A profiler that was stopped inside backward leaves its callback, which would corrupt the next one."""
    _CLEAR.require()()
