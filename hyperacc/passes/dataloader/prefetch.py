"""Serves torch's single-process iterator with batches that workers loaded ahead.

That iterator stays in charge: it advances the sampler and draws its seed exactly as in stock. Only its
fetcher is ours. A worker's batch is used if it has the indices that the iterator asks for, and the dataset
has changed neither here nor there. Every other batch is loaded here, as in stock.
"""

import functools
import gc
import os
import weakref
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import dataclass, field
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import DataLoader

from hyperacc.compat.torch import dataloader as private
from hyperacc.errors import summary
from hyperacc.passes.base import DETERMINISTIC
from hyperacc.passes.dataloader import transport
from hyperacc.passes.dataloader.object_graph import ObjectGraph, generators_in_process
from hyperacc.passes.dataloader.samplers import IndexPredictor, PredictionError
from hyperacc.passes.dataloader.snapshot import Snapshot
from hyperacc.passes.dataloader.workers import BatchStatus, DatasetTraits, Fetcher, WorkerPool, seed_batch
from hyperacc.runtime import random_state
from hyperacc.runtime.edits import Edits, Shared

DRAWS_DIFFER = "random augmentation, and later draws, may differ from stock"

#: To find hidden state, some batches are loaded twice: the first one of up to this many workers.
_FIRST_CHECKS = 3
#: After that, one batch in this many rounds of all workers, because it can hold up a whole round.
_CHECK_EVERY = 32
#: Batches after which workers have repaid their start, so that earlier interruptions are forgotten.
_REPAID = 32
_DATASET_CHANGED = "the dataset changed in the middle of an epoch"


@dataclass(eq=False)
class AddedWorkers:
    """What the iterators of a tuned loader, and of the loaders built from it, have in common."""

    count: int
    prefetch_factor: int
    context: BaseContext
    traits: DatasetTraits
    #: Seconds after which a worker counts as stuck.
    timeout: float
    #: Whether hyperacc chose the workers by itself.
    auto: bool
    note: Callable[[str], None]
    stopped: bool = False
    interruptions: int = 0
    #: Batches to load in the training process before workers start again.
    pause_batches: int = 0
    pools: weakref.WeakSet[WorkerPool] = field(default_factory=weakref.WeakSet)

    @functools.cached_property
    def generators(self) -> list[object]:
        return generators_in_process()

    @property
    def must_keep_random_draws(self) -> bool:
        return self.auto and torch.are_deterministic_algorithms_enabled()

    def stop(self) -> None:
        self.stopped = True
        for pool in list(self.pools):
            pool.close()


class _UnusableError(Exception):
    """Why workers cannot serve the batch. If that is `final`, they serve no later one either."""

    def __init__(self, reason: str, final: bool = False) -> None:
        super().__init__(reason)
        self.final = final


class _Prefetcher:
    """Workers that started from one state of the dataset and the sampler."""

    def __init__(
        self, added: AddedWorkers, fetcher: Fetcher, iterator: object, index: object, seed: int
    ) -> None:
        graph = ObjectGraph(fetcher.dataset, fetcher.collate_fn)
        if reason := graph.why_unsafe_in_workers():
            raise _UnusableError(reason)
        self._added, self._dataset, self._seed = added, fetcher.dataset, seed
        self._snapshot = Snapshot(graph)
        self._requested = self.served = 0
        self.pool = WorkerPool(private.pinning_setup(iterator))
        added.pools.add(self.pool)
        forks = added.context.get_start_method() == "fork"
        inherited = (added.generators, self._snapshot) if forks else None
        for number in range(added.count):
            worker_info = number, added.count, seed + number
            self.pool.add_worker(added.context, worker_info, fetcher, added.traits, inherited)
        self._predictor = IndexPredictor(*private.sampler_of(iterator), fetcher.dataset)
        self.pool.cleanups.append(self._predictor.close)
        self._request(transport.dumps(index))

    def _request(self, index: list[bytes]) -> None:
        number, workers = self._requested, self._added.count
        twice = number < min(_FIRST_CHECKS, workers) or number % (_CHECK_EVERY * workers) == 0
        self.pool.request(index, self._seed + number, twice and not self._added.traits.uses_entropy)
        self._requested += 1

    def _fill(self) -> None:
        try:
            while len(self.pool.pending) < self._added.count * self._added.prefetch_factor:
                if (index := self._predictor.next()) is None:
                    return
                self._request(index)
        except PredictionError:
            raise _UnusableError("its sampler cannot run ahead in another process", final=True) from None

    def take(self, index: object) -> tuple[BatchStatus, object]:
        self._fill()
        if not self.pool.pending or self.pool.pending[0].indices != transport.dumps(index):
            raise _UnusableError("its sampler follows training, so the next indices are not known ahead")
        if self._snapshot.changed():
            raise _UnusableError(_DATASET_CHANGED)
        future = self.pool.pending.popleft().answer
        if not futures.wait([future], self._added.timeout).done:
            raise _UnusableError("a worker is stuck", final=True)
        if (answer := future.result()) is None:
            raise _UnusableError("a worker died")
        status, packed = answer
        if status.problem:
            raise _UnusableError(status.problem, final=True)
        if status.drew_random and self._added.must_keep_random_draws:
            raise _UnusableError(DETERMINISTIC, final=True)
        if not status.error and status.row_checksum != self._snapshot.row_checksum(self._dataset, index):
            raise _UnusableError(_DATASET_CHANGED)
        self._fill()
        self.served += 1
        return status, None if status.error else packed.unpack()


