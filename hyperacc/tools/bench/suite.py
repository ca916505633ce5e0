"""Runs the benchmarks that were asked for, and prints and saves each row as it comes."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.metadata
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from hyperacc import __version__
from hyperacc.errors import ConfigError, summary
from hyperacc.hardware import devices, native
from hyperacc.options import resolve
from hyperacc.options.kinds import suggestion
from hyperacc.runtime.files import write_atomically
from hyperacc.tools.bench import memory, operators, steps, tables
from hyperacc.tools.bench.workloads import WORKLOADS
from hyperacc.tools.harness.results import TrialError

FORMAT_VERSION = 1
_NAMES: dict[str, list[str]] = {
    "steps": list(WORKLOADS),
    "operators": list(operators.CASES),
    "memory": ["memory"],
}


def _chosen(names: list[str]) -> list[tuple[str, str]]:
    known = [*_NAMES["steps"], *_NAMES["operators"], *_NAMES]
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


def _machine(device: devices.Device) -> dict[str, object]:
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
    results: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "machine": _machine(devices.adapter(arguments.device)),
    }
    results |= {kind: [] for kind in _NAMES} | {"skipped": {}, "failed": {}}
    _save(arguments.json, results)
    print(", ".join(f"{key} {value}" for key, value in results["machine"].items()))
    runners: dict[str, Callable[[str], Iterable[tables.Row]]] = {
        "steps": functools.partial(steps.measure, arguments=arguments),
        "operators": functools.partial(operators.measure, arguments=arguments),
        "memory": lambda _: memory.measure(arguments.device),
    }
    for kind, name in chosen:
        try:
            for row in runners[kind](name):
                if not results[kind]:
                    print(tables.header(kind))
                results[kind].append(row)
                print(tables.line(kind, row), flush=True)
        except BrokenPipeError:
            raise
        except Exception as error:
            verdict = "skipped" if isinstance(error, ImportError) else "failed"
            results[verdict][name] = str(error) if isinstance(error, TrialError) else summary(error)
            print(f"{name} {verdict}: {results[verdict][name]}", file=sys.stderr)
        _save(arguments.json, results)
    return int(bool(results["failed"]))
