"""Learns which indices a sampler will yield, without advancing it: a forked copy runs ahead instead."""

import contextlib
import mmap
import multiprocessing
import os
import random
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.utils import data

from hyperacc.passes.dataloader import transport, workers
from hyperacc.passes.dataloader.object_graph import ObjectGraph, is_array

#: Seconds to wait for an index. A copy that calls a collective never answers.
_TIMEOUT = 10.0
#: Audit events at which the copy ends, before their effect.
_OUTSIDE_EFFECTS = (
    *("os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.system", "os.truncate"),
    *("socket.connect", "socket.sendto", "sqlite3.connect", "subprocess.Popen"),
)


class PredictionError(Exception):
    """The sampler cannot run in another process."""


def index_sampler(loader: data.DataLoader) -> Any:
    """The sampler that yields once for each batch."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def has_fixed_order(sampler: object) -> bool:
    """True if the sampler's order is fixed at its first index, so that reading further changes nothing."""
    if type(sampler) is data.BatchSampler:
        return has_fixed_order(sampler.sampler)
    if type(sampler) is data.RandomSampler:
        return sampler.generator is None  # it draws from a given one until its end
    drawn_at_once = (data.DistributedSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
    return type(sampler) in (data.SequentialSampler, *drawn_at_once, list, tuple, range)


def _is_shared_memory(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_cpu and value.layout is torch.strided and value.is_shared()
    if is_array(value):
        return value.flags.writeable and _is_shared_memory(value.base)
    return isinstance(value, mmap.mmap | memoryview) or type(value).__module__.startswith("multiprocessing")


def _end_before_outside_effects(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _OUTSIDE_EFFECTS or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        os._exit(0)


def _isolate(kept: int) -> None:
    """Keep the copy from doing a second time what the sampler does to files and connections."""
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/dev/fd")):
        if descriptor not in (kept, null):
            os.dup2(null, descriptor)
    sys.dont_write_bytecode = True
    sys.addaudithook(_end_before_outside_effects)


def _run_ahead(
    sender: Connection, sampler: object, indices: Iterator[object], dataset: object, state: tuple[Any, ...]
) -> None:
    with contextlib.suppress(BaseException):
        workers.prepare_process()
        random.setstate(state)  # Python seeds it anew in a fork
        _isolate(sender.fileno())
        objects = [] if has_fixed_order(sampler) else ObjectGraph(sampler, excluding=dataset).objects
        if not any(map(_is_shared_memory, objects)):  # through which the copy would advance the real sampler
            for index in indices:
                sender.send(transport.dumps(index))
            sender.send(None)
    os._exit(0)


class IndexPredictor:
    """It may be wrong, so the caller compares each index with the one that the real sampler yields."""

    def __init__(self, sampler: object, indices: Iterator[object], dataset: object) -> None:
        self._process, self._receiver = workers.start_process(
            multiprocessing.get_context("fork"), _run_ahead, sampler, indices, dataset, random.getstate()
        )
        self._ended = False

    def next(self) -> list[bytes] | None:
        """The next index, as `transport.dumps` gives it, or None after the last."""
        if self._ended:
            return None
        if not self._receiver.poll(_TIMEOUT):
            raise PredictionError
        try:
            index = self._receiver.recv()
        except EOFError:
            raise PredictionError from None
        self._ended = index is None
        return index

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._receiver.close()
