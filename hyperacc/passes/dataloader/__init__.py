"""`dataloader`: workers, prefetch and pinned memory, where they leave the samples as they are."""

import contextlib
import copy
import multiprocessing
from typing import Any

import psutil
from torch.utils.data import DataLoader, IterableDataset

from hyperacc.compat.torch import dataloader as private
from hyperacc.errors import summary
from hyperacc.passes.base import DETERMINISTIC, Declined, Pass, counted
from hyperacc.passes.dataloader import budget, recipes, samplers, unshareable, worker_count
from hyperacc.passes.dataloader.known import UnknownError
from hyperacc.passes.dataloader.read_ahead import ASK_FOR_WORKERS, DRAWS_DIFFER, ReadAhead

_SAMPLER_STATE = "its sampler may have state or follow training, and workers read ahead in it"


def copy_of(loader: object) -> object:
    """A shallow copy that keeps the subclass, dataset and samplers."""
    if not isinstance(loader, DataLoader) or hasattr(loader, "base_dataloader"):
        return loader  # the pass declines these
    twin = copy.copy(loader)
    private.forget_persistent_workers(twin)
    return twin


class Loader(Pass):
    def declines(self, target: object) -> str | None:
        if hasattr(target, "base_dataloader"):
            return "Accelerate has already prepared the loader"
        if not isinstance(target, DataLoader):
            return f"{type(target).__name__} is not a torch DataLoader"
        if worker_count.is_tuned(target):
            return "a loader built from a tuned one shares its workers' settings"
        if not private.is_supported():
            return "this version of torch has a DataLoader that we do not know"
        return None

    @property
    def _was_asked(self) -> bool:
        """Whether the user has asked for torch's workers, as they would by hand."""
        return not self.auto or self.options.was_set("dataloader_workers")

    def apply(self, target: DataLoader) -> None:
        own, prefetch_factor = target.num_workers, self._prefetch_factor(target)
        workers, why = self._workers(target, prefetch_factor)
        changes = self._changes(target, workers, prefetch_factor)
        if not changes:
            raise Declined(f"kept {counted(workers, 'worker')}: {why}")
        shown = [name for name in ("num_workers", "prefetch_factor", "pin_memory") if name in changes]
        changed = ", ".join(f"{name} {getattr(target, name)} -> {changes[name]}" for name in shown)
        self.outcome.note(f"{changed} ({why})")
        if workers and not own and not self._was_asked:
            read_ahead = ReadAhead(workers, prefetch_factor, self.job, self.outcome)
            worker_count.change(target, changes, read_ahead, self.edits)
            self.outcome.waiting = True  # each epoch's first batch decides how many start
            return
        worker_count.change(target, changes, None, self.edits)
        if workers != own:
            self.outcome.note(DRAWS_DIFFER)
        self.outcome.details["workers"] = max(workers, self.outcome.details.get("workers", 0))
        self.outcome.done = True

    def _may_read_ahead(self, loader: DataLoader) -> bool:
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        return samplers.has_fixed_order(sampler, trusting=self._was_asked)

    def _prefetch_factor(self, loader: DataLoader) -> int:
        wanted, own = self.options["dataloader_prefetch"], loader.prefetch_factor
        if wanted < 0 or (own and not self.options.was_set("dataloader_prefetch")):
            return own or 2
        if own and own != wanted and not (_is_stream(loader) or self._may_read_ahead(loader)):
            self.outcome.note(f"kept prefetch_factor {own}: {_SAMPLER_STATE}")
            return own
        return wanted

    def _changes(self, loader: DataLoader, workers: int, prefetch_factor: int) -> dict[str, Any]:
        wanted: dict[str, Any] = {
            "num_workers": workers,
            "prefetch_factor": prefetch_factor if workers else None,
        }
        if not workers and loader.num_workers:
            wanted |= {"persistent_workers": False, "timeout": 0}
        if self.options["dataloader_no_pin_memory"]:
            wanted["pin_memory"] = False
        elif workers and self.device.pins_memory and not _is_stream(loader):
            wanted["pin_memory"] = True
        return {name: value for name, value in wanted.items() if getattr(loader, name) != value}

    def _workers(self, loader: DataLoader, prefetch_factor: int) -> tuple[int, str]:
        """The number of workers to use, and why."""
        own, wanted = loader.num_workers, self.options["dataloader_workers"]
        is_set = self.options.was_set("dataloader_workers")
        if wanted < 0 or (is_set and wanted == own):
            return own, f"dataloader_workers is {wanted}"
        if reason := _why_count_is_fixed(loader):
            return own, reason
        if self.must_keep_random_draws and not is_set:
            return own, f"{DETERMINISTIC}; {ASK_FOR_WORKERS}"
        is_torchs = own or self._was_asked
        if reason := self._why_not_torchs_workers(loader) if is_torchs else _why_no_read_ahead(loader):
            return own, reason
        if is_set:
            return wanted, "as set"
        allowed = {"the ceiling": wanted, "spare CPUs": budget.spare_cpus(self.job)}
        if is_torchs:
            # Only loading a batch would tell its size. A worker may come to copy all of this process.
            process_bytes = max(budget.ASSUMED_BYTES, psutil.Process().memory_info().rss)
            allowed |= budget.workers_by_memory(
                self.job, budget.ASSUMED_BYTES, process_bytes, prefetch_factor
            )
            with contextlib.suppress(TypeError, NotImplementedError):
                allowed["the number of batches"] = len(loader)
        limit = min(allowed, key=allowed.__getitem__)
        count = max(own, allowed[limit], int(self._was_asked))
        return count, f"limited by {limit}" + ("" if count else f"; {ASK_FOR_WORKERS}")

    def _why_not_torchs_workers(self, loader: DataLoader) -> str | None:
        if not self._may_read_ahead(loader):
            return _SAMPLER_STATE
        parts = loader.dataset, loader.collate_fn
        problem = unshareable.why_unshareable(*parts)
        if not (problem or loader.num_workers or _forks(loader)):
            problem = unshareable.why_unpicklable(*parts, loader.worker_init_fn)
        return problem and f"the dataset must stay as it is, because {problem}"


def _is_stream(loader: DataLoader) -> bool:
    return isinstance(loader.dataset, IterableDataset) or hasattr(loader, "load_state_dict")


def _forks(loader: DataLoader) -> bool:
    """Asking multiprocessing for its context would fix the start method."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return (
        loader.multiprocessing_context or multiprocessing.get_context(method)
    ).get_start_method() == "fork"


def _why_count_is_fixed(loader: DataLoader) -> str | None:
    if _is_stream(loader):
        return "the samples of an iterable or stateful loader depend on the worker count"
    if not getattr(loader, "in_order", True):
        return "with in_order=False, the order of its batches depends on the worker count"
    if private.makes_own_iterator(loader):
        return f"{type(loader).__name__} makes its own iterator"
    if multiprocessing.current_process().daemon:
        return "this process is a daemon and cannot start workers"
    return None


def _why_no_read_ahead(loader: DataLoader) -> str | None:
    try:
        if type(loader) is not DataLoader:
            raise UnknownError.about(loader)
        if not _forks(loader):
            raise UnknownError("workers would import the script again (no fork)")
        recipes.write(loader.dataset, loader.collate_fn, [])
        samplers.copy_of(loader.batch_sampler, loader.dataset)
        if loader.batch_sampler is None:
            raise UnknownError("it makes no batches")
    except Exception as error:
        return f"{error if isinstance(error, UnknownError) else summary(error)}; {ASK_FOR_WORKERS}"
    return None


PASS = Loader
