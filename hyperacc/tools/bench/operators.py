"""Times operators, forward plus backward."""

from __future__ import annotations

import argparse
import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from hyperacc.guard import probe
from hyperacc.hardware import devices, heap
from hyperacc.ops.core.samples import Maker
from hyperacc.tools.bench import memory, perception_cases, rasterizer_cases, transformer_cases
from hyperacc.tools.bench.case import Case

CASES: dict[str, Callable[..., Case]] = {
    **transformer_cases.CASES,
    **perception_cases.CASES,
    **rasterizer_cases.CASES,
}
DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16}
#: After this many seconds, three rounds are enough.
_PATIENCE = 10


def _forward_and_backward(function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> Callable[[], Any]:
    wanted = [t for t in inputs if t.requires_grad]

    def results() -> list[torch.Tensor]:
        return [y for y in probe.as_tuple(function(*inputs)) if y.requires_grad]

    outputs = results()
    if not wanted:
        return results
    grads = [torch.randn_like(y) for y in outputs]
    torch.autograd.grad(outputs, wanted, grads)  # compiles backward before anything is timed
    return lambda: torch.autograd.grad(results(), wanted, grads)


def _contenders(case: Case, wanted: Sequence[str], device: str) -> dict[str, Callable[[], Any]]:
    functions = {"hyperacc": case.ours}
    if "stock" in wanted:
        functions["eager"] = case.eager
    if "compile" in wanted and case.compiles:
        torch.compiler.reset()
        functions["compile"] = torch.compile(case.eager)
    runs = {who: _forward_and_backward(function, case.inputs) for who, function in functions.items()}
    for who, function in case.peers.items() if "peers" in wanted else ():
        with contextlib.suppress(ImportError):
            runs[who] = _forward_and_backward(function, case.inputs)
    if case.least_bytes:
        # The floor: a plain copy that moves as many bytes as the operator has to.
        source = torch.ones(case.least_bytes // 8, device=device)
        runs["floor"] = functools.partial(torch.empty_like(source).copy_, source)
    return runs


def measure(name: str, arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    if not heap.foreign_allocator():
        heap.keep_mapped()  # for every contender, or page faults would be most of what is timed
    usual = list(DTYPES) if name in transformer_cases.CASES else ["float32"]
    for dtype in arguments.dtypes or usual:
        case = CASES[name](Maker(DTYPES[dtype], arguments.device), arguments.scale)
        runs = _contenders(case, arguments.contenders, arguments.device)
        clock, start = devices.adapter(arguments.device), time.perf_counter()
        times: dict[str, list[float]] = {who: [] for who in runs}
        for done in range(arguments.turns):
            if done >= 3 and time.perf_counter() - start > _PATIENCE:
                break
            for who, run in runs.items():
                times[who].append(clock.seconds(run))
        ours = times.pop("hyperacc")
        ratios = {
            who: statistics.median(a / b for a, b in zip(t, ours, strict=True)) for who, t in times.items()
        }
        peaks = {
            who: memory.peak(arguments.device, runs[who]) for who in ("hyperacc", "eager") if who in runs
        }
        yield {
            "operator": name,
            "dtype": dtype,
            "seconds": statistics.median(ours),
            "against_eager": ratios.pop("eager", None),
            "against_compile": ratios.pop("compile", None),
            "over_floor": 1 / ratios.pop("floor") if "floor" in ratios else None,
            "against_peers": ratios,
            "peak_bytes": peaks["hyperacc"],
            "eager_peak_bytes": peaks.get("eager"),
        }
