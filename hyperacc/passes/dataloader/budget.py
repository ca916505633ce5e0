"""How many workers a rank can afford."""

from __future__ import annotations

import torch

from hyperacc.hardware import affinity, limits
from hyperacc.passes.base import Job
from hyperacc.passes.dataloader.trial import Trial

#: The share of free memory and shared memory for one loader. A validation loader may run beside it.
_SHARE = 0.5


def ranks_on_host(job: Job) -> int:
    if job.ranks.local_size:
        return job.ranks.local_size
    devices = job.device.count() if job.device else 0
    return min(job.ranks.world_size, devices) if devices else job.ranks.world_size


def spare_cpus(job: Job) -> int:
    """CPUs of this rank that neither the model nor the training loop needs."""
    share = len(limits.allowed_cpus()) // (1 if affinity.is_bound() else ranks_on_host(job))
    if quota := limits.cpu_quota():
        share = min(share, quota // ranks_on_host(job))
    return max(0, share - (torch.get_num_threads() if job.device and job.device.is_host else 1))


def memory_limits(job: Job, trial: Trial, prefetch: int) -> dict[str, int]:
    """The number of workers that each kind of memory allows."""
    batch = max(1, trial.batch_bytes)

    def workers(free: int, each: int) -> int:
        # Besides the batches in flight, one is being trained on and the framework may hold the next.
        return max(0, int(free * _SHARE / ranks_on_host(job) - 2 * batch) // each)

    allowed = {"memory": workers(limits.memory()[1], trial.worker_bytes + batch * (prefetch + 1))}
    if (shared := limits.shared_memory()) is not None:
        allowed["shared memory"] = workers(shared, batch * prefetch)
    return allowed
