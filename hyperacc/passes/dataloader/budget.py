"""How many workers a rank has room for."""

import torch

from hyperacc.hardware import affinity, limits
from hyperacc.passes.base import Job

#: The share of free memory and shared memory for one loader. A validation loader may run beside it.
_MEMORY_SHARE = 0.5
#: What a worker is taken to need for itself, and a batch that we have not seen.
ASSUMED_BYTES = 256 * 2**20


def _ranks_on_host(job: Job) -> int:
    if job.ranks.local_size:
        return job.ranks.local_size
    devices = job.device.count() if job.device else 0
    return min(job.ranks.world_size, devices) if devices else job.ranks.world_size


def rank_cpus(job: Job) -> int:
    share = len(limits.allowed_cpus()) // (1 if affinity.is_bound() else _ranks_on_host(job))
    return min(share, quota // _ranks_on_host(job)) if (quota := limits.cpu_quota()) else share


def spare_cpus(job: Job) -> int:
    """CPUs of this rank that neither the model nor the training loop needs."""
    return max(0, rank_cpus(job) - (torch.get_num_threads() if job.device and job.device.is_host else 1))


def workers_by_memory(job: Job, batch_bytes: int, worker_bytes: int, prefetch_factor: int) -> dict[str, int]:
    """The number of workers that each kind of memory allows."""
    batch = max(1, batch_bytes)

    def workers(free: int, each: int) -> int:
        # Besides the batches in flight, one is being trained on and the framework may hold the next.
        return max(0, int(free * _MEMORY_SHARE / _ranks_on_host(job) - 2 * batch) // each)

    _, available = limits.memory()
    allowed = {"memory": workers(available, worker_bytes + batch * (prefetch_factor + 1))}
    if (shared := limits.shared_memory()) is not None:
        allowed["shared memory"] = workers(shared, batch * prefetch_factor)
    return allowed
