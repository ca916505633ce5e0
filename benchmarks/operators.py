"""Operators, forward plus backward, against eager and compiled PyTorch: `python -m benchmarks.operators`."""

from __future__ import annotations

import argparse
import functools
import statistics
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
    return lambda: torch.autograd.grad(function(*inputs), wanted, grads)


def measure(name: str, dtype: str, device: str, rounds: int) -> None:
    case = CASES[name](Maker(DTYPES[dtype], device))
    functions = {"hyperacc": case.ours, "eager": case.eager, "compile": torch.compile(case.eager)}
    runs = {who: forward_and_backward(function, case.inputs) for who, function in functions.items()}
    # The floor: a plain copy that moves as many bytes as the operator has to.
    source = torch.ones(case.least_bytes // 8, device=device)
    runs["floor"] = functools.partial(torch.empty_like(source).copy_, source)
    clock = devices.adapter(device)
    times: dict[str, list[float]] = {who: [] for who in runs}
    for _ in range(rounds + 2):
        for who, run in runs.items():
            times[who].append(clock.seconds(run))
    cells = [f"{statistics.median(times['hyperacc'][2:]) * 1e3:.2f}"]
    for who in ("eager", "compile", "floor"):
        ratios = [a / b for a, b in zip(times[who], times["hyperacc"], strict=True)][2:]
        ratio = statistics.median(ratios)
        cells.append(f"{1 / ratio if who == 'floor' else ratio:.2f}x")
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
    print("| Operator | dtype | hyperacc, ms | Against eager | Against compiled | Time over floor |")
    print("|---|---|---|---|---|---|")
    for name in arguments.operators or CASES:
        for dtype in arguments.dtypes:
            torch.compiler.reset()
            measure(name, dtype, arguments.device, arguments.rounds)


if __name__ == "__main__":
    main()
