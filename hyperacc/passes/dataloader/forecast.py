"""Learns which indices a sampler will yield, without advancing it: a forked copy runs ahead instead."""

from __future__ import annotations

import contextlib
import mmap
import multiprocessing
import os
import random
import signal
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

from hyperacc.passes.dataloader import survey, transport

#: Seconds to wait for an index. A copy that calls a collective never answers.
TIMEOUT = 10.0
_OUTSIDE_EFFECTS = (
    *("os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.system", "os.truncate"),
    *("socket.connect", "socket.sendto", "sqlite3.connect", "subprocess.Popen"),
)


class NoForecastError(Exception):
    """The sampler cannot run in another process."""


def is_plain(sampler: Any) -> bool:
    """True if the sampler's order is fixed at its first index, so that reading further changes nothing."""
    if type(sampler) is data.BatchSampler:
        return is_plain(sampler.sampler)
    if type(sampler) is data.RandomSampler:
        return sampler.generator is None  # it draws from a given one until its end
    at_once = (data.DistributedSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
    return type(sampler) in (data.SequentialSampler, *at_once, list, tuple, range)


def _is_shared(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.device.type == "cpu" and value.layout is torch.strided and value.is_shared()
    if survey.is_array(value):
        return value.flags.writeable and _is_shared(value.base)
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


def _run_ahead(sender: Any, sampler: Any, indices: Iterator[Any], dataset: Any, state: Any) -> None:
    with contextlib.suppress(BaseException):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        torch.set_num_threads(1)
        random.setstate(state)  # Python seeds it anew in a fork
        _isolate(sender.fileno())
        if is_plain(sampler) or not any(map(_is_shared, survey.Survey(sampler, without=dataset).objects)):
            for index in indices:
                sender.send(transport.dumps(index))
            sender.send(None)
    os._exit(0)


class Forecast:
    """A guess. The caller compares each index with the one that the real sampler yields."""

    def __init__(self, sampler: Any, indices: Iterator[Any], dataset: Any) -> None:
        context = multiprocessing.get_context("fork")
        self._receiver, sender = context.Pipe(duplex=False)
        arguments = sender, sampler, indices, dataset, random.getstate()
        self._process = context.Process(target=_run_ahead, args=arguments, daemon=True)
        self._ended = False
        with sender:
            self._process.start()

    def next(self) -> list[bytes] | None:
        """The next index, as `transport.dumps` gives it, or None after the last."""
        if self._ended:
            return None
        if not self._receiver.poll(TIMEOUT):
            raise NoForecastError
        try:
            index = self._receiver.recv()
        except EOFError:
            raise NoForecastError from None
        self._ended = index is None
        return index

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._receiver.close()
