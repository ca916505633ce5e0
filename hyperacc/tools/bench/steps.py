"""Times training steps against stock Lightning, or without Lightning against a plain loop.

Each contender is one live process. They take turns, and a speed-up is the median of the paired ratios.
The speed-up over all steps is a ratio of sums. It counts the warm-up, and the time by which a contender's
set-up exceeds stock's. What a launcher or `import hyperacc.auto` does at start-up is not in it.
"""

import argparse
import contextlib
import importlib.util
import itertools
import json
import math
import os
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Size
from torch.utils.flop_counter import FlopCounterMode

from hyperacc.compat.torch.onednn import cpu_multiplies
from hyperacc.hardware import devices, native
from hyperacc.ops.layers.matmul import gemm
from hyperacc.runtime import timing
from hyperacc.tools.bench import contender
from hyperacc.tools.bench.workloads import WORKLOADS, Workload
from hyperacc.tools.harness import processes
from hyperacc.tools.harness.protocol import Result, Spec, TrialError
from hyperacc.tools.harness.trial import Trial, turn_order

#: The turns before the timed ones.
_SET_UP, WARM_UP = 1, 4


def _start(name: str, settings: dict[str, Any], workspace: Path) -> Trial:
    options, config = settings["options"], workspace / f"{name}.yaml"
    config.write_text(json.dumps({"hyperacc": options}))
    # The user's own flags would reach the stock contender too.
    variables = {key: value for key, value in os.environ.items() if not key.startswith("HA_")}
    if "cache_dir" not in options:  # or decisions from earlier runs would shorten the warm-up
        variables["HA_CACHE_DIR"] = str(workspace / name / "cache")
    if flag := {"flag": "HA_USE_LIGHTNING", "auto": "HA_USE_ALL"}.get(name):
        variables |= {flag: "1", "HA_CONFIG": str(config)}
    python = [sys.executable, "-m"]
    launchers = {
        "launch": [*python, "accelerate.commands.launch", "--config", str(config), "--module"],
        "run": [*python, "hyperacc.cli", "run", "--config", str(config), "--", *python],
    }
    command = [*launchers.get(name, python), contender.__name__, json.dumps(settings | {"name": name})]
    return Trial(command, variables, options, Spec(warm_up=_SET_UP + WARM_UP), workspace / name)


def _advance(trial: Trial, turns: int) -> None:
    trial.advance(turns)
    if not trial.is_live:
        name, log = trial.log.parent.name, trial.log.read_text(errors="replace")
        raise TrialError(f"the contender {name} ended with:\n{log[-2000:]}")


def _take_turns(names: list[str], settings: dict[str, Any], verbose: bool) -> list[Result]:
    with processes.workspace() as workspace, contextlib.ExitStack() as stack:
        trials = [stack.enter_context(contextlib.closing(_start(n, settings, workspace))) for n in names]
        # All have started up before any is timed.
        for turns, trial in itertools.product((0, _SET_UP), trials):
            _advance(trial, turns)
        for turn in range(settings["turns"]):
            for trial in turn_order(trials, turn):
                _advance(trial, _SET_UP + turn + 1)
        if verbose:
            print(trials[-1].log.read_text(errors="replace"), file=sys.stderr)
    return [trial.result for trial in trials]


def _convolution_backward(grad: Size, x: Size, weight: Size, *settings: Any, **_: object) -> int:
    """Operations from shapes. torch's own count takes a grouped layer's weight gradient for a dense one's."""
    for_input, for_weight, _for_bias = settings[-1]  # which gradients are wanted
    return 2 * math.prod(grad) * math.prod(weight[1:]) * (for_input + for_weight)


def count_flops(workload: Workload, model: Any, batch: list[torch.Tensor]) -> int:
    if hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation("eager")  # torch has no count for its grouped product
    counts = {torch.ops.aten.convolution_backward: _convolution_backward}
    with FlopCounterMode(display=False, custom_mapping=counts) as counter:
        workload.loss(model, *batch).backward()
    return counter.get_total_flops()


