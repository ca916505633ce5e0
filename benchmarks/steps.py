"""Training steps against stock Lightning: `python -m benchmarks.steps [WORKLOAD ...]`.

Each contender is one live process. They take turns, and a speed-up is the median of the paired ratios.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.contender import MARK
from benchmarks.workloads import WORKLOADS

CONTENDERS = ("stock", "compile", "hand-tuned", "callback")
OTHER_WAYS_IN = ("strategy", "flag", "plugin", "launch", "optimize", "auto", "run")
WARM_UP = 4


class Process:
    def __init__(self, job: dict[str, Any]) -> None:
        self.name = job["contender"]
        self.turns: list[dict[str, Any]] = []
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
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*launchers.get(self.name, python), "benchmarks.contender", json.dumps(job)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                bufsize=1,
                env=os.environ | ({flag: "1", "HA_CONFIG": str(config)} if flag else {}),
            )

    def wait(self) -> dict[str, Any]:
        for line in self._process.stdout or ():
            if line.startswith(MARK):
                return json.loads(line.removeprefix(MARK))
        sys.exit(f"{self.name} failed:\n{self.close()}")

    def take_turn(self) -> None:
        assert self._process.stdin
        self._process.stdin.write("\n")
        self.turns.append(self.wait())

    def close(self) -> str:
        self._process.communicate()
        with self._folder:
            return self._log.read_text()

    def column(self, key: str) -> list[Any]:
        return [turn[key] for turn in self.turns]


def measure(workload: str, arguments: argparse.Namespace) -> None:
    turns = WARM_UP + arguments.turns
    job = {key: getattr(arguments, key) for key in ("precision", "device")}
    job |= {"workload": workload, "turns": turns, "options": dict(o.split("=", 1) for o in arguments.set)}
    processes = [
        Process(job | {"contender": name}) for name in dict.fromkeys(["stock", *arguments.contenders])
    ]
    for process in processes:
        process.wait()
    for turn in range(turns):
        for process in processes[:: -1 if turn % 2 else 1]:
            process.take_turn()
    logs = [process.close() for process in processes]
    stock = processes[0]
    for process in processes:
        seconds = process.column("seconds")
        ratios = [a / b for a, b in zip(stock.column("seconds"), seconds, strict=True)][WARM_UP:]
        low, middle, high = statistics.quantiles(ratios, n=4)
        pairs = zip(stock.column("losses"), process.column("losses"), strict=True)
        gap = max(abs(a - b) / abs(a) for turn in pairs for a, b in zip(*turn, strict=True))
        step = statistics.median(seconds[WARM_UP:]) / WORKLOADS[workload].steps_per_turn
        peak = process.turns[-1]["peak"]
        print(
            f"| {workload} | {process.name} | {step * 1e3:.1f} | {middle:.2f}x ({low:.2f}-{high:.2f}) | "
            f"{peak / 2**20:.0f} ({peak / stock.turns[-1]['peak']:.2f}x) | {seconds[0]:.1f} | {gap:.0e} |",
            flush=True,
        )
    if arguments.verbose:
        print(logs[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS + OTHER_WAYS_IN, default=CONTENDERS)
    parser.add_argument("--precision", default="32-true", choices=("32-true", "bf16-mixed"))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--turns", type=int, default=12, help=f"timed turns, after {WARM_UP} to warm up")
    parser.add_argument("--set", action="append", default=[], metavar="OPTION=VALUE", help="for hyperacc")
    parser.add_argument("--verbose", action="store_true", help="print the last contender's log")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()!r}; choose from {', '.join(WORKLOADS)}")
    print("| Workload | Contender | Step, ms | Speed-up (quartiles) | Peak, MB | First turn, s | Loss gap |")
    print("|---|---|---|---|---|---|---|")
    for workload in arguments.workloads or WORKLOADS:
        measure(workload, arguments)


if __name__ == "__main__":
    main()
