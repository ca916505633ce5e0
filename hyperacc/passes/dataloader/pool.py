"""The worker processes of one iterator, and the batches that they have been asked for."""

from __future__ import annotations

import collections
import contextlib
import os
import socket
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from hyperacc.passes.dataloader import transport, worker

#: Seconds for workers to finish their batch, so that no file that a dataset writes is left half done.
_GRACE = 5.0

Answer = tuple[worker.Verdict, transport.Packed]


class Pool:
    """Answers in the order of the requests. Its processes end when it is closed or dropped."""

    def __init__(self, pinning_setup: Callable[[], None] | None) -> None:
        self._pinned = pinning_setup is not None
        self._workers: list[tuple[Any, Any]] = []
        self._requests = 0
        #: Each requested index, with its answer.
        self.pending: collections.deque[tuple[list[bytes], Future[Answer | None]]] = collections.deque()
        # A thread copies the batches in while the loop computes. It starts at the first request.
        self._reader = ThreadPoolExecutor(1, "hyperacc-loader", pinning_setup)
        #: Called when the pool closes.
        self.cleanups: list[Callable[[], None]] = []
        self.close = weakref.finalize(self, _stop, os.getpid(), self._workers, self._reader, self.cleanups)

    def add_worker(self, context: Any, *arguments: Any) -> None:
        ours, theirs = context.Pipe()
        process = context.Process(target=worker.serve, args=(theirs, *arguments), daemon=True)
        with theirs:
            process.start()
        self._workers.append((process, ours))

    def request(self, index: list[bytes], seed: int, twice: bool) -> None:
        _, connection = self._workers[self._requests % len(self._workers)]
        self._requests += 1
        with contextlib.suppress(OSError):  # a dead worker shows in the answer
            connection.send((index, seed, twice))
        self.pending.append((index, self._reader.submit(_receive, connection, self._pinned)))


def _receive(connection: Any, pinned: bool) -> Answer | None:
    try:
        return transport.receive(connection, pinned)
    except Exception:
        return None


def _stop(
    owner: int, workers: list[tuple[Any, Any]], reader: ThreadPoolExecutor, cleanups: list[Callable[[], None]]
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
