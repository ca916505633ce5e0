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
from hyperacc.hardware import devices, native, topology
from hyperacc.options import resolve
from hyperacc.options.kinds import suggestion
from hyperacc.runtime.files import write_atomically
from hyperacc.tools.bench import contender, costs, host, memory, mkl, operators, steps, tables
from hyperacc.tools.bench.workloads import ONLY_BY_NAME, WORKLOADS
from hyperacc.tools.harness.protocol import TrialError

FORMAT_VERSION = 1
_NAMES: dict[str, list[str]] = {
    "steps": list(WORKLOADS),
    "operators": list(operators.CASES),
    "memory": list(memory.CASES),
    "costs": list(costs.CASES),
    "host": ["narrow_llama"],
}


def _chosen(names: list[str]) -> list[tuple[str, str]]:
    known = list(dict.fromkeys([*itertools.chain(*_NAMES.values()), *_NAMES]))
    for name in names:
        if name not in known:
            raise ConfigError(
                f"no benchmark is called {name!r}.{suggestion(name, known)} There are: {', '.join(known)}."
            )
    kinds = [kind for kind in _NAMES if kind in names or not names]
    return [
        (kind, name)
        for kind, of_kind in _NAMES.items()
        for name in of_kind
        if name in names or (kind in kinds and name not in ONLY_BY_NAME)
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
    for package in ("triton", "lightning", "transformers", "peft", "trl", "liger_kernel", "mmcv"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    kernels = native.describe() if device.is_host else devices.TRITON
    cpu = {"processor": topology.cpu_model(), "threads": torch.get_num_threads(), "mkl": mkl.describe()}
    return {"device": device.name, **cpu, "kernels": kernels, **versions}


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
    results["settings"] = {key: vars(arguments)[key] for key in ("turns", "precision", "set", "scale")}
    results |= {kind: [] for kind in _NAMES} | {"skipped": {}, "failed": {}}
    _save(arguments.json, results)
    print(", ".join(f"{key} {value}" for key, value in results["machine"].items()))
    runners: dict[str, Callable[[str], Iterable[tables.Row]]] = {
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
                    print(tables.header(kind))
                results[kind].append(row)
                print(tables.line(kind, row), flush=True)
                _save(arguments.json, results)
        except (BrokenPipeError, ConfigError):
            raise
        except Exception as error:
            verdict = "skipped" if isinstance(error, ImportError) else "failed"
            results[verdict][name] = str(error) if isinstance(error, TrialError) else summary(error)
            print(f"{name} {verdict}: {results[verdict][name]}", file=sys.stderr)
        _save(arguments.json, results)
    return int(bool(results["failed"]))
