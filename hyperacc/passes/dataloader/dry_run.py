"""Loads a few batches in a throw-away worker, so that the job's own dataset and seeds stay untouched."""

import functools
import itertools
import math
import multiprocessing
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.context import BaseContext

import psutil
from torch.utils.data import BatchSampler, DataLoader

from hyperacc.compat.torch import dataloader as private
from hyperacc.errors import summary
from hyperacc.passes.dataloader import samplers, transport, workers
from hyperacc.passes.dataloader.object_graph import generators_in_modules
from hyperacc.passes.dataloader.workers import CHANGES, HIDDEN_STATE, CheckedFetcher, DatasetTraits, Fetcher

TIMEOUT = 60.0
_BATCHES = 3
_SEED = 1


@dataclass
class DryRun:
    #: Why workers must not load the dataset. The other fields count only without one.
    problem: str | None = None
    batch_bytes: int = 0
    batch_seconds: float = 0.0
    #: Memory that the worker did not share with its parent.
    worker_bytes: int = 0
    draws_random: bool = False
    pinnable: bool = False
    traits: DatasetTraits = field(default_factory=DatasetTraits)
    #: The checksums of each batch's parts, and of the first batch's when it was loaded again.
    checksums: list[list[int]] = field(default_factory=list)
    repeated: list[int] = field(default_factory=list)


def worker_context(loader: DataLoader) -> BaseContext:
    """How this loader starts workers. Asking multiprocessing directly would fix its start method."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return loader.multiprocessing_context or multiprocessing.get_context(method)


def _first_indices(loader: DataLoader) -> Iterable[object]:
    """What to fetch. A sampler of the user's own never runs in a worker, where it might call a collective."""
    sampler = samplers.index_sampler(loader)
    inner = sampler.sampler if type(sampler) is BatchSampler else sampler
    torchs_own = type(inner).__module__.startswith("torch.utils.data") and not isinstance(inner, BatchSampler)
    if torchs_own or isinstance(inner, list | range):
        return sampler
    size = len(loader.dataset)  # type: ignore[arg-type]
    if loader.batch_sampler is None and not isinstance(sampler, BatchSampler):
        return range(min(size, _BATCHES))
    batch_size = getattr(sampler, "batch_size", None) or max(1, size // max(1, len(sampler)))
    return BatchSampler(range(size), batch_size, drop_last=False)


def _measure(fetcher: Fetcher, sampler: Iterable[object], backwards: bool) -> DryRun:
    workers.seed_batch(_SEED)
    indices = list(enumerate(itertools.islice(sampler, _BATCHES)))
    if not indices:
        return DryRun("it is empty")
    checked = CheckedFetcher(fetcher, generators_in_modules(list(sys.modules)))
    result = DryRun(batch_seconds=math.inf, pinnable=True, checksums=[[] for _ in indices])
    if backwards:
        indices.reverse()
    for position, (number, index) in enumerate(indices):
        packed = checked.load(index, _SEED + number)
        state = checked.state_after_draws
        result.checksums[number] = packed.checksums()
        result.batch_seconds = min(result.batch_seconds, checked.seconds)
        result.batch_bytes = max(result.batch_bytes, packed.size)
        result.pinnable &= packed.pinnable
        result.draws_random |= state is not None
        if position == 0:  # the first batch may open files and fill in lazy attributes
            result.traits.initialises_lazily = checked.snapshot.changed()
            if problem := checked.accept_lazy_state():
                return DryRun(problem)
            result.repeated = checked.load(index, _SEED + number).checksums()
            if result.traits.initialises_lazily and checked.state_after_draws != state:
                return DryRun(CHANGES)  # it has kept a random number
            if not result.draws_random:  # it may read the seed, or draw and put the state back
                result.draws_random = checked.load(index, _SEED - 1).checksums() != result.repeated
        if problem := checked.problem():
            return DryRun(problem)
    result.worker_bytes = psutil.Process().memory_full_info().uss
    return result


def _work(sender: Connection, fetcher: Fetcher, sampler: Iterable[object], backwards: bool) -> None:
    workers.prepare_process()
    private.become_worker(0, 1, _SEED, fetcher.dataset)
    try:
        result = _measure(fetcher, sampler, backwards)
    except transport.DeviceError:
        result = DryRun("its batches are on a device or carry a graph")
    except BaseException as error:
        result = DryRun(f"it fails in a worker ({summary(error)})")
    sender.send(result)


def _in_worker(loader: DataLoader, backwards: bool = False) -> DryRun:
    try:
        fetcher, sampler = private.new_fetcher(loader), _first_indices(loader)
    except (TypeError, NotImplementedError):
        return DryRun("its size is not known")
    try:
        process, receiver = workers.start_process(worker_context(loader), _work, fetcher, sampler, backwards)
    except Exception as error:
        return DryRun(f"it cannot be sent to a worker ({summary(error)})")
    try:
        return receiver.recv() if receiver.poll(TIMEOUT) else DryRun("a trial worker did not answer in time")
    except (EOFError, OSError):
        return DryRun("a trial worker died")
    finally:
        process.kill()
        process.join()
        receiver.close()


def _differences(first: list[list[int]], second: list[list[int]]) -> set[tuple[int, int]]:
    """The batch and the part of each checksum that differs."""
    return {
        (batch, part)
        for batch, pair in enumerate(zip(first, second, strict=False))
        for part, (one, other) in enumerate(itertools.zip_longest(*pair))
        if one != other
    }


def run(loader: DataLoader) -> DryRun:
    if multiprocessing.current_process().daemon:
        return DryRun("this process is a daemon and cannot start workers")
    result = _in_worker(loader)
    if result.problem:
        return result

    @functools.cache
    def from_entropy() -> set[tuple[int, int]]:
        """What differs between two equal workers comes from entropy, which workers cannot repeat."""
        return _differences(result.checksums, _in_worker(loader).checksums)

    if unequal := _differences(result.checksums, [result.repeated]):
        if unequal - from_entropy():
            return DryRun(HIDDEN_STATE)
        result.draws_random = result.traits.uses_entropy = True
    if result.traits.initialises_lazily:  # each worker begins with another batch, which must fill in the same
        backwards = _in_worker(loader, backwards=True)
        unequal = _differences(result.checksums, backwards.checksums)
        if backwards.problem or (unequal and unequal - from_entropy()):
            return DryRun(backwards.problem or CHANGES)
    return result
