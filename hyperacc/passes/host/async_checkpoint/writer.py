"""The background thread, and the ways to wait for it."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any

from hyperacc.compat.torch.distributed import default_store
from hyperacc.errors import CheckpointError, summary
from hyperacc.outcomes import Outcome
from hyperacc.passes.host.async_checkpoint.hooks import foreign
from hyperacc.runtime import ranks
from hyperacc.runtime.edits import Edits

#: How the name of an unfinished checkpoint begins. No framework takes it for one to resume from.
PARTIAL = ".hyperacc-partial-"
#: How long another rank waits for rank 0's write. It is torch's default timeout for a collective.
_RANK_0_SECONDS = 1800.0


def _sleep_while(condition: Callable[[], bool]) -> None:
    """It holds no lock, because a signal handler that interrupts one wait may begin another."""
    while condition():
        time.sleep(0.002)


class Writer:
    """Runs tasks one after another. After a failure the rest are dropped, so no old checkpoint is deleted."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self._pool = ThreadPoolExecutor(1, "hyperacc-checkpoint")
        self._pid = os.getpid()
        #: Set once the latest task has ended.
        self._ended: threading.Event | None = None
        self._error: CheckpointError | None = None
        #: The paths that tasks have been given since the last wait.
        self.paths: list[str] = []
        self._sigterm = Edits()
        self._is_copying = self._was_terminated = False
        self._saves = 0
        #: On a rank other than 0, the store and the key under which rank 0 tells of the latest save.
        self._awaited: tuple[Any, str] | None = None

    def submit(self, path: str, task: Callable[[], object]) -> None:
        def run() -> None:
            try:
                if self._error is None:
                    task()
            except Exception as cause:
                why = cause.strerror if isinstance(cause, OSError) and cause.strerror else summary(cause)
                message = f"Could not write the checkpoint {path}: {why}. Earlier checkpoints are untouched."
                self._error = CheckpointError(getattr(cause, "errno", None) or errno.EIO, message)
                self._error.__cause__ = cause.with_traceback(None)

        self.paths.append(path)
        self._enqueue(run)

    def _enqueue(self, task: Callable[[], object]) -> None:
        ended = threading.Event()
        try:
            self._pool.submit(task).add_done_callback(lambda _: ended.set())
            self._ended = ended
        except RuntimeError:  # Python is shutting down
            self.join()
            task()

    def _is_writing(self) -> bool:
        return self._ended is not None and not self._ended.is_set() and os.getpid() == self._pid

    def join(self) -> None:
        """Waits, and keeps an error for later, so that it cannot take the place of the job's own."""
        _sleep_while(self._is_writing)

    def wait(self) -> None:
        """Raises CheckpointError, once, if a write has failed."""
        self.join()
        if not self._is_copying:
            self._sigterm.undo()
        error, self._error, self.paths = self._error, None, []
        if error:
            raise error

    def poll(self) -> None:
        if self.paths and not self._is_copying and not self._is_writing():
            self.wait()

    def close(self) -> None:
        self._pool.shutdown(wait=os.getpid() == self._pid)
        self._sigterm.undo()

    def in_the_loop(self, reason: str) -> None:
        """Call it before a save that stock makes."""
        self.wait()
        self.outcome.note(f"written in the loop, because {reason}")
        self.outcome.waiting = self.outcome.watching = False

    # Many ranks

    @contextlib.contextmanager
    def announcing(self) -> Iterator[None]:
        """Around every save, on every rank. Rank 0 marks it in the store until its tasks have ended.

        Rank 0 never waits for another rank, and no collective is added, so ranks need not decide alike.
        """
        store = default_store() if ranks.current().world_size > 1 else None
        self._saves += 1
        key, self._awaited = f"hyperacc/checkpoint/{self._saves}", None
        is_rank_0 = ranks.current().rank == 0
        if store and is_rank_0:
            store.set(key, "writing")
        try:
            yield
        finally:
            if store and is_rank_0:
                self._enqueue(lambda: store.set(key, "ended"))
            elif store:
                self._awaited = store, key

    def wait_before(self, owners: Iterable[object], hook: str) -> None:
        """Waits if this hook of any of the owners may use a pending checkpoint. The report names it."""
        if (self.paths or self._awaited) and (name := foreign(owners, hook)):
            if self.paths:
                self.outcome.note(f"{name} waits for each write")
            self.wait_for_rank_0()

    def wait_for_rank_0(self) -> None:
        """`wait`, on any rank, before code that may use the checkpoint."""
        self.wait()
        if self._awaited and os.getpid() == self._pid:
            (store, key), self._awaited = self._awaited, None
            deadline = time.monotonic() + _RANK_0_SECONDS
            with contextlib.suppress(RuntimeError):  # the store may have ended with rank 0
                _sleep_while(
                    lambda: (
                        store.check([key]) and store.get(key) == b"writing" and time.monotonic() < deadline
                    )
                )

    # SIGTERM

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        """Around a copy and its `submit`. From here until the write has ended, SIGTERM waits."""
        if not self.paths:
            self._hold_sigterm()
        self._is_copying = True
        try:
            yield
        finally:
            self._is_copying = False
            if not self.paths:
                self._sigterm.undo()
            if self._was_terminated:
                self._was_terminated = False
                signal.raise_signal(signal.SIGTERM)

    def _hold_sigterm(self) -> None:
        """Only while a write is in flight, because no handler runs while the main thread waits in C++."""
        before = signal.getsignal(signal.SIGTERM)
        if threading.current_thread() is not threading.main_thread() or before in (None, signal.SIG_IGN):
            return

        def restore() -> None:
            if signal.getsignal(signal.SIGTERM) is handler:
                signal.signal(signal.SIGTERM, before)

        def handler(number: int, frame: FrameType | None) -> None:
            self._was_terminated = self._is_copying and os.getpid() == self._pid
            if self._was_terminated:
                return
            self.join()
            is_outermost = signal.getsignal(signal.SIGTERM) is handler
            restore()
            if callable(before):
                before(number, frame)
            elif is_outermost:
                signal.raise_signal(number)

        signal.signal(signal.SIGTERM, handler)
        self._sigterm.on_undo(restore)
