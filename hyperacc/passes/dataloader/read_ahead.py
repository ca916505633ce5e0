"""The workers that auto gives a loader that had none.

torch's single-process iterator stays in charge, so the sampler advances exactly as in stock. Only its
fetcher is ours. Workers follow recipes for the indices that a copy of the sampler yields, and a batch whose
recipe has changed by the time that the loop asks for it is loaded in the training process.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import io
import itertools
import os
import threading
import time
import types
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from hyperacc.compat.torch import dataloader as private
from hyperacc.errors import summary
from hyperacc.outcomes import Outcome
from hyperacc.passes.base import DETERMINISTIC, Job
from hyperacc.passes.dataloader import budget, recipes, samplers
from hyperacc.passes.dataloader.known import UnknownError
from hyperacc.runtime import nested
from hyperacc.runtime.weak import WeakIdSet

DRAWS_DIFFER = "random augmentation, and later draws, may differ from stock"
#: Ends each reason for which only auto adds no workers.
ASK_FOR_WORKERS = "dataloader=True adds torch's workers"

#: A worker's batch costs the loop about this many seconds, besides copying it and writing its recipe twice.
_HANDOVER = 1e-3
_COPIED_PER_SECOND = 2**30
#: Seconds that an epoch must save to repay the start of one more worker.
_WORKER_START = 0.05
#: A shorter epoch is loaded as in stock.
_LEAST_BATCHES = 4
#: A worker that has not answered in this many seconds, plus the time of 100 batches, counts as stuck.
_TIMEOUT = 60.0

#: The indices that a copy of the sampler gave for a batch, and their recipe if there is one.
_Request = tuple[list[Any], bytes | None]


@dataclass(eq=False)
class ReadAhead:
    """What the epochs of a tuned loader, and of the loaders built from it, have in common."""

    most_workers: int
    prefetch_factor: int
    job: Job
    outcome: Outcome
    epochs: WeakIdSet[_Fetcher] = field(default_factory=WeakIdSet)

    def serve(self, iterator: Any) -> None:
        """Only a single-process iterator over a map-style dataset has this kind of fetcher."""
        if type(private.FETCHER.of(iterator)) is private.map_fetcher():
            self.epochs.add(fetcher := _Fetcher(self, iterator))
            setattr(iterator, private.FETCHER.name, fetcher)

    def stop(self) -> None:
        for fetcher in list(self.epochs):
            fetcher.stop()


def _try_recipe(fetcher: Any, indices: list[Any], outcome: Outcome) -> bytes | None:
    try:
        if torch.are_deterministic_algorithms_enabled():
            raise UnknownError(DETERMINISTIC)
        return recipes.write(fetcher.dataset, fetcher.collate_fn, indices)
    except Exception as error:  # stock's own load raises whatever is wrong with the dataset
        outcome.note(f"loaded as in stock: {error if isinstance(error, UnknownError) else summary(error)}")
        return None


def _generator_checksum() -> int:
    return zlib.crc32(torch.get_rng_state().numpy().tobytes())


def _predicting(sampler: Any, real: Iterator[Any], dataset: object, found: list[Iterator[Any]]) -> Any:
    """Yields what `real` does. Just before its first index, puts an iterator over a copy into `found`."""
    # Another thread's draws would be taken back together with the copy's.
    if threading.current_thread() is threading.main_thread():
        with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]):
            predicted = iter(samplers.copy_of(sampler, dataset))
            next(predicted)  # the listed samplers draw from the global generator only here
            found.append(predicted)
    yield from real


class _Recipes(Dataset):
    """The dataset of our workers. An item is whether loading drew random numbers, and the batch."""

    def __getitem__(self, order: tuple[bytes | None, int]) -> tuple[bool, Any] | None:
        recipe, seed = order
        private.forget_worker_info()  # with it, `default_collate` gives other strides and types
        torch.default_generator.manual_seed(seed)
        before = _generator_checksum()
        try:
            batch = recipes.follow(recipe) if recipe else None
        except Exception:  # the training process loads it again, and raises the error as stock does
            return None
        return None if batch is None else (_generator_checksum() != before, _packed(batch))


def _packed(batch: Any) -> Any:
    if isinstance(batch, recipes.Samples):  # as one message, since each shared tensor costs a file descriptor
        torch.save(list(batch), file := io.BytesIO())
        return file.getvalue()
    for tensor in nested.tensors(batch, enters_objects=True):
        tensor.share_memory_()  # a lack of room raises here, but is lost in the queue's own thread
    return batch


class _Workers(DataLoader):
    """A subclass, so that the hooks which look for a script's own loaders pass it by."""


