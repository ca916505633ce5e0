"""The host's NUMA nodes and cores, from sysfs."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable

from hyperacc.hardware import limits

Cpus = frozenset[int]


class Unsure(Exception):
    """The layout cannot be told with certainty, so nothing should be bound. The message says why."""


def parse_cpus(text: str) -> Cpus:
    """Reads the kernel's list format, as in "0-3,8"."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return frozenset(cpu for first, last in ranges for cpu in range(int(first), int(last or first) + 1))


def format_cpus(cpus: Iterable[int]) -> str:
    # Within a run of consecutive numbers, each is equally far from its position.
    runs = itertools.groupby(enumerate(sorted(cpus)), lambda pair: pair[1] - pair[0])
    spans = [[cpu for _, cpu in run] for _, run in runs]
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def nodes() -> dict[int, Cpus]:
    folders = (limits.ROOT / "sys/devices/system/node").glob("node[0-9]*")
    return dict(sorted((int(f.name[4:]), parse_cpus(limits.read(f / "cpulist"))) for f in folders))


def cores(cpus: Cpus) -> list[Cpus]:
    """The CPUs grouped by physical core, node by node."""
    folder = limits.ROOT / "sys/devices/system/cpu"
    siblings = (
        parse_cpus(limits.read(folder / f"cpu{cpu}/topology/thread_siblings_list")) | {cpu} for cpu in cpus
    )
    node_of = {cpu: node for node, members in nodes().items() for cpu in members}
    return sorted({core & cpus for core in siblings}, key=lambda core: (node_of.get(min(core), 0), min(core)))


def near_pci(address: str) -> Cpus | None:
    """The CPUs of a PCI device's node, or None where the firmware names no node."""
    node = limits.read(limits.ROOT / "sys/bus/pci/devices" / address / "numa_node")
    return nodes().get(int(node)) if node.isdecimal() else None
