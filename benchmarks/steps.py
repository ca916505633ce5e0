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
from typing import Any

import torch

from benchmarks.workloads import WORKLOADS

CONTENDERS = ("stock", "compile", "hand-tuned", "callback")
WARM_UP = 4


class Process:
    def __init__(self, job: dict[str, Any]) -> None:
        self.name = job["contender"]
        self.turns: list[dict[str, Any]] = []
        listen, speak = os.pipe()
        self._channel = os.fdopen(listen)
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.contender", json.dumps(job | {"channel": speak})],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[speak],
            bufsize=0,
        )
        os.close(speak)

    def wait(self) -> dict[str, Any]:
        if not (line := self._channel.readline()):
            sys.exit(f"{self.name} failed:\n{self.close()}")
        return json.loads(line)

    def take_turn(self) -> None:
        assert self._process.stdin
        self._process.stdin.write(b"\n")
        self.turns.append(self.wait())

    def close(self) -> str:
        self._process.communicate()
        self._log.seek(0)
        return self._log.read()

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
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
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
