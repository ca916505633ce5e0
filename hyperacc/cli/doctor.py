"""Show versions, hardware, limits, the CPU plan and each effective option with its source."""

import argparse
import importlib.metadata
import json
import platform
from typing import Any

from hyperacc import __version__
from hyperacc.errors import summary
from hyperacc.options import resolve
from hyperacc.runtime import startup_hook

_PACKAGES = ("torch", "triton", "torch_npu", "lightning", "pytorch-lightning", "accelerate", "transformers")


def count(text: str) -> int:
    if not 0 < int(text) <= 4096:
        raise ValueError(text)
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", metavar="FILE", help="a YAML or TOML file of options")
    add("--json", action="store_true", help="print JSON, for a bug report")
    add("--ranks", type=count, help="ranks on this host to plan for (default: one per device)")


def _versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"hyperacc": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = None
    return found


def _hardware() -> dict[str, object]:
    import torch

    from hyperacc.hardware import devices, hccl, heap, topology

    device = devices.likely_device()
    return {
        "system": platform.platform(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "numa_nodes": {node: topology.format_cpus(cpus) for node, cpus in topology.nodes().items()},
        "huge_pages": heap.huge_page_mode(),
        "device": device.kind,
        "atlas_product": hccl.product(),
        "devices": [devices.adapter(device.kind, index).name for index in range(device.count())],
    }


def _kernels() -> dict[str, object]:
    from hyperacc.hardware import devices, native

    return {
        "cpu": f"C++ ({native.describe()})" if native.available() else f"reference: {native.describe()}",
        "gpu": "triton" if devices.has_triton() else "reference: Triton is not installed",
        "startup_hook": startup_hook.find(),
    }


def _limits() -> dict[str, object]:
    from hyperacc.hardware import limits, topology

    total, available = limits.memory()
    shared = limits.shared_memory()
    return {
        "cpus": topology.format_cpus(limits.allowed_cpus()),
        "cpu_quota": limits.cpu_quota(),
        "memory_mb": total >> 20,
        "memory_available_mb": available >> 20,
        "shared_memory_mb": None if shared is None else shared >> 20,
    }


def _cpu_plan(ranks: int | None) -> dict[str, str]:
    from hyperacc.hardware import affinity, locate, topology
    from hyperacc.hardware.affinity import plan
    from hyperacc.runtime.ranks import current

    kind, launched = locate.present(), current()
    try:
        ranks = ranks or (launched.local_size if launched.local_size != 1 else None)
        ranks = ranks or (1 if locate.is_host(kind) else max(1, len(locate.near_devices(kind))))
        shares = plan(kind, range(ranks), affinity.job_cpus())
    except topology.Unsure as reason:
        return {"skipped": str(reason)}
    return {f"rank {rank}": topology.format_cpus(cpus) for rank, cpus in enumerate(shares)}


def main(arguments: argparse.Namespace) -> int:
    options = resolve(config=arguments.config)
    sections = {
        "versions": _versions,
        "hardware": _hardware,
        "kernels": _kernels,
        "limits": _limits,
        "cpu_plan": lambda: _cpu_plan(arguments.ranks),
    }
    facts: dict[str, Any] = {}
    for name, gather in sections.items():
        try:
            facts[name] = gather()
        except Exception as error:  # a broken install is when this command is needed most
            facts[name] = {"error": summary(error)}
    if arguments.json:
        chosen = {
            name: {"value": value, "source": options.sources[name]} for name, value in options.values.items()
        }
        print(json.dumps(facts | {"options": chosen, "warnings": options.warnings}, indent=2))
        return 0
    facts["options"] = {
        name: f"{'unset' if value is None else value!s:<18} {options.sources[name]}"
        for name, value in options.values.items()
    }
    for section, entries in facts.items():
        print(section.replace("_", " "))
        for name, value in entries.items():
            print(f"  {name:<38} {'none' if value in (None, []) else value}")
    for warning in options.warnings:
        print(f"warning: {warning}")
    return 0
