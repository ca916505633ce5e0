"""Loads a few batches in a throw-away worker, so that the job's own dataset and seeds stay untouched."""

from __future__ import annotations

import functools
import itertools
import multiprocessing
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import psutil
from torch.utils.data import BatchSampler

from hyperacc.compat.torch import dataloader as private
from hyperacc.errors import summary
from hyperacc.passes.dataloader import generators, transport, worker

TIMEOUT = 60.0
_BATCHES = 3
_SEED = 1


@dataclass(frozen=True)
class Trial:
    problem: str | None = None
    batch_bytes: int = 0
    batch_seconds: float = 0.0
    #: Memory that the worker did not share with its parent.
    worker_bytes: int = 0
    draws_random: bool = False
    pinnable: bool = False
    habits: worker.Habits = field(default_factory=worker.Habits)
    #: The checksums of each batch's parts, and of the first batch's when it was loaded again.
    checksums: list[list[int]] = field(default_factory=list)
    repeated: list[int] = field(default_factory=list)


def context(loader: Any) -> Any:
    """How this loader starts workers. Asking multiprocessing directly would fix its start method."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return loader.multiprocessing_context or multiprocessing.get_context(method)


def _first_indices(loader: Any) -> Iterable[Any]:
    """What to fetch. A sampler of the user's own never runs in a worker, where it might call a collective."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    inner = sampler.sampler if type(sampler) is BatchSampler else sampler
    torchs_own = type(inner).__module__.startswith("torch.utils.data") and not isinstance(inner, BatchSampler)
    if torchs_own or isinstance(inner, list | range):
        return sampler
    size = len(loader.dataset)
    if loader.batch_sampler is None and not isinstance(sampler, BatchSampler):
        return range(min(size, _BATCHES))
    each = getattr(sampler, "batch_size", None) or max(1, size // max(1, len(sampler)))
    return BatchSampler(range(size), each, drop_last=False)


def _measure(fetcher: Any, sampler: Any, backwards: bool) -> Trial:
    generators.seed_globals(_SEED)
    indices = list(enumerate(itertools.islice(sampler, _BATCHES)))
    if not indices:
        return Trial("it is empty")
    checker = worker.Checker(fetcher, generators.in_modules(list(sys.modules)))
    checksums: dict[int, list[int]] = {}
    size, seconds, draws, pinnable, settles, repeated = 0, [], False, True, False, []
    for number, index in reversed(indices) if backwards else indices:
        packed = checker.load(index, _SEED + number)
        seconds.append(checker.seconds)
        checksums[number], drawn = packed.checksums(), checker.drawn
        size, pinnable, draws = max(size, packed.size), pinnable and packed.pinnable, draws or bool(drawn)
        if len(checksums) == 1:  # the first batch may open files and fill in lazy attributes
            settles = checker.snapshot.changed()
            if problem := checker.settle():
                return Trial(problem)
            repeated = checker.load(index, _SEED + number).checksums()
            if settles and checker.drawn != drawn:
                return Trial(worker.CHANGES)  # it has kept a random number
            if not draws:  # it may read the seed, or draw and put the state back
                draws = checker.load(index, _SEED - 1).checksums() != repeated
        if problem := checker.problem():
            return Trial(problem)
    used = psutil.Process().memory_full_info().uss
    in_order = [checksums[number] for number, _ in indices]
    return Trial(None, size, min(seconds), used, draws, pinnable, worker.Habits(settles), in_order, repeated)


def _work(sender: Any, fetcher: Any, sampler: Any, backwards: bool) -> None:
    worker.enter(0, 1, _SEED, fetcher.dataset)
    try:
        trial = _measure(fetcher, sampler, backwards)
    except transport.DeviceError:
        trial = Trial("its batches are on a device or carry a graph")
    except BaseException as error:
        trial = Trial(f"it fails in a worker ({summary(error)})")
    sender.send(trial)


def _in_worker(loader: Any, backwards: bool = False) -> Trial:
    starter = context(loader)
    try:
        parts = private.new_fetcher(loader), _first_indices(loader), backwards
    except (TypeError, NotImplementedError):
        return Trial("its size is not known")
    receiver, sender = starter.Pipe(duplex=False)
    process = starter.Process(target=_work, args=(sender, *parts), daemon=True)
    with receiver:
        try:
            with sender:
                process.start()
        except Exception as error:
            return Trial(f"it cannot be sent to a worker ({summary(error)})")
        try:
            return (
                receiver.recv() if receiver.poll(TIMEOUT) else Trial("a trial worker did not answer in time")
            )
        except (EOFError, OSError):
            return Trial("a trial worker died")
        finally:
            process.kill()
            process.join()


def _differences(first: list[list[int]], second: list[list[int]]) -> set[tuple[int, int]]:
    """The batch and the part of each checksum that differs."""
    return {
        (batch, part)
        for batch, pair in enumerate(zip(first, second, strict=False))
        for part, (one, other) in enumerate(itertools.zip_longest(*pair))
        if one != other
    }


def run(loader: Any) -> Trial:
    if multiprocessing.current_process().daemon:
        return Trial("this process is a daemon and cannot start workers")
    trial = _in_worker(loader)
    if trial.problem:
        return trial

    @functools.cache
    def noise() -> set[tuple[int, int]]:
        """What differs between two equal workers comes from entropy, which workers cannot repeat."""
        return _differences(trial.checksums, _in_worker(loader).checksums)

    if unequal := _differences(trial.checksums, [trial.repeated]):
        if unequal - noise():
            return Trial(worker.HIDDEN_STATE)
        trial = replace(trial, draws_random=True, habits=replace(trial.habits, unrepeatable=True))
    if trial.habits.settles:  # each worker begins with another batch, which must fill in the same
        backwards = _in_worker(loader, backwards=True)
        unequal = _differences(trial.checksums, backwards.checksums)
        if backwards.problem or (unequal and unequal - noise()):
            return Trial(backwards.problem or worker.CHANGES)
    return trial
