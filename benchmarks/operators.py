"""Operators, forward plus backward, against eager and compiled PyTorch: `python -m benchmarks.operators`."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmarks.cases import CASES
from hyperacc.hardware import devices, heap
from hyperacc.ops.sample import Maker

DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16}


def forward_and_backward(function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> Callable[[], Any]:
    outputs = function(*inputs)
    grads = [torch.randn_like(y) for y in (outputs if isinstance(outputs, tuple) else (outputs,))]
    wanted = [t for t in inputs if t.requires_grad]
    torch.autograd.grad(outputs, wanted, grads)  # compiles backward before anything is timed
    return lambda: torch.autograd.grad(function(*inputs), wanted, grads)


def has_liger(device: str) -> bool:
    return device != "cpu" and importlib.util.find_spec("liger_kernel") is not None


def measure(name: str, dtype: str, device: str, rounds: int) -> None:
    case = CASES[name](Maker(DTYPES[dtype], device))
    functions = {"hyperacc": case.ours, "eager": case.eager, "compile": torch.compile(case.eager)}
    if has_liger(device) and case.liger:
        liger = importlib.import_module("liger_kernel.transformers.functional")
        functions["liger"] = functools.partial(case.liger, liger)
    runs = {who: forward_and_backward(function, case.inputs) for who, function in functions.items()}
    if case.least_bytes:
        # The floor: a plain copy that moves as many bytes as the operator has to.
        source = torch.ones(case.least_bytes // 8, device=device)
        runs["floor"] = functools.partial(torch.empty_like(source).copy_, source)
    clock, start = devices.adapter(device), time.perf_counter()
    times: dict[str, list[float]] = {who: [] for who in runs}
    for done in range(rounds):
        if done >= 3 and time.perf_counter() - start > 20:
            break
        for who, run in runs.items():
            times[who].append(clock.seconds(run))
    cells = [f"{statistics.median(times['hyperacc']) * 1e3:.2f}"]
    for who in ("eager", "compile", "floor", *["liger"] * has_liger(device)):
        ratios = [a / b for a, b in zip(times.get(who, ()), times["hyperacc"], strict=False)]
        cells.append(f"{statistics.median(ratios) ** (-1 if who == 'floor' else 1):.2f}x" if ratios else "")
    print(f"| {name} | {dtype} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", metavar="OPERATOR", help=", ".join(CASES))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    if unknown := set(arguments.operators) - set(CASES):
        parser.error(f"unknown operator {unknown.pop()!r}; choose from {', '.join(CASES)}")
    if not heap.foreign_allocator():
        heap.keep_mapped()  # for every contender, or page faults would be most of what is timed
    header = ["Operator", "dtype", "hyperacc, ms", "Against eager", "Against compiled", "Time over floor"]
    header += ["Against Liger"] * has_liger(arguments.device)
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for name in arguments.operators or CASES:
        for dtype in arguments.dtypes:
            torch.compiler.reset()
            measure(name, dtype, arguments.device, arguments.rounds)


if __name__ == "__main__":
    main()
