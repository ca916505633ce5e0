"""The CPUs, memory and shared memory that this job may use, a container's limits included."""

import contextlib
import os
import re
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

#: Where /proc, /sys and /dev are found.
ROOT = Path("/")
#: How allocators and loader workers say that memory has run out.
OUT_OF_MEMORY = re.compile(
    r"out ?of ?memory|MemoryError|DefaultCPUAllocator|can(no|')t allocate memory|bad_alloc"
    r"|insufficient shared memory|Bus error",
    re.I,
)


class Gauge(NamedTuple):
    """One way in which a job's memory is counted and limited, in bytes."""

    used: int
    #: The part of that which allocations hold.
    live: int
    peak: int
    free: int


def read(path: Path) -> str:
    """A kernel file's text, or nothing where it is missing or denied."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = read(path)
    return int(text) if text.isdecimal() else None


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's control group and its ancestors, any of which may hold the limit (v1 and v2)."""
    for line in read(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = ROOT / "sys/fs/cgroup" / (controller if controllers else "")
        relative = Path(group.lstrip("/"))
        yield from (mount / part for part in (relative, *relative.parents))


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def cpu_quota() -> int | None:
    """How many CPUs' worth of time the control group grants, or None without a quota."""
    quotas = []
    for group in _cgroups("cpu"):
        fields = read(group / "cpu.max").split()
        quota, period = fields or (read(group / "cpu.cfs_quota_us"), read(group / "cpu.cfs_period_us"))
        if quota.isdecimal() and period.isdecimal():
            quotas.append(max(1, int(quota) // int(period)))
    return min(quotas, default=None)


def cpu_seconds() -> float:
    """The CPU time of this process and of all that it has started."""
    seconds = 0.0
    for process in (own := psutil.Process(), *own.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            times = process.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
    return seconds


def memory() -> tuple[int, int]:
    """Bytes in total and bytes still available."""
    host = psutil.virtual_memory()
    total, available = host.total, host.available
    for group in _cgroups("memory"):
        limit = _number(group / "memory.max") or _number(group / "memory.limit_in_bytes")
        if limit is None or limit >= host.total:
            continue
        used = _number(group / "memory.current") or _number(group / "memory.usage_in_bytes") or 0
        # The page cache counts as used, but its inactive part is given up on demand.
        stat = dict(line.split()[:2] for line in read(group / "memory.stat").splitlines())
        cache = int(stat.get("total_inactive_file", stat.get("inactive_file", 0)))
        total, available = min(total, limit), min(available, max(0, limit - used + cache))
    return total, available


def peak_resident() -> int:
    """This process's largest resident set in bytes, or its present one where /proc does not tell."""
    # getrusage will not do: its maximum starts at the size of the parent process.
    _, found, rest = read(ROOT / "proc/self/status").partition("VmHWM:")
    return int(rest.split()[0]) * 1024 if found else psutil.Process().memory_info().rss


def has_address_limit() -> bool:
    """True under `ulimit -v` or `ulimit -d`."""
    kinds = resource.RLIMIT_AS, resource.RLIMIT_DATA
    return any(resource.getrlimit(kind)[0] != resource.RLIM_INFINITY for kind in kinds)


def gauges(allocated: int | None, free: int) -> list[Gauge]:
    """The resident set, and the address space where `ulimit -v` or `ulimit -d` limits that."""
    found = re.findall(r"^(Vm\w+):\s*(\d+) kB", read(ROOT / "proc/self/status"), re.M)
    sizes = {name: int(kilobytes) << 10 for name, kilobytes in found}
    resident = sizes.get("VmRSS") or psutil.Process().memory_info().rss
    result = [Gauge(resident, min(allocated or resident, resident), sizes.get("VmHWM", resident), free)]
    for kind, name in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY and (used := sizes.get(name)):
            peak = used + sizes.get("VmPeak", 0) - sizes["VmSize"]
            result.append(Gauge(used, allocated or used, peak, limit - used))
    return result


def shared_memory() -> int | None:
    """Free bytes in /dev/shm, through which workers pass batches. None where there is no such limit."""
    try:
        return shutil.disk_usage(ROOT / "dev/shm").free
    except OSError:
        return None
