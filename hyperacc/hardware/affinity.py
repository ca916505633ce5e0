"""Divides the job's CPUs among the ranks of a host, and binds this process to its share."""

import contextlib
import multiprocessing
import os
from collections.abc import Sequence

from hyperacc.hardware import limits, locate, topology
from hyperacc.hardware.topology import Cpus, Unsure, format_cpus, parse_cpus
from hyperacc.runtime.edits import Edits


def plan(kind: str, indices: Sequence[int], allowed: Cpus) -> list[Cpus]:
    """Disjoint whole cores for each rank, where rank r uses the visible device `indices[r]`."""
    if locate.is_host(kind):
        return _split(allowed, len(indices))
    near = locate.near_devices(kind)
    pools = []
    for index in indices:
        if index >= len(near):
            raise Unsure(f"the host's ranks use device {index}, but this rank sees {len(near)} devices")
        if (cpus := near[index]) is None:
            raise Unsure(f"the firmware names no NUMA node for device {index}")
        if not cpus & allowed:
            raise Unsure(f"the job has no CPU on the NUMA node of device {index}")
        pools.append(cpus & allowed)
    distinct = set(pools)
    if sum(map(len, distinct)) != len(frozenset().union(*distinct)):
        raise Unsure("the devices' CPU lists overlap in part")
    shares = {pool: iter(_split(pool, pools.count(pool))) for pool in distinct}
    return [next(shares[pool]) for pool in pools]


def _split(cpus: Cpus, ranks: int) -> list[Cpus]:
    cores = topology.cores(cpus)
    if len(cores) < ranks:
        raise Unsure(f"{ranks} ranks would share {len(cores)} cores (CPUs {topology.format_cpus(cpus)})")
    cuts = [len(cores) * rank // ranks for rank in range(ranks + 1)]
    return [frozenset().union(*cores[cuts[rank] : cuts[rank + 1]]) for rank in range(ranks)]


#: "<the job's CPUs>;<the CPUs that we bound to>". Lightning starts the other ranks from rank 0, and
#: they must divide the job's CPUs, not the share that they inherit.
_VARIABLE = "HYPERACC_CPUS"


def is_bound() -> bool:
    """True if the current mask is one that we set, here or in a parent."""
    _, _, bound = os.environ.get(_VARIABLE, "").partition(";")
    return parse_cpus(bound) == limits.allowed_cpus()


def job_cpus() -> Cpus:
    job, _, _ = os.environ.get(_VARIABLE, "").partition(";")
    return parse_cpus(job) if is_bound() else frozenset(limits.allowed_cpus())


def bind(cpus: Cpus, edits: Edits) -> None:
    """Move every thread, and the loader workers that are already running. Later ones inherit the mask."""
    before = frozenset(limits.allowed_cpus())
    edits.set_variable(_VARIABLE, f"{format_cpus(job_cpus())};{format_cpus(cpus)}")
    if "KMP_AFFINITY" not in os.environ:
        edits.set_variable("KMP_AFFINITY", "disabled")  # or Intel's OpenMP resets the mask after a fork
    edits.on_undo(lambda: _move(before))
    _move(cpus)


def _move(cpus: Cpus) -> None:
    os.sched_setaffinity(0, cpus)
    for pid in (os.getpid(), *(child.pid for child in multiprocessing.active_children() if child.daemon)):
        with contextlib.suppress(FileNotFoundError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread), cpus)