class _Fetcher:
    """Stands in for the fetcher of one epoch. It loads the first batch itself, and then starts workers."""

    def __init__(self, shared: ReadAhead, iterator: Any) -> None:
        self._shared, self._outcome, self._stock = shared, shared.outcome, private.FETCHER.of(iterator)
        self._collates = self._stock.collate_fn is default_collate
        self._pins, self._seed = private.PINS_MEMORY.of(iterator), private.BASE_SEED.of(iterator)
        self._predicted: list[Iterator[Any]] = []
        self._sampler, real = private.SAMPLER.of(iterator), private.INDICES.of(iterator)
        indices = _predicting(self._sampler, real, self._stock.dataset, self._predicted)
        setattr(iterator, private.INDICES.name, indices)
        self._requests: collections.deque[_Request] = collections.deque()
        self._workers: Any = None
        self._pid = os.getpid()
        #: `torch.initial_seed()` at the first batch, if that batch drew random numbers. Each later batch
        #: then has a seed of its own, wherever it is loaded, so the number of workers decides no draw.
        self._seeded_under: int | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stock"), name)

    def stop(self) -> None:
        """Load the rest of the epoch as stock does."""
        self._predicted.clear()
        self._workers = self._seeded_under = None  # torch ends workers with their iterator

    def fetch(self, indices: list[Any]) -> Any:
        is_elsewhere = os.getpid() != self._pid or threading.current_thread() is not threading.main_thread()
        # A loop that seeds between batches wants particular numbers, such as the same crop in two loaders.
        if is_elsewhere or self._seeded_under not in (None, torch.initial_seed()):
            self.stop()
        if self._predicted:
            return self._first_batch(indices, self._predicted.pop())
        if self._workers is None and self._seeded_under is None:
            return self._stock.fetch(indices)
        self._seed += 1
        requested, answer = self._receive(indices)
        if (recipe := _try_recipe(self._stock, indices, self._outcome)) is None:
            return self._stock.fetch(indices)
        if answer and recipe == requested and (self._seeded_under is not None or not answer[0]):
            self._outcome.calls += 1
            return self._finish(self._unpacked(answer[1]), indices)
        if self._seeded_under is None:
            return self._stock.fetch(indices)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._seed)
            loaded = recipes.load(self._stock.dataset, self._collates, indices)
        return self._finish(loaded, indices)

    def _unpacked(self, batch: Any) -> Any:
        if not self._collates:
            return torch.load(io.BytesIO(batch), weights_only=False)
        # A shared tensor holds a file descriptor for as long as the loop keeps it. Pinning has copied it.
        return batch if self._pins else copy.deepcopy(batch)

    def _finish(self, loaded: Any, indices: list[Any]) -> Any:
        if self._collates:
            return loaded
        samples = types.SimpleNamespace(__getitems__=lambda _: list(loaded))
        return private.fetch(samples, self._stock.collate_fn, indices)

    def _first_batch(self, indices: list[Any], predicted: Iterator[Any]) -> Any:
        self._outcome.waiting = False
        began = time.perf_counter()
        if _try_recipe(self._stock, indices, self._outcome) is None or len(self._sampler) < _LEAST_BATCHES:
            return self._stock.fetch(indices)
        before, written = _generator_checksum(), time.perf_counter()
        loaded = recipes.load(self._stock.dataset, self._collates, indices)
        seconds, after = time.perf_counter() - written, _generator_checksum()
        self._seed += after  # the loader's own generator may give the same seed in every epoch
        size = sum(getattr(part, "nbytes", 0) for part in nested.leaves(loaded))
        shared = self._shared
        allowed = budget.workers_by_memory(shared.job, size, budget.ASSUMED_BYTES, shared.prefetch_factor)
        allowed["the number of batches"] = len(self._sampler) - 1
        if after != before:
            self._seeded_under = torch.initial_seed()
            self._outcome.note(DRAWS_DIFFER)
            self._outcome.done = True
        else:  # the batches are stock's either way, so a timing may decide
            saved = seconds - _HANDOVER - size / _COPIED_PER_SECOND - 2 * (written - began)
            allowed["the time that they would save"] = int(len(self._sampler) * saved / _WORKER_START)
        limit = min(allowed, key=allowed.__getitem__)
        if allowed[limit] <= 0:
            self._outcome.note(f"an epoch started no workers, limited by {limit}; {ASK_FOR_WORKERS}")
        else:
            self._start(min(allowed[limit], shared.most_workers), predicted, _TIMEOUT + 100 * seconds)
        return self._finish(loaded, indices)

    def _start(self, count: int, predicted: Iterator[Any], timeout: float) -> None:
        # The generator must not refer to `self`, or dropping the iterator would not end the workers at once.
        stock, outcome, requests, seeds = self._stock, self._outcome, self._requests, self._seed + 1

        def orders() -> Iterator[tuple[bytes | None, int]]:
            for seed, indices in zip(itertools.count(seeds), predicted):
                requests.append((indices, recipe := _try_recipe(stock, indices, outcome)))
                yield recipe, seed

        try:
            loader = _Workers(
                _Recipes(),
                batch_size=None,
                sampler=orders(),
                num_workers=count,
                collate_fn=lambda answer: answer,
                pin_memory=self._pins,
                timeout=timeout,
                multiprocessing_context="fork",
                generator=torch.Generator(),  # or it would draw a seed from the global one
                prefetch_factor=self._shared.prefetch_factor,
            )
            self._workers = private.start_workers(loader)
        except Exception as error:
            outcome.fault(f"workers could not start ({summary(error)})")
        else:
            outcome.done = True
            outcome.details["workers"] = max(count, outcome.details.get("workers", 0))

    def _receive(self, indices: list[Any]) -> tuple[bytes | None, tuple[bool, Any] | None]:
        """The recipe that the workers were sent for this batch, and their answer."""
        workers, self._workers = self._workers, None  # they are kept only while they stay in step
        if workers is None or not self._requests:
            return None, None
        predicted, recipe = self._requests.popleft()
        try:
            if list(map(int, predicted)) != list(map(int, indices)):
                self._outcome.note("workers stopped for an epoch, because its sampler changed")
                return None, None
            answer = private.next_batch(workers)
        except Exception as error:
            self._outcome.fault(f"workers stopped for an epoch ({summary(error)})")
            return None, None
        if self._requests:
            self._workers = workers
        else:
            private.stop_workers(workers)  # their destructor would do so too, but would swallow a Ctrl-C
        return recipe, answer
