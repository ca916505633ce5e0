"""Peak tensor memory, from torch's allocator."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import hyperacc
from hyperacc.compat.torch.profiler import raw_events
from hyperacc.hardware import devices
from hyperacc.tools.bench.workloads import WORKLOADS

_MEASURED = "measured"
_CONTENDERS: dict[str, dict[str, bool]] = {
    "stock": {"all": False},
    "default set": {},
    "with linear_cross_entropy": {"linear_cross_entropy": True},
}


def peak(device: str, work: Callable[[], object], prepare: Callable[[], object] = lambda: None) -> int:
    """The most bytes that are held during `work`, of those that it and `prepare` allocate."""
    adapter = devices.adapter(device)
    if not adapter.is_host:
        before = adapter.runtime.memory_allocated()
        prepare()
        adapter.runtime.reset_peak_memory_stats()
        work()
        return adapter.peak_bytes() - before
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        prepare()
        with torch.profiler.record_function(_MEASURED):
            work()
    events = sorted(raw_events(profile), key=lambda event: event.start_ns())
    start = next(event.start_ns() for event in events if event.name() == _MEASURED)
    changes = [event for event in events if event.name() == "[memory]"]
    totals = zip(changes, itertools.accumulate(event.nbytes() for event in changes), strict=True)
    return max((total for event, total in totals if event.start_ns() >= start), default=0)


def _third_step(device: str, options: dict[str, Any]) -> int:
    workload, options = WORKLOADS["llama"], options | {"log_level": "WARNING", "compile": False}

    def train() -> Iterator[None]:
        model = hyperacc.optimize(workload.model().to(device), **options)
        optimizer = hyperacc.optimize(torch.optim.AdamW(model.parameters()), **options)
        batch = [tensor.to(device) for tensor in workload.batch()]
        while True:
            loss = workload.loss(model, *batch)
            optimizer.zero_grad()  # after forward, as Lightning does
            loss.backward()
            optimizer.step()
            yield

    steps = train()
    try:
        return peak(device, lambda: next(steps), lambda: list(itertools.islice(steps, 2)))
    finally:
        hyperacc.undo()


def measure(device: str) -> Iterator[dict[str, Any]]:
    """A llama step, with its weights and optimizer state."""
    peaks = {name: _third_step(device, options) for name, options in _CONTENDERS.items()}
    for name, size in peaks.items():
        yield {"contender": name, "peak_bytes": size, "against_stock": size / peaks["stock"]}
