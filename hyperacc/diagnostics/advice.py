"""Advice from a job's own measurements. Each piece names a cost, and a remedy that is not yet in use."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from hyperacc.diagnostics.costs import MOSTLY, Costs
from hyperacc.hardware import limits, topology
from hyperacc.hardware.devices import Device
from hyperacc.options import Options
from hyperacc.outcomes import Outcome
from hyperacc.passes.dataloader.read_ahead import ASK_FOR_WORKERS

_MB = 1 << 20
#: A format counts as slower, or as faster, from this ratio on.
_CLEARLY = 1.5
#: Without checkpointing, the activations must fit this many times into what is free.
_HEADROOM = 2


@dataclass
class Evidence:
    #: The report's `steps`, without its advice.
    steps: dict[str, Any]
    options: Options
    features: dict[str, Outcome]
    device: Device
    costs: Costs
    #: A rank, and the part in which it loses most.
    straggler: tuple[int, str] | None
    #: Turns a share of the step whose operators were recorded into a share of the mean step.
    weight: float
    #: Loader batches and backward passes in a step.
    batches: float
    backwards: float
    #: This rank's CPUs, and how many it keeps busy with its workers.
    cpus: int
    busy: float

    @property
    def in_model(self) -> float:
        return self.steps["shares"]["forward"] + self.steps["shares"]["backward"]

    @property
    def profile(self) -> str:
        is_on = self.options["profiling.enable_profiling"]
        return "the profiler's traces show it" if is_on else "profiling.enable_profiling=true shows it"


def advice(found: Evidence) -> list[str]:
    topics = (_ranks, _data, _host, _precision, _checkpointing, _cores, _operators)
    lines = [line for topic in topics for line in topic(found)]
    if not found.batches:
        lines.append(
            "No DataLoader was seen, so samples are not counted, and making batches counts as forward."
        )
    return lines


def _ranks(found: Evidence) -> Iterator[str]:
    if found.straggler:
        rank, part = found.straggler
        yield (
            f"The other ranks wait for rank {rank}, which takes longer in `{part}`. Check its data and "
            f"its host, or profile it with profiling.profile_ranks=[{rank}]."
        )


def _data(found: Evidence) -> Iterator[str]:
    if line := about_data(
        found.steps["shares"]["data"], found.features["dataloader"], found.busy / max(1, found.cpus)
    ):
        yield line


def about_data(share: float, tuner: Outcome, load: float) -> str | None:
    """For the share of the step that waits for data. `load` is the share of the rank's CPUs that is busy."""
    if share < 0.1:
        return None
    cost = f"{share:.0%} of the step waits for data."
    if load > 0.85:
        return f"{cost} Every CPU is busy, so dataloader=True or more dataloader_workers would not help."
    if not tuner.enabled or ASK_FOR_WORKERS in tuner.reason:
        return f"{cost} Set dataloader=True (HA_USE_DATALOADER=1) or dataloader_workers for torch's workers."
    if not tuner.reasons:
        return f"{cost} For workers, give your DataLoader to hyperacc.optimize, with dataloader=True."
    if tuner.status == "applied" or "limited by" in tuner.reason:
        above = f" above {workers}" if (workers := tuner.details.get("workers")) else ""
        return f"{cost} CPUs are idle meanwhile, so raise dataloader_workers{above}."
    return f"{cost} No workers were added (dataloader: {tuner.reason})."


def _host(found: Evidence) -> Iterator[str]:
    shares, features = found.steps["shares"], found.features
    if shares["gc"] >= 0.03:
        remedy = (
            f"Raise gc_gen0 above {found.options['gc_gen0']}" if features["gc"].enabled else "Set gc=True"
        )
        yield f"{shares['gc']:.0%} of the step collects garbage. {remedy}."
    if shares["optimizer"] >= 0.15 and not features["optimizer"].enabled:
        yield f"{shares['optimizer']:.0%} of the step is the optimizer. Set optimizer=True."
    if shares["other"] >= 0.25:
        yield f"{shares['other']:.0%} of the step is other work, such as logging; {found.profile}."
    stalled, trained = found.steps["checkpoint_seconds"], found.steps["count"] * found.steps["seconds"]
    has_framework = any(features[name].done for name in ("lightning", "accelerate"))
    if stalled > max(5.0, 0.1 * trained) and has_framework and not features["async_checkpoint"].enabled:
        yield f"Checkpoints have held the loop for {stalled:,.0f} s. Set async_checkpoint=True."


