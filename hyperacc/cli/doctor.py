"""Check the installation, and show the hardware, its matmul speed, its limits and the options in effect."""

import argparse
import importlib.metadata
import json
import platform
from typing import Any

from hyperacc import __version__
from hyperacc.errors import summary
from hyperacc.options import Options, is_disabled, resolve
from hyperacc.options.resolve import DISABLE
from hyperacc.runtime import startup_hook

_PACKAGES = ("torch", "triton", "torch_npu", "lightning", "pytorch-lightning", "accelerate", "transformers")
_FORMATS = ("float32", "bfloat16", "float16")


def count(text: str) -> int:
    if not 0 < int(text) <= 4096:
        raise ValueError(text)
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", metavar="FILE", help="a YAML or TOML file of options")
    add("--json", action="store_true", help="print JSON, for a bug report")
    add("--all", action="store_true", help="list every option, and not only those that are set")
    add(
        "--ranks",
        type=count,
        metavar="N",
        help="show the CPU cores of this many ranks (default: one per device)",
    )


def _versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"hyperacc": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = None
    return found


def _speeds() -> dict[str, float]:
    """GFLOP/s of torch's matrix product."""
    from hyperacc.hardware import devices, precision

    return {name: round(precision.gflops(name, devices.likely_device()), 1) for name in _FORMATS}


def _hardware() -> dict[str, object]:
    import torch

    from hyperacc.hardware import devices, hccl, heap, topology

    device = devices.likely_device()
    return {
        "cpu": topology.cpu_model(),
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
        "startup_hook_runs": startup_hook.runs(),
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


def _trials() -> dict[str, str]:
    from hyperacc.tools.harness import sandbox
    from hyperacc.tools.harness.protocol import TrialError

    try:
        with sandbox.best() as chosen:
            return {"sandbox": chosen.name}
    except TrialError:
        return {"sandbox": "none, so verify and tune need --allow-writes"}


def _cpu_plan(ranks: int | None) -> dict[str, str]:
    from hyperacc.hardware import affinity, locate, topology
    from hyperacc.runtime.ranks import current

    kind, launched = locate.present(), current()
    try:
        ranks = ranks or (launched.local_size if launched.local_size != 1 else None)
        ranks = ranks or (1 if locate.is_host(kind) else max(1, len(locate.near_devices(kind))))
        shares = affinity.plan(kind, range(ranks), affinity.job_cpus())
    except topology.Unsure as reason:
        return {"skipped": str(reason)}
    return {f"rank {rank}": topology.format_cpus(cpus) for rank, cpus in enumerate(shares)}


def _fast_at(speeds: dict[str, Any]) -> str:
    if "error" in speeds:
        return "unknown"
    base, others = speeds["float32"], []
    for name in _FORMATS[1:]:
        ratio = max(speeds[name], 0.1) / base
        others.append(f"{name} is {max(ratio, 1 / ratio):.1f}x as {'fast' if ratio >= 1 else 'slow'}")
    fastest = max(speeds, key=speeds.__getitem__)
    return f"{fastest}. float32 products reach {base:,.0f} GFLOP/s; {', '.join(others)}"


def _verdict(facts: dict[str, Any], options: Options) -> str:
    problems = [f"{section}: {found['error']}" for section, found in facts.items() if "error" in found]
    kernels, accelerators = facts["kernels"], facts["hardware"].get("devices")
    if is_disabled():
        problems.append(f"{DISABLE} turns everything off")
    if (backend := kernels.get("gpu" if accelerators else "cpu", "")).startswith("reference"):
        problems.append(f"the kernels are missing, and operators run on their {backend}")
    if "error" not in kernels and not kernels["startup_hook"]:
        problems.append("the start-up hook is missing, so the launchers cannot reach a job. Install it again")
    elif kernels.get("startup_hook_runs") is False:
        problems.append(
            "Python does not run the start-up hook, so use `hyperacc run`, not `accelerate --config`"
        )
    if options.warnings:
        problems.append("an option is misspelled, as the last lines show")
    if problems:
        return f"needs attention: {'; '.join(problems)}"
    return "ready. `hyperacc verify -- COMMAND` measures what it does for your job"


def _opening(facts: dict[str, Any], options: Options) -> dict[str, str]:
    from hyperacc.hardware import limits, topology

    opening = {"cpu": f"{topology.cpu_model()}, {len(limits.allowed_cpus())} available"}
    if accelerators := facts["hardware"].get("devices"):
        opening["devices"] = ", ".join(
            f"{accelerators.count(name)} x {name}" for name in dict.fromkeys(accelerators)
        )
    return opening | {"fast_at": _fast_at(facts["gflops"]), "verdict": _verdict(facts, options)}


def main(arguments: argparse.Namespace) -> int:
    options = resolve(config=arguments.config)
    sections = {
        "versions": _versions,
        "hardware": _hardware,
        "gflops": _speeds,
        "kernels": _kernels,
        "limits": _limits,
        "trials": _trials,
        "cpu_plan": lambda: _cpu_plan(arguments.ranks),
    }
    facts: dict[str, Any] = {}
    for name, gather in sections.items():
        try:
            facts[name] = gather()
        except Exception as error:  # a broken install is when this command is needed most
            facts[name] = {"error": summary(error)}
    opening = _opening(facts, options)
    if arguments.json:
        chosen = {
            name: {"value": value, "source": options.sources[name]} for name, value in options.values.items()
        }
        print(
            json.dumps(
                {"summary": opening} | facts | {"options": chosen, "warnings": options.warnings}, indent=2
            )
        )
        return 0
    facts["options"] = {
        name: f"{'unset' if value is None else value!s:<18} {options.sources[name]}"
        for name, value in options.values.items()
        if arguments.all or options.was_set(name)
    } or {"all at their defaults": "--all lists them"}
    for name, text in opening.items():
        print(f"{name.replace('_', ' '):<9}{text}")
    print()
    del facts["gflops"]
    for section, entries in facts.items():
        print(section.replace("_", " "))
        for name, value in entries.items():
            print(f"  {name:<38} {'none' if value in (None, []) else value}")
    for warning in options.warnings:
        print(f"warning: {warning}")
    return 0
