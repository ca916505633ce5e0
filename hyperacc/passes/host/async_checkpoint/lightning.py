"""Defers the saves of Lightning's `ModelCheckpoint`. Each is one file, which only rank 0 writes."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import shutil
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hyperacc.compat import checkpoints as private
from hyperacc.compat.torch import serialization
from hyperacc.passes.host.async_checkpoint import snapshot
from hyperacc.passes.host.async_checkpoint.hooks import foreign
from hyperacc.passes.host.async_checkpoint.writer import PARTIAL, Writer
from hyperacc.runtime.edits import Edits

Call = Callable[..., Any]

_SAVING_HOOKS = ("on_train_batch_end", "on_train_epoch_end", "on_validation_end")
_BY_HAND = "the code that called save_checkpoint may use the file at once"


class LightningSaves:
    def __init__(self, writer: Writer, package: str) -> None:
        self._writer, self._package = writer, sys.modules[package]
        #: The callbacks' hook that is running.
        self._hook: str | None = None
        #: Why the save that is under way cannot be deferred, or None.
        self._obstacle: str | None = _BY_HAND
        #: The step of the latest save, and its records until they are written.
        self._step, self._records = -1, list[serialization.Record]()

    def patch(self, edits: Edits) -> None:
        saver, strategy = self._package.callbacks.ModelCheckpoint, self._package.strategies.Strategy
        calls = sys.modules[f"{self._package.__name__}.trainer.call"]
        edits.wrap(calls, private.CALL_CALLBACKS.name, self._call_callbacks)
        edits.wrap(calls, private.CALL_MODULE.name, self._call_module)
        edits.wrap(saver, private.SAVE_ON_SCHEDULE.name, self._save_on_schedule)
        edits.wrap(saver, "file_exists", self._file_exists)
        edits.wrap(strategy, "save_checkpoint", self._save)
        edits.wrap(strategy, "remove_checkpoint", self._remove)

    def _call_callbacks(self, stock: Call, trainer: Any, hook: str, /, *args: Any, **kwargs: Any) -> Any:
        if hook == "on_exception":
            self._writer.join()
        elif hook == "on_train_end":
            self._writer.wait_for_rank_0()
        else:
            self._writer.wait_before(trainer.callbacks, hook)
        outer, self._hook = self._hook, hook
        try:
            return stock(trainer, hook, *args, **kwargs)
        finally:
            self._hook = outer

    def _call_module(self, stock: Call, trainer: Any, hook: str, /, *args: Any, **kwargs: Any) -> Any:
        self._writer.wait_before([trainer.lightning_module], hook)
        return stock(trainer, hook, *args, **kwargs)

    def _find_obstacle(self, saver: Any, trainer: Any, path: str) -> str | None:
        io = trainer.strategy.checkpoint_io
        if type(saver) is not self._package.callbacks.ModelCheckpoint:
            return f"{type(saver).__name__} may use the file at once"
        if type(io) is not self._package.plugins.TorchCheckpointIO:
            return f"{type(io).__name__} writes it"
        if not os.path.isabs(path):  # ModelCheckpoint makes every local path absolute
            return "it goes through fsspec"
        if self._hook not in _SAVING_HOOKS or trainer.state.fn != "fit" or saver not in trainer.callbacks:
            return "the training loop did not ask for it"
        if any(getattr(callback, "save_last", None) == "link" for callback in trainer.callbacks):
            return "last.ckpt would link to a file that is not there yet"
        name = (
            foreign(trainer.callbacks[trainer.callbacks.index(saver) :], self._hook)
            or foreign(trainer.loggers, "after_save_checkpoint")
            or foreign([trainer, trainer.strategy, io], "save_checkpoint")
            or foreign([trainer.strategy], "remove_checkpoint")
        )
        return name and f"{name} may use the file at once"

    def _save_on_schedule(self, stock: Call, saver: Any, /, trainer: Any, filepath: str) -> None:
        # With `save_last` one step is saved twice. The second file joins the first and shares its copy.
        is_second = trainer.global_step == self._step
        self._step = -1 if is_second else trainer.global_step
        if not is_second:
            self._writer.wait()
        self._obstacle = self._find_obstacle(saver, trainer, filepath)
        try:
            stock(saver, trainer, filepath)
        finally:
            self._obstacle = _BY_HAND

    def _save(
        self, stock: Call, strategy: Any, /, checkpoint: Any, filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        with self._writer.announcing():
            obstacle = self._obstacle
            if strategy.is_global_zero and not obstacle:
                try:
                    return self._defer(checkpoint, os.fspath(filepath))
                except snapshot.NoRoom as error:
                    obstacle = str(error)
            if obstacle:
                self._writer.in_the_loop(obstacle)
            stock(strategy, checkpoint, filepath, *args, **kwargs)

    def _defer(self, checkpoint: dict[str, Any], path: str) -> None:
        with self._writer.copying():
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self._records = snapshot.of_object(checkpoint, self._records.copy())
            self._writer.submit(path, functools.partial(_write, self._records, Path(path)))
        self._writer.outcome.calls += 1

    def _remove(self, stock: Call, strategy: Any, /, filepath: Any) -> None:
        if self._writer.paths:
            self._writer.submit(os.fspath(filepath), functools.partial(stock, strategy, filepath))
        else:
            stock(strategy, filepath)

    def _file_exists(self, stock: Call, saver: Any, /, filepath: Any, trainer: Any) -> bool:
        if os.fspath(filepath) in self._writer.paths:
            self._writer.wait()
        return stock(saver, filepath, trainer)


def _write(records: list[serialization.Record], path: Path) -> None:
    """Writes the file under a hidden name and then renames it. It frees the records."""
    _clear_abandoned(path.parent)
    partial = path.with_name(PARTIAL + uuid.uuid4().hex)
    try:
        with partial.open("xb") as file:
            with contextlib.suppress(OSError):  # some file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            serialization.write(records, file)
            file.flush()
            os.fsync(file.fileno())
            shutil.move(partial, path)
    finally:
        records.clear()
        partial.unlink(missing_ok=True)


def _clear_abandoned(folder: Path) -> None:
    """Deletes what killed jobs have left. A live job locks its file before it writes."""
    for partial in folder.glob(f"{PARTIAL}*"):
        with contextlib.suppress(OSError), partial.open("r+b") as file:
            if partial.stat().st_size:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                partial.unlink()
