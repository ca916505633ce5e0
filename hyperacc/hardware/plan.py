"""Divides the job's CPUs among the ranks of a host."""

from __future__ import annotations

import os
from collections.abc import Sequence

from hyperacc.hardware import locate, topology
from hyperacc.hardware.topology import Cpus, Unsure
from hyperacc.runtime.ranks import Ranks


def device_indices(kind: str, ranks: Ranks, own_index: int | None, given: Sequence[int]) -> list[int]:
    """The visible device of each rank on this host. An entry point may have `given` them all."""
    size, rank = ranks.local_size, ranks.local_rank
    if size is None and not locate.is_host(kind):
        size = min(ranks.world_size, len(locate.near_devices(kind)))
    elif size is None and os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost", "::1"):
        size = ranks.world_size
    if size is None or rank >= size:
        raise Unsure("the number of ranks on this host is not known; set LOCAL_WORLD_SIZE")
    if locate.is_host(kind):
        return list(range(size))
    if len(given) == size:
        return list(given)
    if size == 1:
        return [own_index or 0]
    if own_index not in (None, rank):
        raise Unsure(f"local rank {rank} uses device {own_index}, so the other ranks' devices are not known")
    return list(range(size))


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
