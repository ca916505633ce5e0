"""Times training steps against stock Lightning, or without Lightning against a plain loop.

Each contender is one process. On a CPU they take turns, so that noise hits all alike. On a GPU they run one
after another, because each needs its memory alone. A speed-up is the median ratio of turns on equal batches.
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
from hyperacc.tools.bench import contender, mkl
from hyperacc.tools.bench.workloads import FINE_TUNING, LLAMAS, WORKLOADS, Workload
from hyperacc.tools.harness import processes
from hyperacc.tools.harness.protocol import Result, Spec, TrialError
from hyperacc.tools.harness.trial import Trial, turn_order

#: The turns before the timed ones.
_SET_UP, WARM_UP = 1, 4
#: Ends the name of a contender that keeps MKL as it is installed.
_SLOW_MKL = "-slow-mkl"
#: A row's keys for its speed against contenders other than stock.
_RIVALS = {
    "against_baseline": "baseline",
    "against_expert": "expert",
    "against_slow_mkl": f"stock{_SLOW_MKL}",
}


def _start(name: str, settings: dict[str, Any], workspace: Path) -> Trial:
    options, folder, config = settings["options"], workspace / name, workspace / f"{name}.yaml"
    config.write_text(json.dumps({"hyperacc": options}))
    # The user's own flags would reach the stock contender too.
    variables = {key: value for key, value in os.environ.items() if not key.startswith("HA_")}
    if "cache_dir" not in options:  # or what earlier runs decided and compiled would shorten the warm-up
        variables |= contender.cache_variables(str(folder / "cache"))
    if name.endswith(_SLOW_MKL):
        name, variables = name.removesuffix(_SLOW_MKL), mkl.as_installed(variables)
    if flag := {"flag": "HA_USE_LIGHTNING", "auto": "HA_USE_ALL"}.get(name):
        variables |= {flag: "1", "HA_CONFIG": str(config)}
    python = [sys.executable, "-m"]
    launchers = {
        "launch": [*python, "accelerate.commands.launch", "--config", str(config), "--module"],
        "run": [*python, "hyperacc.cli", "run", "--config", str(config), "--", *python],
    }
    command = [*launchers.get(name, python), contender.__name__, json.dumps(settings | {"name": name})]
    return Trial(command, variables, options, Spec(warm_up=_SET_UP + WARM_UP), folder)


def _take_turns(names: list[str], settings: dict[str, Any], verbose: bool) -> dict[str, Result | str]:
    """Each contender's result, or the end of its output if it failed."""
    with processes.workspace() as workspace, contextlib.ExitStack() as stack:
        trials = [stack.enter_context(contextlib.closing(_start(n, settings, workspace))) for n in names]
        # All have started up before any is timed.
        for turns, trial in itertools.product((0, _SET_UP), trials):
            trial.advance(turns)
        for turn in range(settings["turns"]):
            for trial in turn_order(trials, turn):
                trial.advance(_SET_UP + turn + 1)
        logs = [trial.log.read_text(errors="replace") for trial in trials]
        if verbose:
            print(*logs, sep="\n", file=sys.stderr)
        return {
            name: trial.result if trial.is_live else f"the contender {name} ended with:\n{log[-2000:]}"
            for name, trial, log in zip(names, trials, logs, strict=True)
        }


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


def _peers(workload: str, on_host: bool) -> list[str]:
    """The other libraries that are installed and can run this workload. Liger-Kernel needs a GPU."""
    packages = {"trl": "trl"} if workload in FINE_TUNING else {}
    packages |= {"liger": "liger_kernel"} if workload in LLAMAS and not on_host else {}
    return [name for name, package in packages.items() if importlib.util.find_spec(package)]


def _names(workload: str, arguments: argparse.Namespace) -> list[str]:
    """Stock and the baseline come first, since the others are compared with them."""
    on_host = devices.adapter(arguments.device).is_host
    meanings = {"peers": _peers(workload, on_host)}
    meanings["slow-mkl"] = (
        [f"stock{_SLOW_MKL}", f"callback{_SLOW_MKL}"] if on_host and mkl.is_preloaded() else []
    )
    if not contender.has_lightning():
        meanings |= {name: ["optimize"] for name in ("callback", "strategy", "flag")}
        meanings["slow-mkl"] = [name.replace("callback", "optimize") for name in meanings["slow-mkl"]]
    names = ["stock", *(["baseline"] if arguments.baseline else []), *arguments.contenders]
    return list(dict.fromkeys(meant for name in names for meant in meanings.get(name, [name])))


def measure(workload: str, arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """A contender that fails costs only its own row. The error is raised after the others' rows."""
    names, on_host = _names(workload, arguments), devices.adapter(arguments.device).is_host
    # This process stays off the GPU, where it would take memory and count as another job.
    floor = _floor(workload, arguments) if on_host else contender.in_new_process(_floor, workload, arguments)
    settings = {"workload": workload, "precision": arguments.precision, "device": arguments.device}
    settings |= {"turns": WARM_UP + arguments.turns, "options": dict(arguments.set)}
    settings["baseline"] = arguments.baseline and os.path.abspath(arguments.baseline)
    results: dict[str, Result] = {}
    failures: list[str] = []
    for group in [names] if on_host else [[name] for name in names]:
        endings = _take_turns(group, settings, arguments.verbose)
        results |= {name: ending for name, ending in endings.items() if isinstance(ending, Result)}
        failures += [ending for ending in endings.values() if isinstance(ending, str)]
        if "stock" not in results:
            raise TrialError(failures[0])
        yield from (_row(workload, name, results) for name in group if name in results)
    stock = _row(workload, "stock", results)
    yield dict.fromkeys(stock) | {
        "workload": workload,
        "contender": "floor",
        "seconds": floor,
        "speedup": stock["seconds"] / floor,
    }
    if failures:
        raise TrialError("\n".join(failures))


def _row(workload: str, name: str, results: dict[str, Result]) -> dict[str, Any]:
    own = results[name]
    row: dict[str, Any] = {"workload": workload, "contender": name}
    row |= _compared(own, results["stock"], WORKLOADS[workload].steps_per_turn)
    for key, rival in _RIVALS.items():
        row[key] = None
        if rival in results:
            row[key] = statistics.median(timing.paired_ratios(results[rival].turns, own.turns))
    return row


def _compared(result: Result, stock: Result, steps_per_turn: int) -> dict[str, Any]:
    setup, *seconds = result.warm_up + result.turns
    stock_setup, *stock_seconds = stock.warm_up + stock.turns
    ratios = timing.paired_ratios(stock.turns, result.turns)
    low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
    # Stock's own set-up is the framework's, which would only dilute the ratio.
    extra_setup = max(0.0, setup - stock_setup)
    return {
        "seconds": statistics.median(result.turns) / steps_per_turn,
        "speedup": middle,
        "quartiles": [low, high],
        "all_steps_speedup": sum(stock_seconds) / (sum(seconds) + extra_setup),
        "setup_seconds": setup,
        "start_up_seconds": sum(result.warm_up),
        "peak_bytes": result.memory,
        "first_turn_seconds": seconds[0],
        "loss_gap": max(abs(a - b) / abs(a) for a, b in zip(stock.losses, result.losses, strict=True)),
        "acted": result.applied,
    }