def _precision(found: Evidence) -> Iterator[str]:
    costs = found.costs
    if "bfloat16" in costs.precisions and not found.device.has_bfloat16():
        yield "This device has no bfloat16 instructions, and emulates them. Train in float16 or float32."
    products = costs.operators.products * found.weight if costs.operators else 0.0
    cost = f", and products are {products:.0%} of the step" if products else ""
    for name, speed in costs.speeds.items():
        if name in costs.precisions and speed < 1 / _CLEARLY and found.in_model >= 0.25:
            if name != "float64" and found.features["matmul"].status == "applied":
                cost = ", so hyperacc converts each matrix to float32 and back"
            yield f"{name} is {1 / speed:.1f} times as slow as float32 on this CPU{cost}. Train in float32."
        elif name not in costs.precisions and speed > 2 * _CLEARLY and products >= MOSTLY:
            yield f"{name} is {speed:.1f} times as fast here{cost}. Try autocast, which rounds more coarsely."


def _checkpointing(found: Evidence) -> Iterator[str]:
    regions, device = found.costs.recomputed, found.device
    sizes = [size for _, size in regions if size is not None]
    is_ours = any(found.features[name].status == "applied" for name in ("recompute", "keep_activations"))
    if not regions or len(sizes) < len(regions) or is_ours or not device.tells_free_memory:
        return
    passes = max(1, found.costs.backwards)
    share = sum(seconds() for seconds, _ in regions) / passes * found.backwards / found.steps["seconds"]
    saved = max(0, sum(sizes)) / passes
    free = device.free_bytes() - max(0, device.peak_bytes() - (device.allocated_bytes() or 0))
    if budget := found.options["memory_budget_mb"]:
        free = min(free, budget * _MB)
    if share >= 0.05 and _HEADROOM * saved < free:
        yield (
            f"Activation checkpointing takes {share:.0%} of the step to save about {saved / _MB:,.0f} MB, "
            f"and {free / _MB:,.0f} MB are free. Turn it off."
        )


def _cores(found: Evidence) -> Iterator[str]:
    measured, threads = found.costs.operators, torch.get_num_threads()
    if (
        not (found.device.is_host and measured)
        or measured.in_large_calls * found.weight < 0.4 * measured.total
    ):
        return
    allowed = frozenset(limits.allowed_cpus())
    cores = found.cpus * len(topology.cores(allowed)) // len(allowed)
    if (idle := int(cores - max(threads, found.busy) + 0.2)) >= 1:
        yield (
            f"{idle} of {cores} cores {'is' if idle == 1 else 'are'} idle, as torch computes on {threads}. "
            f"Raise OMP_NUM_THREADS or torch.set_num_threads to {threads + idle}."
        )


def _operators(found: Evidence) -> Iterator[str]:
    if not (costliest := found.steps["operators"][:4]):
        if found.in_model >= 0.5 and not found.straggler:
            yield f"{found.in_model:.0%} of the step is forward and backward; {found.profile} by operator."
        return
    named = ", ".join(
        f"{entry['name']} {entry['share']:.0%}{' (ours)' if entry['ours'] else ''}" for entry in costliest
    )
    if (untouched := found.steps["untouched_share"]) is None:
        rest = f"{found.steps['unrecorded_share']:.0%} of the step was not recorded; {found.profile}"
    else:
        rest = f"{untouched:.0%} of the step is in operators that we left untouched"
    yield f"Costliest operators: {named}. {rest}."
