"""`dataloader`: workers, prefetch and pinned memory, where they leave the samples as they are."""

import copy
import multiprocessing
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from hyperacc.compat.torch import dataloader as private
from hyperacc.hardware import affinity, limits
from hyperacc.passes.base import DETERMINISTIC, Declined, Job, Pass, counted
from hyperacc.passes.dataloader import dry_run, prefetch, samplers
from hyperacc.passes.dataloader.dry_run import DryRun
from hyperacc.passes.dataloader.object_graph import ObjectGraph
from hyperacc.runtime.log import logger

#: Passing a batch between processes costs about this much, so a faster one gains nothing.
_FASTEST_BATCH = 0.5e-3
#: Seconds that an epoch's loading must take to repay the start of one more worker.
_WORKER_START = 0.05
#: The share of free memory and shared memory for one loader. A validation loader may run beside it.
_MEMORY_SHARE = 0.5
_SAMPLER_STATE = "its sampler may have state, and other settings would read further ahead in it or less far"
NO_SPARE_CPU = "no further CPU is spare"


def copy_of(loader: object) -> object:
    """A shallow copy that keeps the subclass, dataset and samplers."""
    if not isinstance(loader, DataLoader) or hasattr(loader, "base_dataloader"):
        return loader  # the pass declines these
    twin = copy.copy(loader)
    private.forget_persistent_workers(twin)
    return twin


class Loader(Pass):
    _measured: DryRun | None = None

    def declines(self, target: object) -> str | None:
        if hasattr(target, "base_dataloader"):
            return "Accelerate has already prepared the loader"
        if not isinstance(target, DataLoader):
            return f"{type(target).__name__} is not a torch DataLoader"
        if prefetch.has_added_workers(target):
            return "a loader built from a tuned one shares its workers' settings"
        if not private.is_supported():
            return "this version of torch has a DataLoader that we do not know"
        return None

    def apply(self, target: DataLoader) -> None:
        workers, why = self._workers(target)
        changes = self._changes(target, workers)
        measured = self._dry_run(target) if workers > target.num_workers else None
        if not changes:
            raise Declined(f"kept {counted(workers, 'worker')}: {why}")
        before = {name: getattr(target, name) for name in changes}
        if measured and not target.num_workers:
            prefetch.add_workers(target, self._added_workers(target, workers, measured), self.edits)
            if "pin_memory" in changes:
                self._set(target, {"pin_memory": changes["pin_memory"]})
        else:
            self._set(target, changes)
        shown = [name for name in ("num_workers", "prefetch_factor", "pin_memory") if name in changes]
        changed = ", ".join(f"{name} {before[name]} -> {changes[name]}" for name in shown)
        self.outcome.note(f"{changed} ({why})")
        # Added workers report a later draw themselves. torch's own cannot, so their draws are assumed.
        if before.get("num_workers") or (measured and measured.draws_random):
            self.outcome.note(prefetch.DRAWS_DIFFER)
        self.outcome.details["workers"] = max(workers, self.outcome.details.get("workers", 0))
        self.outcome.done = True

    def _set(self, loader: DataLoader, changes: dict[str, Any]) -> None:
        before = {name: getattr(loader, name) for name in changes}
        vars(loader).update(changes)  # DataLoader refuses to assign some of these
        self.edits.on_undo_with(loader, lambda alive: vars(alive).update(before))

    def _dry_run(self, loader: DataLoader) -> DryRun:
        self._measured = self._measured or dry_run.run(loader)
        return self._measured

    def _added_workers(self, loader: DataLoader, count: int, measured: DryRun) -> prefetch.AddedWorkers:
        return prefetch.AddedWorkers(
            count=count,
            prefetch_factor=self._prefetch_factor(loader),
            context=dry_run.worker_context(loader),
            traits=measured.traits,
            timeout=dry_run.TIMEOUT + 100 * measured.batch_seconds,
            auto=self.auto and not self.options.was_set("dataloader_workers"),
            note=self.outcome.note,
        )

    def _prefetch_factor(self, loader: DataLoader) -> int:
        wanted, own = self.options["dataloader_prefetch"], loader.prefetch_factor
        if wanted < 0 or (own and not self.options.was_set("dataloader_prefetch")):
            return own or 2
        if own and own != wanted and _prefetches_stateful_sampler(loader):
            self.outcome.note(f"kept prefetch_factor {own}: {_SAMPLER_STATE}")
            return own
        return wanted

    def _changes(self, loader: DataLoader, workers: int) -> dict[str, Any]:
        wanted: dict[str, Any] = {
            "num_workers": workers,
            "prefetch_factor": self._prefetch_factor(loader) if workers else None,
        }
        if not workers and loader.num_workers:
            wanted |= {"persistent_workers": False, "timeout": 0}
        if self.options["dataloader_no_pin_memory"]:
            wanted["pin_memory"] = False
        elif workers and self.device.pins_memory and not loader.pin_memory:
            can_try = not _is_stream(loader) and not _why_unsafe_in_workers(loader)
            wanted["pin_memory"] = can_try and self._dry_run(loader).pinnable
        return {name: value for name, value in wanted.items() if getattr(loader, name) != value}

    def _workers(self, loader: DataLoader) -> tuple[int, str]:
        """The number of workers to use, and why."""
        own, wanted = loader.num_workers, self.options["dataloader_workers"]
        chosen = self.options.was_set("dataloader_workers")
        if wanted < 0 or (chosen and wanted == own):
            return own, f"dataloader_workers is {wanted}"
        if _is_stream(loader):
            return own, "the samples of an iterable or stateful loader depend on the worker count"
        if reason := _why_count_is_fixed(loader):
            return own, reason
        if not chosen:
            wanted = min(wanted, spare_cpus(self.job))
            if reason := self._why_no_more_workers(loader, wanted):
                return own, reason
        if problem := _why_unsafe_in_workers(loader) or (wanted > own and self._dry_run(loader).problem):
            return own, f"the dataset must stay as it is, because {problem}"
        if wanted < own:
            return wanted, "as set"
        measured = self._dry_run(loader)
        allowed = _workers_by_memory(self.job, measured, self._prefetch_factor(loader))
        if chosen:
            for kind in [kind.capitalize() for kind, count in allowed.items() if count < wanted]:
                logger.warning("[dataloader] %s may be too small for %d workers.", kind, wanted)
            return wanted, "as set"
        allowed |= {"spare CPUs and the ceiling": wanted, "the number of batches": _length(loader) or wanted}
        if self.must_keep_random_draws and measured.draws_random:
            return own, DETERMINISTIC
        if self.auto and not measured.draws_random:  # otherwise timing would decide which numbers are drawn
            if measured.batch_seconds < _FASTEST_BATCH:
                return own, "its batches load too quickly to gain"
            if length := _length(loader):
                allowed["the length of an epoch"] = int(length * measured.batch_seconds / _WORKER_START)
        limit = min(allowed, key=allowed.__getitem__)
        return max(own, allowed[limit]), f"limited by {limit}"

    def _why_no_more_workers(self, loader: DataLoader, affordable: int) -> str | None:
        if affordable <= loader.num_workers:
            where = " beside the model's threads" if self.device.is_host else ""
            return NO_SPARE_CPU + where
        if self.must_keep_random_draws and loader.num_workers:  # nothing checks torch's own workers
            return DETERMINISTIC
        # A script that already starts processes, or runs in one, has its `__main__` guard.
        guarded = loader.num_workers or multiprocessing.parent_process() is not None
        if self.auto and dry_run.worker_context(loader).get_start_method() != "fork" and not guarded:
            return "workers would import the script again (no fork); set dataloader_workers"
        return None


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