def _floor(name: str, arguments: argparse.Namespace) -> float:
    """The seconds of the step's matrix products and convolutions, at the best rate of a large product."""
    workload, device = WORKLOADS[name], devices.adapter(arguments.device)
    # Where lengths vary, the timed batch of median size stands for the median step.
    timed = range(WARM_UP, WARM_UP + (arguments.turns if workload.varies else 1))
    batches = sorted(map(workload.batch_at, timed), key=lambda batch: batch[0].numel())
    model = workload.model().to(device.kind)
    batch = [tensor.to(device.kind) for tensor in batches[len(batches) // 2]]
    flops = count_flops(workload, model, batch)
    side = 1536 if device.is_host else 8192
    square = torch.randn(side, side, device=device.kind)
    products = [lambda: square @ square]
    if device.is_host and native.is_tuned():
        products.append(lambda: gemm.multiply(square, square))
    if arguments.precision == "bf16-mixed" and (not device.is_host or cpu_multiplies(torch.bfloat16)):
        half = square.bfloat16()
        products.append(lambda: half @ half)
    best = min(map(device.seconds, products * 10))
    return flops / (2 * side**3) * best


def _names(workload: str, arguments: argparse.Namespace) -> list[str]:
    on_host = devices.adapter(arguments.device).is_host
    has_liger = workload in ("llama", "sft") and not on_host and importlib.util.find_spec("liger_kernel")
    renamed = {"peers": "liger" if has_liger else "stock"}
    if not contender.has_lightning():
        renamed |= dict.fromkeys(("callback", "strategy", "flag"), "optimize")
    names = ["stock", *(["baseline"] if arguments.baseline else []), *arguments.contenders]
    return list(dict.fromkeys(renamed.get(name, name) for name in names))


def measure(workload: str, arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    floor, names = _floor(workload, arguments), _names(workload, arguments)
    settings = {"workload": workload, "precision": arguments.precision, "device": arguments.device}
    settings |= {"turns": WARM_UP + arguments.turns, "options": dict(arguments.set)}
    settings["baseline"] = arguments.baseline and os.path.abspath(arguments.baseline)
    results = _take_turns(names, settings, arguments.verbose)
    steps_per_turn = WORKLOADS[workload].steps_per_turn
    rows: list[dict[str, Any]] = [
        {"workload": workload, "contender": name} | _compared(result, results[0], steps_per_turn)
        for name, result in zip(names, results, strict=True)
    ]
    for row, result in zip(rows, results, strict=True):
        for rival in ("baseline", "expert"):
            ratios = (
                timing.paired_ratios(results[names.index(rival)].turns, result.turns)
                if rival in names
                else None
            )
            row[f"against_{rival}"] = ratios and statistics.median(ratios)
    yield from rows
    yield dict.fromkeys(rows[0]) | {
        "workload": workload,
        "contender": "floor",
        "seconds": floor,
        "speedup": rows[0]["seconds"] / floor,
    }


def _compared(result: Result, stock: Result, steps_per_turn: int) -> dict[str, Any]:
    setup, *seconds = result.warm_up + result.turns
    stock_setup, *stock_seconds = stock.warm_up + stock.turns
    low, middle, high = statistics.quantiles(timing.paired_ratios(stock.turns, result.turns), n=4)
    # Stock's own set-up is the framework's, which would only dilute the ratio.
    extra_setup = max(0.0, setup - stock_setup)
    return {
        "seconds": statistics.median(result.turns) / steps_per_turn,
        "speedup": middle,
        "quartiles": [low, high],
        "all_steps_speedup": sum(stock_seconds) / (sum(seconds) + extra_setup),
        "setup_seconds": setup,
        "peak_bytes": result.memory,
        "first_turn_seconds": seconds[0],
        "loss_gap": max(abs(a - b) / abs(a) for a, b in zip(stock.losses, result.losses, strict=True)),
    }
