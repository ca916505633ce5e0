"""Defers the large files of `transformers.Trainer`'s checkpoints.

The Trainer saves into the real folder, but the weights and the optimizer's state are only copied to memory.
The folder then takes a hidden name until the thread has added them, so no job resumes from half a checkpoint.
"""

from __future__ import annotations

import contextlib
import errno
import fnmatch
import functools
import os
import shutil
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from hyperacc.compat import checkpoints as private
from hyperacc.compat.transformers import SAVE_CHECKPOINT
from hyperacc.passes.host.async_checkpoint import snapshot
from hyperacc.passes.host.async_checkpoint.hooks import foreign, is_known
from hyperacc.passes.host.async_checkpoint.writer import PARTIAL, Writer
from hyperacc.runtime.edits import Edits

Call = Callable[..., Any]
#: The functions that write the deferred files, by the files' names.
Writes = dict[str, snapshot.Write]

_LARGE_FILES = ("optimizer.pt", "*model*.safetensors", "*_model*.bin")
#: Where safetensors' `save_file` is, and the names under which libraries have imported it.
_SAVE_FILE = {
    "safetensors.torch": "save_file",
    "transformers.modeling_utils": "safe_save_file",
    "peft.peft_model": "safe_save_file",
}
#: These only write a model card and then call the Trainer's method.
_HARMLESS_OVERRIDES = {
    ("trl.trainer.sft_trainer", SAVE_CHECKPOINT.name),
    ("trl.trainer.dpo_trainer", SAVE_CHECKPOINT.name),
}