def _workers_by_memory(job: Job, measured: DryRun, prefetch_factor: int) -> dict[str, int]:
    """The number of workers that each kind of memory allows."""
    batch = max(1, measured.batch_bytes)

    def workers(free: int, each: int) -> int:
        # Besides the batches in flight, one is being trained on and the framework may hold the next.
        return max(0, int(free * _MEMORY_SHARE / _ranks_on_host(job) - 2 * batch) // each)

    _, available = limits.memory()
    allowed = {"memory": workers(available, measured.worker_bytes + batch * (prefetch_factor + 1))}
    if (shared := limits.shared_memory()) is not None:
        allowed["shared memory"] = workers(shared, batch * prefetch_factor)
    return allowed


def _why_unsafe_in_workers(loader: DataLoader) -> str | None:
    return ObjectGraph(loader.dataset, loader.collate_fn).why_unsafe_in_workers()


def _is_stream(loader: DataLoader) -> bool:
    return isinstance(loader.dataset, IterableDataset) or hasattr(loader, "load_state_dict")


def _prefetches_stateful_sampler(loader: DataLoader) -> bool:
    """The user's own workers are torch's, which advance the real sampler by `workers * prefetch` batches."""
    sampler = samplers.index_sampler(loader)
    return bool(loader.num_workers) and not _is_stream(loader) and not samplers.has_fixed_order(sampler)


def _why_count_is_fixed(loader: DataLoader) -> str | None:
    if loader.num_workers:
        return _SAMPLER_STATE if _prefetches_stateful_sampler(loader) else None
    if private.makes_own_iterator(loader):
        return f"{type(loader).__name__} makes its own iterator"
    if "fork" not in multiprocessing.get_all_start_methods():
        return "the sampler's next indices cannot be known without fork"
    return None


def _length(loader: DataLoader) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


PASS = Loader
