"""Worker processes. Each loads a batch, and checks that doing so left no trace in its process.

A load that changes nothing is one that the training process can skip. At the first load that does change
something, the training process is therefore still in stock's state, and can take over.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import multiprocessing
import os
import signal
import socket
import sys
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import NamedTuple, Protocol

import torch
from torch.utils.data import Dataset

from hyperacc.compat.torch import dataloader as private
from hyperacc.errors import summary
from hyperacc.passes.dataloader import transport
from hyperacc.passes.dataloader.object_graph import ObjectGraph, generators_in_modules, generators_in_process
from hyperacc.passes.dataloader.snapshot import Snapshot
from hyperacc.runtime import random_state

CHANGES = "it changes as it is read (a counter or a cache), and workers would each change a copy"
HIDDEN_GENERATOR = "it draws from a random generator that is not global, whose numbers workers would repeat"
HIDDEN_STATE = "it loads the same indices differently twice, from a hidden random generator or other state"

#: Seconds for workers to finish their batch, so that no file that a dataset writes is left half done.
_GRACE = 5.0


class Fetcher(Protocol):
    """The part of torch's iterator that loads and collates a batch."""

    dataset: Dataset
    collate_fn: Callable[..., object]

    def fetch(self, index: object) -> object: ...


@dataclass
class DatasetTraits:
    """What the dry run found harmless in a dataset."""

    #: Its first batch fills in attributes or opens files.
    initialises_lazily: bool = False
    #: It draws from the system's entropy, so no two loads agree, with or without workers.
    uses_entropy: bool = False


@dataclass
class BatchStatus:
    #: Why no worker may load this dataset.
    problem: str | None = None
    #: The exception that loading this batch raised.
    error: str | None = None
    drew_random: bool = False
    row_checksum: int = 0


_Worker = tuple[BaseProcess, Connection]
Answer = tuple[BatchStatus, transport.Packed]


class Request(NamedTuple):
    indices: list[bytes]
    #: None if the worker has died.
    answer: Future[Answer | None]


def seed_batch(seed: int) -> None:
    if "numpy" in sys.modules:
        import numpy.random  # noqa: F401  # NumPy would load it at its first use, and seed it from the system
    random_state.seed(seed)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _reset_native_generators() -> None:
    """Put the generators of C and OpenCV in a known state, because their state cannot be read."""
    _libc().srand(12345)
    if set_seed := getattr(sys.modules.get("cv2"), "setRNGSeed", None):
        set_seed(12345)


def _draw_native_numbers() -> list[object]:
    """The next numbers of those generators, which show whether anything drew since their reset."""
    drawn = [_libc().rand()]
    if hasattr(sys.modules.get("cv2"), "setRNGSeed"):
        drawn.append(sys.modules["cv2"].randu(sys.modules["numpy"].zeros(2), 0, 1).tobytes())
    return drawn


class CheckedFetcher:
    """Loads batches, and notices what else each load does."""

    def __init__(self, fetcher: Fetcher, generators: list[object], snapshot: Snapshot | None = None) -> None:
        self._fetcher, self._generators = fetcher, generators
        self.snapshot = snapshot or Snapshot(ObjectGraph(fetcher.dataset, fetcher.collate_fn))
        self._first_snapshot = self.snapshot
        #: The state in which the last load left the global generators, if it drew from them.
        self.state_after_draws: list[object] | None = None
        self._used_hidden_generator = self.imported_module = False
        self.seconds = 0.0

    def load(self, index: object, seed: int) -> transport.Packed:
        _reset_native_generators()
        native_numbers, module_count = _draw_native_numbers(), len(sys.modules)
        _reset_native_generators()
        seed_batch(seed)
        global_before, local_before = random_state.global_states(), self._local_states()
        try:
            start = time.perf_counter()
            batch = self._fetcher.fetch(index)
            self.seconds = time.perf_counter() - start
            return transport.pack(batch)
        finally:
            global_after = random_state.global_states()
            self.state_after_draws = global_after if global_after != global_before else None
            self._used_hidden_generator |= self._local_states() != local_before
            self._used_hidden_generator |= _draw_native_numbers()[: len(native_numbers)] != native_numbers
            self.imported_module = len(sys.modules) != module_count
            if self.imported_module:
                self._generators = self._generators + generators_in_modules(list(sys.modules)[module_count:])

    def _local_states(self) -> list[object]:
        # An accelerator's generator needs no watching, because a draw from it fails in a worker.
        host = torch.default_generator.device
        on_host = [g for g in self._generators if not isinstance(g, torch.Generator) or g.device == host]
        return [random_state.state_of(generator) for generator in on_host]

    def accept_lazy_state(self) -> str | None:
        """Accept what the dataset has filled in so far. Returns why that is unsafe, if it is."""
        graph = ObjectGraph(self._fetcher.dataset, self._fetcher.collate_fn)
        self.snapshot = Snapshot(graph)
        return graph.why_unsafe_in_workers(allow_handles=True)

    def problem(self) -> str | None:
        if self._used_hidden_generator:
            return HIDDEN_GENERATOR
        return CHANGES if self.snapshot.changed() else None

    def answer(
        self, traits: DatasetTraits, is_first: bool, index: list[bytes], seed: int, twice: bool
    ) -> Answer:
        nothing = transport.Packed(b"")
        try:
            packed = self.load(transport.loads(index), seed)
            state, problem = self.state_after_draws, None
            if is_first and traits.initialises_lazily and self.snapshot.changed():
                problem, twice = self.accept_lazy_state(), True
            # The generators of a module that this load imported were not watched yet.
            if twice or self.imported_module:
                checksums = packed.checksums()
                packed = self.load(transport.loads(index), seed)
                is_repeatable = not traits.uses_entropy
                if is_repeatable and (packed.checksums() != checksums or self.state_after_draws != state):
                    problem = problem or self.problem() or HIDDEN_STATE
        except BaseException as error:
            return BatchStatus(self.problem(), error=summary(error)), nothing
        if problem := problem or self.problem():
            return BatchStatus(problem), nothing
        # The training process compares it with its own dataset, which has filled in nothing.
        row_checksum = self._first_snapshot.row_checksum(self._fetcher.dataset, transport.loads(index))
        return BatchStatus(drew_random=state is not None, row_checksum=row_checksum), packed


