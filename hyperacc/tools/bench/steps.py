"""Times training steps against stock Lightning, or without Lightning against a plain loop.

Each contender is one live process. They take turns, and a speed-up is the median of the paired ratios.
The speed-up over all steps is a ratio of sums. It counts the warm-up, and the time by which a contender's
set-up exceeds stock's. What a launcher or `import hyperacc.auto` does at start-up is not in it.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from hyperacc.compat.torch.onednn import cpu_multiplies
from hyperacc.hardware import devices, native
from hyperacc.ops.layers.matmul import gemm
from hyperacc.tools.bench.contender import MARK, has_lightning
from hyperacc.tools.bench.workloads import WORKLOADS

WARM_UP = 4


class ContenderFailed(Exception):
    pass


class Process:
    def __init__(self, job: dict[str, Any]) -> None:
        self.name = job["contender"]
        self.turns: list[dict[str, Any]] = []
        self.setup_seconds = 0.0
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        config = Path(self._folder.name, "hyperacc.yaml")
        config.write_text(json.dumps({"hyperacc": job["options"]}))
        python = [sys.executable, "-m"]
        launchers = {
            "launch": [*python, "accelerate.commands.launch", "--config", str(config), "--module"],
            "run": [*python, "hyperacc.cli", "run", "--config", str(config), "--", *python],
        }
        flag = {"flag": "HA_USE_LIGHTNING", "auto": "HA_USE_ALL"}.get(self.name)
        # The user's own flags would reach the stock contender too.
        variables = {name: value for name, value in os.environ.items() if not name.startswith("HA_")}
        if "cache_dir" not in job["options"]:  # or decisions from earlier runs would shorten the warm-up
            variables["HA_CACHE_DIR"] = str(Path(self._folder.name, "cache"))
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*launchers.get(self.name, python), "hyperacc.tools.bench.contender", json.dumps(job)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                bufsize=1,
                env=variables | ({flag: "1", "HA_CONFIG": str(config)} if flag else {}),
            )

    def wait(self) -> dict[str, Any]:
        for line in self._process.stdout or ():
            if line.startswith(MARK):
                return json.loads(line.removeprefix(MARK))
        raise ContenderFailed(f"the contender {self.name} ended with:\n{self.log()[-2000:]}")

    def _proceed(self) -> dict[str, Any]:
        assert self._process.stdin
        self._process.stdin.write("\n")
        return self.wait()

    def set_up(self) -> None:
        self.setup_seconds = self._proceed()["seconds"]

    def take_turn(self) -> None:
        self.turns.append(self._proceed())

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._folder:
            self._process.communicate()

    def column(self, key: str) -> list[Any]:
        return [turn[key] for turn in self.turns]


def _convolution_backward(grad: Any, x: Any, weight: Any, *settings: Any, **_: Any) -> int:
    """Operations from shapes. torch's own count takes a grouped layer's weight gradient for a dense one's."""
    return 2 * math.prod(grad) * math.prod(weight[1:]) * sum(settings[-1][:2])


def _floor(workload: str, arguments: argparse.Namespace) -> float:
    """The seconds of the step's matrix products and convolutions, at the best rate of a large product."""
    job, device = WORKLOADS[workload], arguments.device
    # Where lengths vary, the timed batch of median size stands for the median step.
    timed = range(WARM_UP, WARM_UP + (arguments.turns if job.varies else 1))
    batches = sorted(map(job.batch_at, timed), key=lambda batch: batch[0].numel())
    model, batch = job.model().to(device), [tensor.to(device) for tensor in batches[len(batches) // 2]]
    counts = {torch.ops.aten.convolution_backward: _convolution_backward}
    with FlopCounterMode(display=False, custom_mapping=counts) as counter:
        job.loss(model, *batch).backward()
    side = 1536 if device == "cpu" else 8192
    square = torch.randn(side, side, device=device)
    products = [lambda: square @ square]
    if device == "cpu" and native.is_tuned():
        products.append(lambda: gemm.multiply(square, square))
    if arguments.precision == "bf16-mixed" and (device != "cpu" or cpu_multiplies(torch.bfloat16)):
        half = square.bfloat16()
        products.append(lambda: half @ half)
    best = min(map(devices.adapter(device).seconds, products * 10))
    return counter.get_total_flops() / (2 * side**3) * best


def _names(workload: str, arguments: argparse.Namespace) -> list[str]:
    has_liger = workload == "llama" and arguments.device != "cpu" and importlib.util.find_spec("liger_kernel")
    renamed = {"peers": "liger" if has_liger else "stock"}
    if not has_lightning():
        renamed |= dict.fromkeys(("callback", "strategy", "flag"), "optimize")
    return list(dict.fromkeys(renamed.get(name, name) for name in ["stock", *arguments.contenders]))


def measure(workload: str, arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    floor, turns = _floor(workload, arguments), WARM_UP + arguments.turns
    job = {key: getattr(arguments, key) for key in ("precision", "device")}
    job |= {"workload": workload, "turns": turns, "options": dict(arguments.set)}
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(contextlib.closing(Process(job | {"contender": name})))
            for name in _names(workload, arguments)
        ]
        for process in processes:
            process.wait()
        for process in processes:
            process.set_up()
        for turn in range(turns):
            for process in processes[:: -1 if turn % 2 else 1]:
                process.take_turn()
        if arguments.verbose:
            print(processes[-1].log(), file=sys.stderr)
    rows: list[dict[str, Any]] = [
        {"workload": workload} | _compared(process, processes[0], WORKLOADS[workload].steps_per_turn)
        for process in processes
    ]
    yield from rows
    yield dict.fromkeys(rows[0]) | {
        "workload": workload,
        "contender": "floor",
        "seconds": floor,
        "speedup": rows[0]["seconds"] / floor,
    }


def _compared(process: Process, stock: Process, steps_per_turn: int) -> dict[str, Any]:
    seconds = process.column("seconds")
    ratios = [a / b for a, b in zip(stock.column("seconds"), seconds, strict=True)][WARM_UP:]
    low, middle, high = statistics.quantiles(ratios, n=4)
    pairs = zip(stock.column("losses"), process.column("losses"), strict=True)
    # Stock's own set-up is the framework's, which would only dilute the ratio.
    extra_setup = max(0.0, process.setup_seconds - stock.setup_seconds)
    return {
        "contender": process.name,
        "seconds": statistics.median(seconds[WARM_UP:]) / steps_per_turn,
        "speedup": middle,
        "quartiles": [low, high],
        "all_steps_speedup": sum(stock.column("seconds")) / (sum(seconds) + extra_setup),
        "setup_seconds": process.setup_seconds,
        "peak_bytes": process.turns[-1]["peak"],
        "first_turn_seconds": seconds[0],
        "loss_gap": max(abs(a - b) / abs(a) for turn in pairs for a, b in zip(*turn, strict=True)),
    }
