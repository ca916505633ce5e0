"""The host's kind of CPU, its NUMA nodes and its cores."""

import functools
import itertools
import platform
import re
from collections.abc import Iterable
from pathlib import Path

from hyperacc.hardware import limits

_FIELDS = ("vendor_id", "cpu family", "model", "model name", "cache size", "CPU implementer", "CPU part")


@functools.cache
def cpu_identity() -> str:
    """Equal for hosts with the same kind of CPU, whatever they are called."""
    first = limits.read(Path("/proc/cpuinfo")).partition("\n\n")[0]
    lines = [line for line in first.splitlines() if line.partition(":")[0].strip() in _FIELDS]
    return "\n".join([platform.machine(), *(lines or [platform.processor()])])


def cpu_model() -> str:
    found = re.search(r"^model name\s*: (.*)", cpu_identity(), re.M)
    return found[1] if found else platform.processor() or platform.machine()


def has_bfloat16_instructions() -> bool:
    """AVX512-BF16, AMX or Arm's."""
    return "bf16" in limits.read(Path("/proc/cpuinfo"))


def is_intel() -> bool:
    return "GenuineIntel" in cpu_identity()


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
    lists = {cpu: limits.read(folder / f"cpu{cpu}/topology/thread_siblings_list") for cpu in cpus}
    siblings = (parse_cpus(text) | {cpu} for cpu, text in lists.items())
    node_of = {cpu: node for node, members in nodes().items() for cpu in members}
    return sorted({core & cpus for core in siblings}, key=lambda core: (node_of.get(min(core), 0), min(core)))


def near_pci(address: str) -> Cpus | None:
    """The CPUs of a PCI device's node, or None where the firmware names no node."""
    node = limits.read(limits.ROOT / "sys/bus/pci/devices" / address / "numa_node")
    return nodes().get(int(node)) if node.isdecimal() else None
