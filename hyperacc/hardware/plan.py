"""Divides the job's CPUs among the ranks of a host."""

from __future__ import annotations

from collections.abc import Sequence

from hyperacc.hardware import locate, topology
from hyperacc.hardware.topology import Cpus, Unsure


def plan(kind: str, indices: Sequence[int], allowed: Cpus) -> list[Cpus]:
    """Disjoint whole cores for each rank, where rank r uses the visible device `indices[r]`."""
    if kind == "cpu":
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
