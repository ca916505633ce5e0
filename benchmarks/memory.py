"""Peak tensor memory of a llama step, weights and optimizer state included: `python -m benchmarks.memory`."""

from __future__ import annotations

import itertools
from typing import Any

import torch

import hyperacc
from benchmarks.workloads import WORKLOADS

CONTENDERS: dict[str, dict[str, Any]] = {
    "stock": {"all": False},
    "default set": {},
    "with linear_cross_entropy": {"linear_cross_entropy": True},
}


def peak(options: dict[str, Any]) -> int:
    """Adds up the allocator's events over a whole run, of which the third step is measured."""
    workload = WORKLOADS["llama"]
    with torch.profiler.profile(profile_memory=True) as profile:
        model, batch = hyperacc.optimize(workload.model(), **options, log_level="WARNING"), workload.batch()
        optimizer = hyperacc.optimize(torch.optim.AdamW(model.parameters()), **options, log_level="WARNING")
        for step in range(3):
            with torch.profiler.record_function(f"step {step}"):
                loss = workload.loss(model, *batch)
                optimizer.zero_grad()  # after forward, as Lightning does
                loss.backward()
                optimizer.step()
    hyperacc.undo()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    start = next(event.start_ns() for event in events if event.name() == "step 2")
    changes = [event for event in events if event.name() == "[memory]"]
    totals = itertools.accumulate(event.nbytes() for event in changes)
    return max(total for event, total in zip(changes, totals, strict=True) if event.start_ns() >= start)


def main() -> None:
    peaks = {name: peak(options) for name, options in CONTENDERS.items()}
    print("| Contender | Peak tensor memory, MB | Against stock |\n|---|---|---|")
    for name, size in peaks.items():
        print(f"| {name} | {size / 2**20:.0f} | {size / peaks['stock'] - 1:+.0%} |")


if __name__ == "__main__":
    main()