def start_process(
    context: BaseContext, main: Callable[..., None], *arguments: object, duplex: bool = False
) -> tuple[BaseProcess, Connection]:
    """Run `main(connection, *arguments)` in a daemon. Returns it, and our end of the connection."""
    ours, theirs = context.Pipe(duplex)
    process = context.Process(target=main, args=(theirs, *arguments), daemon=True)  # type: ignore[attr-defined]
    with theirs:
        process.start()
    return process, ours


def prepare_process() -> None:
    """Prepare a new process as torch prepares a worker."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a trainer's handler would keep it alive at exit
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the loop may catch the interrupt and go on
    torch.set_num_threads(1)


def _serve(
    connection: Connection,
    worker_info: tuple[int, int, int],
    fetcher: Fetcher,
    traits: DatasetTraits,
    inherited: tuple[list[object], Snapshot] | None,
) -> None:
    """Answer requests until the training process hangs up or ends.

    `worker_info` is the worker's id, the worker count and a seed. Only a fork inherits the generators to
    watch and the snapshot.
    """
    prepare_process()
    private.become_worker(*worker_info, fetcher.dataset)
    parent = multiprocessing.parent_process()
    assert parent is not None
    # Whatever goes wrong here, the training process sees the connection close and loads by itself.
    with contextlib.suppress(Exception):
        generators, snapshot = inherited or (generators_in_process(), None)
        checked, is_first = CheckedFetcher(fetcher, generators, snapshot), True
        while parent.sentinel not in wait([connection, parent.sentinel]):
            transport.send(connection, *checked.answer(traits, is_first, *connection.recv()))
            is_first = False


class WorkerPool:
    """The workers of one iterator. They answer in the order of the requests, and end with the pool."""

    def __init__(self, pinning_setup: Callable[[], None] | None) -> None:
        self._pinned = pinning_setup is not None
        self._workers: list[_Worker] = []
        self._requests = 0
        self.pending: collections.deque[Request] = collections.deque()
        # A thread copies the batches in while the loop computes. It starts at the first request.
        self._reader = ThreadPoolExecutor(1, "hyperacc-loader", pinning_setup)
        #: Called when the pool closes.
        self.cleanups: list[Callable[[], None]] = []
        self.close = weakref.finalize(self, _stop, os.getpid(), self._workers, self._reader, self.cleanups)

    def add_worker(self, context: BaseContext, *arguments: object) -> None:
        self._workers.append(start_process(context, _serve, *arguments, duplex=True))

    def request(self, index: list[bytes], seed: int, twice: bool) -> None:
        _, connection = self._workers[self._requests % len(self._workers)]
        self._requests += 1
        with contextlib.suppress(OSError):  # a dead worker shows in the answer
            connection.send((index, seed, twice))
        self.pending.append(Request(index, self._reader.submit(_receive, connection, self._pinned)))


def _receive(connection: Connection, pinned: bool) -> Answer | None:
    try:
        return transport.receive(connection, pinned)
    except Exception:
        return None


def _stop(
    owner: int, workers: list[_Worker], reader: ThreadPoolExecutor, cleanups: list[Callable[[], None]]
) -> None:
    if os.getpid() != owner:  # a fork has dropped its copy of the pool
        return
    reader.shutdown(wait=False, cancel_futures=True)
    for _, connection in workers:
        # Closing would neither wake the reader nor reach the worker, because forks hold this end too.
        end = socket.socket(fileno=connection.fileno())
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
        end.detach()
    while cleanups:
        cleanups.pop()()
    deadline = time.monotonic() + _GRACE
    while workers:
        process, _ = workers.pop()
        process.join(max(0.0, deadline - time.monotonic()))
        process.kill()
        process.join()
