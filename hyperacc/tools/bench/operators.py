"""Times operators, forward plus backward."""

import argparse
import contextlib
import functools
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from hyperacc.guard import probe
from hyperacc.hardware import devices, heap
from hyperacc.ops.core.samples import Case, Maker
from hyperacc.options import FEATURES
from hyperacc.runtime.timing import paired_ratios, timed_rounds
from hyperacc.tools.bench import memory


def _cases(package: str) -> dict[str, Callable[[Maker, int], Case]]:
    """The `BENCHMARKS` in the `samples.py` of that package's features."""
    names = [f"{feature.module}.samples" for feature in FEATURES if feature.package == package]
    modules = map(importlib.import_module, filter(importlib.util.find_spec, names))
    return {name: case for module in modules for name, case in getattr(module, "BENCHMARKS", {}).items()}


_IN_BOTH_DTYPES = _cases("ops.transformer")
CASES = _IN_BOTH_DTYPES | _cases("ops.layers") | _cases("ops.perception")
DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16}
#: After so many seconds, so many rounds are enough.
_PATIENCE, _FEWEST_ROUNDS = 10, 3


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
    peers = case.peers if "peers" in wanted else {}
    for who, function in peers.items():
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
    usual = list(DTYPES) if name in _IN_BOTH_DTYPES else ["float32"]
    for dtype in arguments.dtypes or usual:
        case = CASES[name](Maker(DTYPES[dtype], arguments.device), arguments.scale)
        runs = _contenders(case, arguments.contenders, arguments.device)
        deadline = time.perf_counter() + _PATIENCE
        for rounds in timed_rounds([*runs.values()], devices.adapter(arguments.device).seconds):
            done = len(rounds[0])
            if done == arguments.turns or (done >= _FEWEST_ROUNDS and time.perf_counter() > deadline):
                break
        times = dict(zip(runs, rounds, strict=True))
        ours = times.pop("hyperacc")
        ratios = {who: statistics.median(paired_ratios(t, ours)) for who, t in times.items()}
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
