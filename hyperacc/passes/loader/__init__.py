"""`dataloader`: workers, prefetch and pinned memory, where they leave the samples as they are."""

from __future__ import annotations

import copy
import functools
import multiprocessing
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from hyperacc import compat
from hyperacc.hardware import devices
from hyperacc.log import logger
from hyperacc.passes.base import DETERMINISTIC, Declined, Pass, Phase, counted
from hyperacc.passes.loader import budget, survey, trial

#: Passing a batch between processes costs about this much, so a faster one gains nothing.
_FASTEST_BATCH = 0.5e-3
#: Seconds that an epoch's loading must take to repay the start of one more worker.
_WORKER_START = 0.05


def copy_of(loader: Any) -> Any:
    """A shallow copy that keeps the subclass, dataset and samplers."""
    if not isinstance(loader, DataLoader) or hasattr(loader, "base_dataloader"):
        return loader  # the pass declines these
    twin = copy.copy(loader)
    compat.reset_loader(twin)
    return twin


class _Deferred:
    """Starts the workers at the first batch.

    Lightning makes the first epoch's iterator before `on_train_start` and `on_train_epoch_start`.
    Workers started then would miss what those hooks do to the dataset or the sampler.
    """

    def __init__(self, loader: Any, start: Callable[[], Iterator[Any]]) -> None:
        self._loader, self._start = loader, start

    @functools.cached_property
    def _iterator(self) -> Iterator[Any]:
        return self._start()

    def __iter__(self) -> _Deferred:
        return self

    def __next__(self) -> Any:
        return next(self._iterator)

    def __len__(self) -> int:
        return len(self._loader)


class Loader(Pass):
    name = "dataloader"
    phase = Phase.LOADER

    def declines(self, target: Any) -> str | None:
        if hasattr(target, "base_dataloader"):
            return "Accelerate has already prepared the loader"
        return (
            None if isinstance(target, DataLoader) else f"{type(target).__name__} is not a torch DataLoader"
        )

    def apply(self, target: Any) -> None:
        self._trial = functools.cache(lambda: trial.run(target))
        try:
            workers, why = self._workers(target)
            changes = self._changes(target, workers)
        finally:
            del self._trial  # it holds the loader
        if not changes:
            raise Declined(f"kept {counted(workers, 'worker')}: {why}")
        before = {name: getattr(target, name) for name in changes}
        vars(target).update(changes)  # DataLoader refuses to assign some of these
        self.edits.on_undo_with(target, lambda loader: vars(loader).update(before))
        if workers and before.get("num_workers") == 0:
            compat.start_workers_lazily(target, _Deferred)
            self.edits.on_undo_with(target, compat.start_workers_eagerly)
        shown = [name for name in ("num_workers", "prefetch_factor", "pin_memory") if name in changes]
        self.outcome.note(
            ", ".join(f"{name} {before[name]} -> {changes[name]}" for name in shown) + f" ({why})"
        )
        if "num_workers" in changes:
            self.outcome.note("random augmentation, and later draws, may differ from stock")
        self.outcome.done = True

    def _prefetch(self, loader: Any) -> int:
        wanted, own = self.options["dataloader_prefetch"], loader.prefetch_factor
        if wanted < 0 or (own and not self.options.was_set("dataloader_prefetch")):
            return own or 2
        return wanted

    def _changes(self, loader: Any, workers: int) -> dict[str, Any]:
        wanted: dict[str, Any] = {
            "num_workers": workers,
            "prefetch_factor": self._prefetch(loader) if workers else None,
        }
        if not workers and loader.num_workers:
            wanted |= {"persistent_workers": False, "timeout": 0}
        if workers and not loader.num_workers and not _is_framework_seeding(loader.worker_init_fn):
            # It never ran in the stock job, and one that seeds by worker id would repeat every epoch.
            wanted["worker_init_fn"] = None
        if self.options["dataloader_no_pin_memory"]:
            wanted["pin_memory"] = False
        elif workers and devices.adapter(self.job.device).pins_memory and not loader.pin_memory:
            wanted["pin_memory"] = (
                not _is_stream(loader) and not self._hazard(loader) and self._trial().pinnable
            )
        return {name: value for name, value in wanted.items() if getattr(loader, name) != value}

    def _hazard(self, loader: Any) -> str | None:
        return survey.hazard(survey.reachable(loader.dataset, loader.collate_fn))

    def _workers(self, loader: Any) -> tuple[int, str]:
        """The number of workers to use, and why."""
        own, wanted = loader.num_workers, self.options["dataloader_workers"]
        chosen = self.options.was_set("dataloader_workers")
        if wanted < 0 or (chosen and wanted == own):
            return own, f"dataloader_workers is {wanted}"
        if _is_stream(loader):
            return own, "the samples of an iterable or stateful loader depend on the worker count"
        if not chosen:
            wanted = min(wanted, budget.spare_cpus(self.job))
            if reason := self._against_more(loader, wanted):
                return own, reason
        if problem := self._hazard(loader) or (wanted > own and self._trial().problem):
            return own, f"the dataset must stay as it is, because {problem}"
        if wanted < own:
            return wanted, "as set"
        allowed = budget.memory_limits(self.job, self._trial(), self._prefetch(loader))
        if chosen:
            for kind in (kind for kind, count in allowed.items() if count < wanted):
                logger.warning("[dataloader] %s may be too small for %d workers.", kind.capitalize(), wanted)
            return wanted, "as set"
        allowed |= {"spare CPUs and the ceiling": wanted, "the number of batches": _length(loader) or wanted}
        measured = self._trial()
        if self.auto and not measured.draws_random:  # otherwise timing would decide which numbers are drawn
            if measured.batch_seconds < _FASTEST_BATCH:
                return own, "its batches load too quickly to gain"
            if length := _length(loader):
                allowed["the length of an epoch"] = int(length * measured.batch_seconds / _WORKER_START)
        limit = min(allowed, key=allowed.__getitem__)
        return max(own, allowed[limit]), f"limited by {limit}"

    def _against_more(self, loader: Any, affordable: int) -> str | None:
        if affordable <= loader.num_workers:
            return "no further CPU is spare" + (" beside the model's threads" * (self.job.device == "cpu"))
        if self.must_keep_random_draws:
            return DETERMINISTIC
        guarded = loader.num_workers or multiprocessing.parent_process() is not None
        if self.auto and trial.context(loader).get_start_method() != "fork" and not guarded:
            return "workers would import the script again (no fork); set dataloader_workers"
        return None


def _is_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, IterableDataset) or hasattr(loader, "load_state_dict")


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _is_framework_seeding(function: Any) -> bool:
    module = getattr(getattr(function, "func", function), "__module__", None) or ""
    return module.startswith(("lightning", "transformers"))
