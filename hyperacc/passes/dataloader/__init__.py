"""`dataloader`: workers, prefetch and pinned memory, where they leave the samples as they are."""

from __future__ import annotations

import copy
import functools
import multiprocessing
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from hyperacc.compat.torch import dataloader as private
from hyperacc.passes.base import DETERMINISTIC, Declined, Pass, counted
from hyperacc.passes.dataloader import attach, budget, forecast, lookahead, survey, trial
from hyperacc.runtime.log import logger

#: Passing a batch between processes costs about this much, so a faster one gains nothing.
_FASTEST_BATCH = 0.5e-3
#: Seconds that an epoch's loading must take to repay the start of one more worker.
_WORKER_START = 0.05
_SAMPLER_STATE = "its sampler may have state, and other settings would read further ahead in it or less far"


def copy_of(loader: Any) -> Any:
    """A shallow copy that keeps the subclass, dataset and samplers."""
    if not isinstance(loader, DataLoader) or hasattr(loader, "base_dataloader"):
        return loader  # the pass declines these
    twin = copy.copy(loader)
    private.forget_persistent_workers(twin)
    return twin


class Loader(Pass):
    def declines(self, target: Any) -> str | None:
        if hasattr(target, "base_dataloader"):
            return "Accelerate has already prepared the loader"
        if not isinstance(target, DataLoader):
            return f"{type(target).__name__} is not a torch DataLoader"
        if attach.has_added_workers(target):
            return "a loader built from a tuned one shares its workers' settings"
        return (
            None if private.is_supported() else "this version of torch has a DataLoader that we do not know"
        )

    def apply(self, target: Any) -> None:
        self._trial = functools.cache(lambda: trial.run(target))
        try:
            workers, why = self._workers(target)
            changes = self._changes(target, workers)
            measured = self._trial() if workers > target.num_workers else None
        finally:
            del self._trial  # it holds the loader
        if not changes:
            raise Declined(f"kept {counted(workers, 'worker')}: {why}")
        before = {name: getattr(target, name) for name in changes}
        if measured and not target.num_workers:
            attach.add_workers(target, self._plan(target, workers, measured), self.edits)
            self._set(target, {name: changes[name] for name in changes.keys() & {"pin_memory"}})
        else:
            self._set(target, changes)
        shown = [name for name in ("num_workers", "prefetch_factor", "pin_memory") if name in changes]
        self.outcome.note(
            ", ".join(f"{name} {before[name]} -> {changes[name]}" for name in shown) + f" ({why})"
        )
        # Added workers also report a draw that the trial did not meet. torch's own cannot.
        if before.get("num_workers") or (measured and measured.draws_random):
            self.outcome.note(lookahead.DRAWS_DIFFER)
        self.outcome.done = True

    def _set(self, loader: Any, changes: dict[str, Any]) -> None:
        before = {name: getattr(loader, name) for name in changes}
        vars(loader).update(changes)  # DataLoader refuses to assign some of these
        self.edits.on_undo_with(loader, lambda alive: vars(alive).update(before))

    def _plan(self, loader: Any, workers: int, measured: trial.Trial) -> lookahead.Plan:
        return lookahead.Plan(
            workers=workers,
            prefetch=self._prefetch(loader),
            context=trial.context(loader),
            habits=measured.habits,
            patience=trial.TIMEOUT + 100 * measured.batch_seconds,
            auto=self.auto and not self.options.was_set("dataloader_workers"),
            note=self.outcome.note,
        )

    def _prefetch(self, loader: Any) -> int:
        wanted, own = self.options["dataloader_prefetch"], loader.prefetch_factor
        if wanted < 0 or (own and not self.options.was_set("dataloader_prefetch")):
            return own or 2
        if own and own != wanted and _reads_ahead_in_state(loader):
            self.outcome.note(f"kept prefetch_factor {own}: {_SAMPLER_STATE}")
            return own
        return wanted

    def _changes(self, loader: Any, workers: int) -> dict[str, Any]:
        wanted: dict[str, Any] = {
            "num_workers": workers,
            "prefetch_factor": self._prefetch(loader) if workers else None,
        }
        if not workers and loader.num_workers:
            wanted |= {"persistent_workers": False, "timeout": 0}
        if self.options["dataloader_no_pin_memory"]:
            wanted["pin_memory"] = False
        elif workers and self.device.pins_memory and not loader.pin_memory:
            wanted["pin_memory"] = (
                not _is_stream(loader) and not self._hazard(loader) and self._trial().pinnable
            )
        return {name: value for name, value in wanted.items() if getattr(loader, name) != value}

    def _hazard(self, loader: Any) -> str | None:
        return survey.hazard(survey.Survey(loader.dataset, loader.collate_fn).objects)

    def _workers(self, loader: Any) -> tuple[int, str]:
        """The number of workers to use, and why."""
        own, wanted = loader.num_workers, self.options["dataloader_workers"]
        chosen = self.options.was_set("dataloader_workers")
        if wanted < 0 or (chosen and wanted == own):
            return own, f"dataloader_workers is {wanted}"
        if _is_stream(loader):
            return own, "the samples of an iterable or stateful loader depend on the worker count"
        if reason := _cannot_change_workers(loader):
            return own, reason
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
        if self.must_keep_random_draws and measured.draws_random:
            return own, DETERMINISTIC
        if self.auto and not measured.draws_random:  # otherwise timing would decide which numbers are drawn
            if measured.batch_seconds < _FASTEST_BATCH:
                return own, "its batches load too quickly to gain"
            if length := _length(loader):
                allowed["the length of an epoch"] = int(length * measured.batch_seconds / _WORKER_START)
        limit = min(allowed, key=allowed.__getitem__)
        return max(own, allowed[limit]), f"limited by {limit}"

    def _against_more(self, loader: Any, affordable: int) -> str | None:
        if affordable <= loader.num_workers:
            return "no further CPU is spare" + (" beside the model's threads" * self.device.is_host)
        if (
            self.must_keep_random_draws and loader.num_workers
        ):  # nothing checks the batches of torch's workers
            return DETERMINISTIC
        guarded = loader.num_workers or multiprocessing.parent_process() is not None
        if self.auto and trial.context(loader).get_start_method() != "fork" and not guarded:
            return "workers would import the script again (no fork); set dataloader_workers"
        return None


def _is_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, IterableDataset) or hasattr(loader, "load_state_dict")


def _reads_ahead_in_state(loader: Any) -> bool:
    """The user's own workers are torch's, which advance the real sampler by `workers * prefetch` batches."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return bool(loader.num_workers) and not _is_stream(loader) and not forecast.is_plain(sampler)


def _cannot_change_workers(loader: Any) -> str | None:
    if loader.num_workers:
        return _SAMPLER_STATE if _reads_ahead_in_state(loader) else None
    if private.makes_own_iterator(loader):
        return f"{type(loader).__name__} makes its own iterator"
    if "fork" not in multiprocessing.get_all_start_methods():
        return "the sampler's next indices cannot be known without fork"
    return None


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


PASS = Loader
