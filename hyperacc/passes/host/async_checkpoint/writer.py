"""The background thread, and everything that waits for it."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path
from types import FrameType

from hyperacc.errors import CheckpointError, summary
from hyperacc.passes.host.async_checkpoint import access
from hyperacc.runtime.edits import Edits


class Writer:
    """Runs tasks one after another. After a failure the rest are dropped, so no old checkpoint goes."""

    def __init__(self) -> None:
        self._pool = futures.ThreadPoolExecutor(1, "hyperacc-checkpoint")
        self._last: futures.Future[None] | None = None
        self._error: CheckpointError | None = None
        #: The checkpoints that are on their way.
        self.targets: list[Path] = []
        #: What is in place only for that long.
        self._meanwhile = Edits()
        self._is_copying = self._was_terminated = False
        self._pid = os.getpid()

    @contextlib.contextmanager
    def saving(self, target: Path, joins: bool = False) -> Iterator[None]:
        """Around the copy and its `submit`. Unless it `joins` the write in flight, that one ends first."""
        if not (joins and self.targets):
            self.wait()
            self._hold_sigterm()
        self._is_copying = True
        try:
            yield
            if not self.targets:
                access.listen(self._accessed, self._meanwhile)
            self.targets.append(target)
        finally:
            self._is_copying = False
            if not self.targets:
                self._meanwhile.undo()
            if self._was_terminated:
                self._was_terminated = False
                signal.raise_signal(signal.SIGTERM)

    def submit(self, target: Path, task: Callable[[], object], instead: Callable[[], object] = tuple) -> None:
        """`instead` runs if the task fails or is dropped."""

        def run() -> None:
            try:
                if self._error is None:
                    task()
                    return
            except Exception as cause:
                why = cause.strerror if isinstance(cause, OSError) and cause.strerror else summary(cause)
                message = (
                    f"Could not write the checkpoint {target}: {why}. Earlier checkpoints are untouched."
                )
                self._error = CheckpointError(getattr(cause, "errno", None) or errno.EIO, message)
                self._error.__cause__ = cause.with_traceback(None)
            instead()

        try:
            self._last = self._pool.submit(access.unheard, run)
        except RuntimeError:  # Python is shutting down, or has no thread left
            self._join()
            access.unheard(run)

    def _join(self) -> None:
        if self._last and os.getpid() == self._pid:
            futures.wait([self._last])

    def wait(self) -> None:
        """Raises CheckpointError, once, if a write has failed."""
        self._join()
        self._meanwhile.undo()
        error, self._error, self._last, self.targets = self._error, None, None, []
        if error:
            raise error

    def poll(self) -> None:
        if self.targets and not self._is_copying and (self._last is None or self._last.done()):
            self.wait()

    def close(self) -> None:
        self._pool.shutdown(wait=os.getpid() == self._pid)
        self._meanwhile.undo()

    def _accessed(self, how: str, path: Path) -> None:
        def concerns(target: Path) -> bool:
            # Whoever lists the folder that it goes to, or deletes there, is rotating checkpoints.
            rotates = {
                access.LISTS: path == target.parent,
                access.REMOVES: path.parent == target.parent or target.is_relative_to(path),
            }
            return path.is_relative_to(target) or rotates.get(how, False)

        if how == access.STARTS:
            self._join()
        elif any(map(concerns, self.targets)):
            self._join()
            if self._error and threading.current_thread() is threading.main_thread():
                raise self._error  # it stays, because `os.path.exists` would swallow it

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
            self._join()
            is_outermost = signal.getsignal(signal.SIGTERM) is handler
            restore()
            if callable(before):
                before(number, frame)
            elif is_outermost:
                signal.raise_signal(number)

        signal.signal(signal.SIGTERM, handler)
        self._meanwhile.on_undo(restore)
