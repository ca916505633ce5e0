"""Loads a few batches in a throw-away worker, so that the job's own dataset and seeds stay untouched."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import pickle
import random
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.utils.data import BatchSampler

from hyperacc.errors import summary
from hyperacc.passes.loader import survey

TIMEOUT = 60.0
_BATCHES = 3


@dataclass(frozen=True)
class Trial:
    problem: str | None = None
    batch_bytes: int = 0
    batch_seconds: float = 0.0
    #: Memory that the worker did not share with its parent.
    worker_bytes: int = 0
    draws_random: bool = False
    pinnable: bool = False


def context(loader: Any) -> Any:
    """How this loader starts workers. Asking multiprocessing directly would fix its start method."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return loader.multiprocessing_context or multiprocessing.get_context(method)


def _random_state() -> bytes:
    numpy = sys.modules.get("numpy")
    return pickle.dumps(
        (random.getstate(), torch.get_rng_state().tolist(), numpy and numpy.random.get_state())
    )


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


def _measure(dataset: Any, sampler: Any, batched: bool, collate: Any) -> Trial:
    def fetch(index: Any) -> Any:
        if not batched:
            return collate(dataset[index])
        many = getattr(dataset, "__getitems__", None)
        return collate(many(index) if many else [dataset[i] for i in index])

    indices = list(itertools.islice(sampler, _BATCHES))
    if not indices:
        return Trial("it is empty")
    drawn, batch_bytes, seconds, pinnable = _random_state(), 0, [], True
    objects, marks = [], None
    for index in indices:
        start = time.perf_counter()
        batch = fetch(index)
        seconds.append(time.perf_counter() - start)
        tensors = [t for t in survey.reachable(batch) if isinstance(t, Tensor)]
        if any(t.device.type != "cpu" or t.grad_fn for t in tensors):
            return Trial("its batches are on a device or carry a graph")
        pinnable &= all(
            t.layout is torch.strided and not t.is_nested and 0 not in t.stride() for t in tensors
        )
        batch_bytes = max(batch_bytes, _bytes(batch))
        if marks is None:  # the first batch may open files and fill in lazy attributes
            objects = survey.reachable(dataset, collate)
            marks = survey.state(objects)
    problem = survey.hazard(objects, handles=False)
    if survey.state(objects) != marks:
        problem = "it changes as it is read (a counter or a cache), and workers would each change a copy"
    private = psutil.Process().memory_full_info().uss
    return Trial(problem, batch_bytes, min(seconds), private, _random_state() != drawn, pinnable)


class _Sizer(pickle.Pickler):
    """Pickles a batch as a worker must, counting tensors by their whole storage, which is what is shared."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.storages: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Tensor) or value.layout is not torch.strided or value.is_nested:
            return None
        self.storages[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
        return 0


def _bytes(batch: Any) -> int:
    with open(os.devnull, "wb") as sink:
        sizer = _Sizer(sink)
        sizer.dump(batch)
    return sum(sizer.storages.values())


def _work(sender: Any, *loader_parts: Any) -> None:
    torch.set_num_threads(1)
    try:
        trial = _measure(*loader_parts)
    except BaseException as error:
        trial = Trial(f"it fails in a worker ({summary(error)})")
    sender.send(trial)


def run(loader: Any) -> Trial:
    if multiprocessing.current_process().daemon:
        return Trial("this process is a daemon and cannot start workers")
    starter = context(loader)
    try:
        parts = loader.dataset, _first_indices(loader), loader.batch_sampler is not None, loader.collate_fn
    except (TypeError, NotImplementedError):
        return Trial("its size is not known")
    receiver, sender = starter.Pipe(duplex=False)
    worker = starter.Process(target=_work, args=(sender, *parts), daemon=True)
    with receiver:
        try:
            with sender:
                worker.start()
        except Exception as error:
            return Trial(f"it cannot be sent to a worker ({summary(error)})")
        try:
            return (
                receiver.recv() if receiver.poll(TIMEOUT) else Trial("a trial worker did not answer in time")
            )
        except (EOFError, OSError):
            return Trial("a trial worker died")
        finally:
            worker.kill()
            worker.join()
