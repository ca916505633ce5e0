"""Runs the benchmarks that were asked for, and prints each row in Markdown and saves it as it comes."""

import argparse
import contextlib
import functools
import importlib.metadata
import itertools
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from hyperacc import __version__
from hyperacc.errors import ConfigError, summary
from hyperacc.hardware import devices, native
from hyperacc.options import resolve
from hyperacc.options.kinds import suggestion
from hyperacc.runtime.files import write_atomically
from hyperacc.tools.bench import contender, costs, host, memory, operators, steps
from hyperacc.tools.bench.workloads import WORKLOADS
from hyperacc.tools.harness.protocol import TrialError

Row = dict[str, Any]

FORMAT_VERSION = 1
_NAMES: dict[str, list[str]] = {
    "steps": list(WORKLOADS),
    "operators": list(operators.CASES),
    "memory": list(memory.CASES),
    "costs": list(costs.CASES),
    "host": ["narrow_llama"],
}


def _cell(key: str, form: str = "{}", unit: float | None = None) -> Callable[[Row], str]:
    def show(row: Row) -> str:
        if (value := row.get(key)) is None:  # rows that an earlier release saved lack the newer keys
            return ""
        return form.format(value if unit is None else value / unit)

    return show


def _times(key: str) -> Callable[[Row], str]:
    return _cell(key, "{:.2f}x")


def _megabytes(key: str) -> Callable[[Row], str]:
    return _cell(key, "{:.0f}", 2**20)


_COLUMNS: dict[str, dict[str, Callable[[Row], str]]] = {
    "operators": {
        "Operator": _cell("operator"),
        "dtype": _cell("dtype"),
        "hyperacc, ms": _cell("seconds", "{:.2f}", 1e-3),
        "Against eager": _times("against_eager"),
        "Against compiled": _times("against_compile"),
        "Against peers": lambda row: ", ".join(f"{who} {x:.2f}x" for who, x in row["against_peers"].items()),
        "Time over floor": _times("over_floor"),
        "Peak, MB": _megabytes("peak_bytes"),
        "Eager's peak, MB": _megabytes("eager_peak_bytes"),
    },
    "steps": {
        "Workload": _cell("workload"),
        "Contender": _cell("contender"),
        "Step, ms": _cell("seconds", "{:.1f}", 1e-3),
        "Speed-up": _times("speedup"),
        "Quartiles": _cell("quartiles", "{0[0]:.2f}-{0[1]:.2f}"),
        "All steps": _times("all_steps_speedup"),
        "Peak, MB": _megabytes("peak_bytes"),
        "First turn, s": _cell("first_turn_seconds", "{:.1f}"),
        "Loss gap": _cell("loss_gap", "{:.0e}"),
        "Against expert": _times("against_expert"),
        "Against baseline": _times("against_baseline"),
    },
    "memory": {
        "Case": _cell("case"),
        "Contender": _cell("contender"),
        "Peak memory, MB": _megabytes("peak_bytes"),
        "Against stock": _times("against_stock"),
    },
    "costs": {
        "Case": _cell("case"),
        "Contender": _cell("contender"),
        "Seconds": _cell("seconds", "{:.3g}"),
        "Share of the first's time": _cell("share", "{:.2f}"),
        "Peak, MB": _megabytes("peak_bytes"),
        "Note": _cell("note"),
    },
    "host": {
        "Contender": _cell("contender"),
        "Device": _cell("device"),
        "Launches": _cell("launches"),
        "Waits": _cell("waits"),
        "Host, ms": _cell("seconds", "{:.1f}", 1e-3),
        "Against baseline": _times("against_baseline"),
    },
}


def _header(kind: str) -> str:
    return f"\n| {' | '.join(_COLUMNS[kind])} |\n{'|---' * len(_COLUMNS[kind])}|"


def table_line(kind: str, row: Row) -> str:
    return f"| {' | '.join(cell(row) for cell in _COLUMNS[kind].values())} |"


def _chosen(names: list[str]) -> list[tuple[str, str]]:
    known = list(dict.fromkeys([*itertools.chain(*_NAMES.values()), *_NAMES]))
    for name in names:
        if name not in known:
            raise ConfigError(
                f"no benchmark is called {name!r}.{suggestion(name, known)} There are: {', '.join(known)}."
            )
    return [
        (kind, n) for kind, all_ in _NAMES.items() for n in all_ if not names or n in names or kind in names
    ]


def _device(asked: str | None, choices: Sequence[str]) -> str:
    """By default, the last of the choices that this host has."""
    available = [kind for kind in choices if devices.adapter(kind).runtime.is_available()]
    if asked and asked not in available:
        raise ConfigError(f"--device {asked}: torch finds no GPU.")
    return asked or available[-1]


def _machine(kind: str) -> dict[str, object]:
    device = devices.adapter(kind)
    versions = {"hyperacc": __version__, "torch": torch.__version__}
    for package in ("triton", "lightning", "transformers", "liger_kernel", "mmcv"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    kernels = native.describe() if device.is_host else devices.TRITON
    return {"device": device.name, "threads": torch.get_num_threads(), "kernels": kernels, **versions}


def _save(path: str | None, results: dict[str, Any]) -> None:
    try:
        if path:
            write_atomically(path, f"{json.dumps(results, indent=2)}\n".encode())
    except OSError as error:
        raise ConfigError(f"{path}: cannot write the results: {error.strerror}.") from None


def run(arguments: argparse.Namespace, device_choices: Sequence[str]) -> int:
    """Returns 1 if a benchmark failed. One whose library is missing is only skipped."""
    chosen = _chosen(arguments.names)
    arguments.device = _device(arguments.device, device_choices)
    resolve(dict(arguments.set))
    if arguments.baseline and not Path(arguments.baseline, "hyperacc", "__init__.py").is_file():
        raise ConfigError(f"--baseline {arguments.baseline}: no hyperacc is installed in that folder.")
    if arguments.baseline and not contender.has_lightning():
        raise ConfigError("--baseline runs the other release's callback, and so needs Lightning.")
    results: dict[str, Any] = {"version": FORMAT_VERSION, "machine": _machine(arguments.device)}
    results |= {kind: [] for kind in _NAMES} | {"skipped": {}, "failed": {}}
    _save(arguments.json, results)
    print(", ".join(f"{key} {value}" for key, value in results["machine"].items()))
    runners: dict[str, Callable[[str], Iterable[Row]]] = {
        "steps": functools.partial(steps.measure, arguments=arguments),
        "operators": functools.partial(operators.measure, arguments=arguments),
        "memory": lambda name: memory.CASES[name](arguments.device),
        "costs": lambda name: costs.CASES[name](arguments),
        "host": functools.partial(host.measure, arguments=arguments),
    }
    for kind, name in chosen:
        try:
            for row in runners[kind](name):
                if not results[kind]:
                    print(_header(kind))
                results[kind].append(row)
                print(table_line(kind, row), flush=True)
        except BrokenPipeError:
            raise
        except Exception as error:
            verdict = "skipped" if isinstance(error, ImportError) else "failed"
            results[verdict][name] = str(error) if isinstance(error, TrialError) else summary(error)
            print(f"{name} {verdict}: {results[verdict][name]}", file=sys.stderr)
        _save(arguments.json, results)
    return int(bool(results["failed"]))
