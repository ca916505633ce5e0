"""Measures every published figure into docs/benchmarks.json, and writes the tables and the chart from that.

Run it with `make benchmarks`, on a host that is otherwise idle.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import benchmark_tables
import chart

from hyperacc.tools.bench.workloads import ONLY_BY_NAME, WORKLOADS

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "docs/benchmarks.json"
#: torch.compile needs minutes for a model, so it runs on one or two of each family.
COMPILED = ("sft", "glue", "llama", "moe", "bert", "resnet50", "unet", "tiny")


def runs() -> list[list[str]]:
    """The arguments of each `hyperacc bench`."""
    contenders = ["--contenders", "expert", "peers", "slow-mkl", "callback"]
    steps = [[name, *contenders, *["compile"] * (name in COMPILED)] for name in WORKLOADS]
    return [*(run for run in steps if run[0] not in ONLY_BY_NAME), ["operators"], ["memory", "costs", "host"]]


def measure(arguments_of_runs: list[list[str]]) -> dict[str, Any]:
    """The rows of all runs together. A benchmark that fails or lacks a library ends the script."""
    merged: dict[str, Any] = {}
    for arguments in arguments_of_runs:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "results.json")
            command = [sys.executable, "-m", "hyperacc.cli", "bench", *arguments, "--device", "cpu"]
            done = subprocess.run([*command, "--json", file])
            if done.returncode or (results := json.loads(file.read_text()))["skipped"]:
                sys.exit(f"`hyperacc bench {arguments[0]}` did not finish, so nothing was written.")
        merged = results | {key: rows + results[key] for key, rows in merged.items() if type(rows) is list}
    return merged


def write(results: dict[str, Any]) -> None:
    for page in (ROOT / "README.md", ROOT / "docs/benchmarks.md"):
        page.write_text(benchmark_tables.filled(page.read_text(), results))
    chart.draw(results["steps"], ROOT / "docs/speed.svg")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write-only", action="store_true", help="use the JSON that is there")
    if not parser.parse_args().write_only:
        RESULTS.write_text(json.dumps(measure(runs()), indent=1) + "\n")
    write(json.loads(RESULTS.read_text()))