class _PrefetchingFetcher:
    """Stands in for an iterator's fetcher. Workers start at the first batch, after any epoch hooks."""

    def __init__(self, added: AddedWorkers, fetcher: Fetcher, iterator: Iterator[object]) -> None:
        self._added, self._fetcher = added, fetcher
        self._iterator = weakref.ref(iterator)  # dropping it must end the workers at once
        #: Each batch has its own seed, so the number of workers decides no draw.
        self._seed = private.base_seed(iterator) - 1
        self._prefetcher: _Prefetcher | None = None
        self._pid = os.getpid()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_fetcher"), name)

    def fetch(self, index: object) -> object:
        self._seed += 1
        if (answer := self._from_worker(index)) is None:
            return self._fetcher.fetch(index)
        status, batch = answer
        if status.drew_random:
            self._added.note(DRAWS_DIFFER)
        if not status.error:
            return batch
        # Loading it again, with the same draws, raises the dataset's own exception with its own traceback.
        if self._added.must_keep_random_draws:
            batch = self._fetcher.fetch(index)
        else:
            with random_state.preserved():
                seed_batch(self._seed)
                batch = self._fetcher.fetch(index)
        self._interrupt(f"a batch fails in a worker ({status.error})")
        return batch

    def _from_worker(self, index: object) -> tuple[BatchStatus, object] | None:
        added = self._added
        if added.stopped or os.getpid() != self._pid:
            return None
        if self._prefetcher is None and added.pause_batches:
            added.pause_batches -= 1
            return None
        try:
            if self._prefetcher is None:
                self._prefetcher = _Prefetcher(added, self._fetcher, self._iterator(), index, self._seed)
            result = self._prefetcher.take(index)
        except _UnusableError as reason:
            self._interrupt(str(reason), reason.final)
            return None
        except Exception as error:
            self._interrupt(f"they raised {summary(error)}")
            return None
        if self._prefetcher.served == _REPAID or not self._prefetcher.pool.pending:
            added.interruptions = 0
        if not self._prefetcher.pool.pending:
            self._close()
        return result

    def _close(self) -> None:
        if self._prefetcher:
            self._prefetcher.pool.close()
        self._prefetcher = None

    def _interrupt(self, reason: str, final: bool = False) -> None:
        """Each interruption in a row doubles the pause, which bounds the time spent on starting workers."""
        self._close()
        self._added.note(f"workers {'stopped' if final else 'paused'}, because {reason}")
        self._added.pause_batches = 2**self._added.interruptions
        self._added.interruptions += 1
        if final:
            self._added.stop()


# Accelerate and Fabric do not iterate the loader that they are given. They build a new one from its
# `num_workers` and other attributes, and Accelerate does so again to resume. So the worker count itself
# refers to the added workers, and one wrapper on DataLoader looks for it.


class _Link:
    """The loaders that share some added workers."""

    def __init__(self, added: AddedWorkers, tuned: DataLoader) -> None:
        self.added = added
        #: The engine takes the pass back when its target dies, which must wait for the rebuilt loaders.
        self.tuned = tuned
        self.loaders = weakref.WeakValueDictionary({id(tuned): tuned})


class _WorkerCount(int):
    """`num_workers` of a loader that has none in stock, nor in a pickle or a deep copy."""

    link: _Link

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return int, (0,)


class _PrefetchFactor(int):
    """`prefetch_factor` of such a loader. DataLoader refuses one without workers."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(None), ()


def has_added_workers(loader: DataLoader) -> bool:
    return isinstance(loader.num_workers, _WorkerCount)


def add_workers(loader: DataLoader, added: AddedWorkers, edits: Edits) -> None:
    count = _WorkerCount(added.count)
    count.link = _Link(added, loader)
    _wrapper.acquire(edits)
    vars(loader).update(num_workers=count, prefetch_factor=_PrefetchFactor(added.prefetch_factor))
    link = weakref.ref(count.link)
    edits.on_undo(lambda: _remove_workers(link))


def _remove_workers(reference: weakref.ref[_Link]) -> None:
    if (link := reference()) is None:
        return
    link.added.stop()
    for loader in list(link.loaders.values()):
        _restore(vars(loader), link)
    del link
    if link := reference():  # perhaps held by a rebuilt loader that was never iterated
        for value in gc.get_objects():
            if issubclass(type(value), DataLoader):
                _restore(vars(value), link)


def _restore(attributes: dict[str, Any], link: _Link) -> None:
    count = attributes.get("num_workers")
    if isinstance(count, _WorkerCount) and count.link is link:
        attributes.update(num_workers=0, prefetch_factor=None)


def _iterate(original: Callable[[DataLoader], Iterator[object]], loader: DataLoader) -> Iterator[object]:
    count = loader.num_workers
    if not isinstance(count, _WorkerCount):
        return original(loader)
    count.link.loaders[id(loader)] = loader
    attributes = vars(loader)
    before = {name: attributes[name] for name in ("num_workers", "timeout")}
    attributes.update(num_workers=0, timeout=0)
    try:
        iterator = original(loader)
    finally:
        attributes.update(before)
    if fetcher := private.fetcher_of(iterator):
        private.set_fetcher(iterator, _PrefetchingFetcher(count.link.added, fetcher, iterator))
    return iterator


_wrapper = Shared(lambda edits: private.wrap_iterator_factory(edits.wrap, _iterate))