class TrainerSaves:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._is_in_callback = False

    def patch(self, edits: Edits) -> None:
        if not private.can_defer_trainer():
            return
        trainer = SAVE_CHECKPOINT.owner()
        edits.wrap(trainer, SAVE_CHECKPOINT.name, self._save)
        edits.wrap(
            sys.modules["transformers.trainer_callback"].CallbackHandler, "call_event", self._call_event
        )
        for name in ("train", *(method.name for method in private.MAY_READ_CHECKPOINTS)):
            edits.wrap(trainer, name, self._after_the_write)
        edits.wrap(
            trainer, private.RUN_EPOCH.name if private.RUN_EPOCH.exists else "training_step", self._loop
        )

    def _after_the_write(self, stock: Call, /, *args: Any, **kwargs: Any) -> Any:
        self._writer.wait_for_rank_0()
        return stock(*args, **kwargs)

    def _loop(self, stock: Call, /, *args: Any, **kwargs: Any) -> Any:
        """A script that catches the error of `train` may look for the last checkpoint."""
        try:
            return stock(*args, **kwargs)
        except BaseException:
            self._writer.join()
            raise

    def _call_event(self, stock: Call, handler: Any, event: str, /, *args: Any, **kwargs: Any) -> Any:
        self._writer.wait_before(handler.callbacks, event)
        outer, self._is_in_callback = self._is_in_callback, True
        try:
            return stock(handler, event, *args, **kwargs)
        finally:
            self._is_in_callback = outer

    def _find_obstacle(self, trainer: Any, folder: Path) -> str | None:
        kind = trainer.accelerator.distributed_type.name
        if not kind.startswith(("NO", "MULTI_")):
            return f"{kind} writes it"
        if trainer.args.push_to_hub:
            return "it is pushed to the Hub"
        if trainer.args.save_on_each_node:
            return "each node writes its own"
        if self._is_in_callback or not (trainer.is_in_train and trainer.control.should_save):
            return "the training loop did not ask for it"
        if any(not file.name.startswith("rng_state_") for file in folder.glob("*")):
            return "its folder exists already"
        name = (
            _overridden_saving(trainer)
            or foreign(trainer.callback_handler.callbacks, "on_save")
            or foreign([trainer.accelerator.unwrap_model(trainer.model)], "save_pretrained")
        )
        return name and f"{name} may use the files at once"

    def _save(self, stock: Call, trainer: Any, /, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        save = functools.partial(stock, trainer, model, trial, *args, **kwargs)
        self._writer.wait()
        run_folder = private.RUN_FOLDER.of(trainer)(trial=trial)
        folder = Path(os.path.abspath(run_folder), f"checkpoint-{trainer.state.global_step}")
        with self._writer.announcing():
            if not trainer.args.should_save:
                save()
            elif obstacle := self._find_obstacle(trainer, folder):
                self._writer.in_the_loop(obstacle)
                save()
            else:
                with self._writer.copying():
                    self._defer(save, folder, trainer.args.world_size)

    def _defer(self, save: Callable[[], None], folder: Path, world_size: int) -> None:
        writes: Writes = {}
        rotations: list[Callable[[], object]] = []
        edits = Edits()
        try:
            self._copy_large_files(edits, folder, writes)
            private.collect_rotations(edits, rotations)
            save()
        except BaseException:
            edits.undo()
            with contextlib.suppress(Exception):  # stock would have written these before the error
                _write(writes, folder)
            raise
        edits.undo()
        partial = folder.with_name(PARTIAL + folder.name)
        if obstacle := _hide(folder, partial, world_size):
            self._writer.in_the_loop(obstacle)
            _write(writes, folder)
            for rotate in rotations:
                rotate()
            return
        self._writer.outcome.calls += bool(writes)
        self._writer.submit(str(folder), functools.partial(_publish, writes, partial, folder))
        for rotate in rotations:
            self._writer.submit(str(folder), rotate)

    def _copy_large_files(self, edits: Edits, folder: Path, writes: Writes) -> None:
        """Until undone, the large files that this thread saves into the folder go to `writes` instead."""
        thread = threading.get_ident()

        def defer(file: object, copy: Callable[[], snapshot.Write | None]) -> bool:
            if threading.get_ident() != thread or not isinstance(file, str | os.PathLike):
                return False
            path = Path(os.path.abspath(file))
            if path.parent != folder or not any(fnmatch.fnmatch(path.name, each) for each in _LARGE_FILES):
                return False
            try:
                if write := copy():
                    writes[path.name] = write
            except snapshot.NoRoom as error:
                self._writer.in_the_loop(str(error))
            return path.name in writes

        def save(stock: Call, /, *args: Any, **kwargs: Any) -> None:
            is_plain = len(args) == 2 and not kwargs
            if not (is_plain and defer(args[1], lambda: snapshot.of_torch_save(args[0]))):
                stock(*args, **kwargs)

        def save_file(stock: Call, /, tensors: Any, filename: Any, metadata: Any = None) -> None:
            if not defer(filename, lambda: snapshot.of_safetensors(stock, tensors, metadata)):
                stock(tensors, filename, metadata)

        edits.wrap(torch, "save", save)
        for name, attribute in _SAVE_FILE.items():
            if hasattr(module := sys.modules.get(name), attribute):
                edits.wrap(module, attribute, save_file)


def _overridden_saving(trainer: Any) -> str | None:
    """The name of a method with which a subclass, or the script, takes part in saving."""
    names = [name for name in dir(SAVE_CHECKPOINT.owner()) if "save" in name or "checkpoint" in name]
    for owner in (trainer, *type(trainer).__mro__):
        for name in names:
            if (method := vars(owner).get(name)) is None or is_known(method):
                continue
            if (getattr(method, "__module__", None), name) not in _HARMLESS_OVERRIDES:
                return f"{type(trainer).__name__}.{name}"
    return None


def _hide(folder: Path, partial: Path, world_size: int) -> str | None:
    """Renames the folder, or returns why it must stay."""
    # The last thing that another rank does in the folder is to open this file, which then moves with it.
    if not all((folder / f"rng_state_{rank}.pth").exists() for rank in range(1, world_size)):
        return "another rank may still write into its folder"
    try:
        if partial.exists():  # a killed job has left it
            shutil.rmtree(partial)
        folder.rename(partial)
    except OSError:
        return "its folder cannot be renamed"
    return None


def _write(writes: Writes, folder: Path) -> None:
    """It frees each copy as soon as that is written."""
    for name in list(writes):
        writes.pop(name)(folder / name)


def _publish(writes: Writes, partial: Path, folder: Path) -> None:
    for abandoned in set(folder.parent.glob(f"{PARTIAL}checkpoint-*")) - {partial}:
        shutil.rmtree(abandoned, ignore_errors=True)
    try:
        _write(writes, partial)
        for file in filter(Path.is_file, partial.rglob("*")):
            with file.open("rb") as written:
                os.fsync(written.fileno())
    except Exception as error:
        # torch and safetensors report a full disk in words of their own, and with no error number.
        is_full = shutil.disk_usage(folder.parent).free < 1 << 20
        writes.clear()
        shutil.rmtree(partial, ignore_errors=True)
        if is_full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
        raise
    if not folder.exists():
        partial.rename(folder)
        return
    # The job has made the folder again to add files of its own. They are the newer ones, so they stay.
    for entry in list(partial.iterdir()):
        if not (folder / entry.name).exists():
            entry.rename(folder / entry.name)
    shutil.rmtree(partial)
