"""Counts the launches, waits and host time of one step, on a model so narrow that the host is all its cost.

Without a GPU it runs on the simulated device of the checkout's tests.
"""

import argparse
import contextlib
import importlib
import itertools
import os
import statistics
import sys
import time
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from hyperacc.hardware import devices
from hyperacc.runtime.edits import Edits
from hyperacc.runtime.timing import Work
from hyperacc.tools.bench import contender
from hyperacc.tools.bench.workloads import NARROW_LLAMA
from hyperacc.tools.harness.protocol import TrialError

_TESTS = Path(__file__).parents[3] / "tests"
#: In the first steps, graphs are compiled, kernels verified and the job's waits watched.
_WARM_UP, _STEPS_IN_A_TURN = 12, 10


def _simulator(module: str) -> Any:
    sys.path.append(str(_TESTS))
    return importlib.import_module(module)


def _on_gpu(device: devices.Device, step: Work) -> tuple[int, int, float]:
    """Counting slows the host, so the time is that of a second step."""
    with torch.profiler.profile() as profile, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        device.warn_of_synchronisations(edits := Edits())
        step()
        edits.undo()
    events = [event for event in profile.events() or () if not getattr(event, "is_user_annotation", False)]
    launches = sum(event.device_type != torch.autograd.DeviceType.CPU for event in events)
    device.synchronize()
    start = time.perf_counter()
    step()
    return launches, sum("synchronizing" in str(w.message) for w in caught), time.perf_counter() - start


def _serve(pipe: Connection, kind: str, precision: str, options: Any, release: str | None) -> None:
    """Answers each request with the launches, the waits and the host's seconds of a step."""
    if release:
        contender.OtherRelease(release).install()
    if simulator := devices.adapter(kind).is_host and _simulator("second_device"):
        simulator.install()
        kind = simulator.KIND
        options = options and options | {"compile_backend": kind}
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, batch = NARROW_LLAMA.model().to(kind), [tensor.to(kind) for tensor in NARROW_LLAMA.batch()]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for part in (model, optimizer) if options else ():
        importlib.import_module("hyperacc").optimize(part, **options)

    def step() -> None:
        with torch.autocast(kind, torch.bfloat16, enabled=precision == "bf16-mixed"):
            loss = NARROW_LLAMA.loss(model, *batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(_WARM_UP):
        step()
    pipe.send(None)
    for _ in iter(pipe.recv, None):
        pipe.send(simulator.measure(step) if simulator else _on_gpu(devices.adapter(kind), step))


def measure(workload: str, arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """The contenders take turns. Noise only ever adds time, so each is given its least."""
    device = devices.adapter(arguments.device)
    if device.is_host and not (_TESTS / "second_device").is_dir():
        problem = "without a GPU it needs the simulated device, which only an editable installation has"
        raise TrialError(problem) if arguments.names else ImportError(problem)
    if device.is_host:
        _simulator("second_device.build").shared_library()
    options = {"log_level": "INFO" if arguments.verbose else "WARNING"} | dict(arguments.set)
    ways: dict[str, Any] = {"stock": (None, None), "default set": (options, None)}
    if arguments.baseline:
        ways["baseline"] = options, os.path.abspath(arguments.baseline)
    steps: dict[str, list[Any]] = {name: [] for name in ways}
    with contextlib.ExitStack() as stack:
        served = (contender.served(_serve, device.kind, arguments.precision, *way) for way in ways.values())
        contenders = dict(zip(ways, map(stack.enter_context, served), strict=True))
        for _, name, _ in itertools.product(range(arguments.turns), ways, range(_STEPS_IN_A_TURN)):
            steps[name].append(contenders[name]("step"))
    least = {name: min(seconds for *_, seconds in found) for name, found in steps.items()}
    for name, found in steps.items():
        yield {
            "workload": workload,
            "contender": name,
            "device": "simulated" if device.is_host else device.name,
            "launches": statistics.median_high(launches for launches, _, _ in found),
            "waits": statistics.median_high(waits for _, waits, _ in found),
            "seconds": least[name],
            "against_baseline": least["baseline"] / least[name] if arguments.baseline else None,
        }
