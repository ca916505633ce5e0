"""Where Lightning, Accelerate and `transformers.Trainer` save, and how each deletes older checkpoints."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hyperacc.compat import transformers as private
from hyperacc.compat.torch import serialization
from hyperacc.outcomes import Outcome
from hyperacc.passes.host.async_checkpoint import access, peers, snapshot
from hyperacc.passes.host.async_checkpoint.deferring import deferring
from hyperacc.passes.host.async_checkpoint.staging import Staging
from hyperacc.passes.host.async_checkpoint.writer import Writer
from hyperacc.runtime.edits import Edits

Call = Callable[..., Any]

_UNSHARDED = ("NO", "MULTI_")


class Saves:
    def __init__(self, writer: Writer, outcome: Outcome) -> None:
        self._writer, self._outcome = writer, outcome
        #: The step of Lightning's latest checkpoint, and its records until they are written.
        self._step, self._records = -1, list[serialization.Record]()

    def _as_stock(self, reason: str) -> None:
        self._writer.wait()
        self._outcome.note(f"written in the loop, because {reason}")
        self._outcome.waiting = self._outcome.watching = False

    def _no_room(self) -> None:
        self._outcome.note("written in the loop, because the host has no memory for a copy")

    @contextlib.contextmanager
    def _staged(self, target: Path, levels_above: int = 1, joins: bool = False) -> Iterator[Staging]:
        """Once the block has filled it, it is published in the background."""
        with self._writer.saving(target, joins):
            staging = Staging(target, levels_above)
            try:
                yield staging
            except BaseException:
                access.unheard(staging.discard)
                raise
            self._outcome.calls += bool(staging.writes)
            self._writer.submit(target, staging.publish, staging.discard)

    @contextlib.contextmanager
    def _in_folder(self, target: Path, levels_above: int = 1) -> Iterator[Path]:
        with self._staged(target, levels_above) as staging, deferring(staging, self._no_room):
            staging.make(staging.path)
            yield staging.path

    # Lightning

    def patch_lightning(self, package: str, edits: Edits) -> None:
        strategy = sys.modules[f"{package}.strategies"].Strategy
        plain_io = sys.modules[f"{package}.plugins"].TorchCheckpointIO

        def save(
            stock: Call, owner: Any, /, checkpoint: Any, filepath: Any, storage_options: Any = None
        ) -> None:
            if type(owner.checkpoint_io) is not plain_io:
                self._as_stock(f"{type(owner.checkpoint_io).__name__} writes it")
            elif storage_options is not None or "://" in str(filepath) or str(filepath).startswith("~"):
                self._as_stock("it goes through fsspec")
            else:
                return self._save_file(owner, checkpoint, access.entry(filepath))
            stock(owner, checkpoint, filepath, storage_options)

        def remove(stock: Call, owner: Any, /, filepath: Any) -> None:
            if self._writer.targets and owner.is_global_zero:
                self._writer.submit(self._writer.targets[-1], functools.partial(stock, owner, filepath))
            else:
                stock(owner, filepath)

        edits.wrap(strategy, "save_checkpoint", save)
        edits.wrap(strategy, "remove_checkpoint", remove)

    def _save_file(self, strategy: Any, checkpoint: dict[str, Any], target: Path) -> None:
        # `save_last` saves the same step twice, and the second file shares the first one's copy.
        step = checkpoint.get("global_step", -1)
        joins, self._step = step == self._step and len(self._writer.targets) == 1, step
        with self._staged(target, joins=joins) as staging:
            if not strategy.is_global_zero:
                return
            staging.make(staging.path.parent)
            try:
                self._records = snapshot.of_object(checkpoint, self._records.copy())
            except snapshot.NoRoom:
                self._no_room()
                _write_file(serialization.pickled(checkpoint), staging.path)
            else:
                staging.writes[staging.path] = functools.partial(_write_file, self._records, staging.path)

    # Accelerate

    def patch_accelerate(self, edits: Edits) -> None:
        def after_the_write(stock: Call, /, *args: Any, **kwargs: Any) -> Any:
            self._writer.wait()
            return stock(*args, **kwargs)

        def load_state(stock: Call, /, *args: Any, **kwargs: Any) -> Any:
            self._writer.wait()
            peers.wait_for_rank_0()
            return stock(*args, **kwargs)

        accelerator = sys.modules["accelerate"].Accelerator
        edits.wrap(accelerator, "save_state", self._save_state)
        edits.wrap(accelerator, "load_state", load_state)
        edits.wrap(accelerator, "end_training", after_the_write)

    def _is_sharded(self, accelerator: Any) -> bool:
        if is_sharded := not (kind := accelerator.distributed_type.name).startswith(_UNSHARDED):
            self._as_stock(f"{kind} writes it")
        return is_sharded

    def _save_state(
        self, stock: Call, accelerator: Any, /, output_dir: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        project, edits = accelerator.project_configuration, Edits()
        is_numbered = project.automatic_checkpoint_naming
        if self._is_sharded(accelerator) or not (is_numbered or output_dir):
            return stock(accelerator, output_dir, *args, **kwargs)
        if is_numbered:
            self._writer.wait()
            output_dir = Path(
                accelerator.project_dir, "checkpoints", f"checkpoint_{accelerator.save_iteration}"
            )
            is_taken = output_dir.exists()
            accelerator.wait_for_everyone()  # as in stock, and so that all ranks have seen the same
            if is_taken:  # stock raises, unless it rotates that one away
                return stock(accelerator, None, *args, **kwargs)
            output_dir.parent.mkdir(parents=True, exist_ok=True)
            edits.set_attribute(project, "automatic_checkpoint_naming", False)
        target = access.real_path(output_dir)
        try:
            # `load_state` takes whatever lies among the numbered checkpoints for one of them.
            with self._in_folder(target, levels_above=2 if is_numbered else 1) as staged:
                stock(accelerator, str(staged), *args, **kwargs)
        finally:
            edits.undo()
        if is_numbered and project.total_limit is not None and accelerator.is_main_process:
            self._writer.submit(target, functools.partial(_rotate, target, project.total_limit))
        return Path(output_dir)

    # transformers.Trainer

    def patch_trainer(self, edits: Edits) -> None:
        def on_train_end(stock: Call, /, *args: Any, **kwargs: Any) -> Any:
            self._writer.wait()
            return stock(*args, **kwargs)

        edits.wrap(private.SAVE_CHECKPOINT.owner(), private.SAVE_CHECKPOINT.name, self._save_checkpoint)
        edits.wrap(sys.modules["transformers.trainer_callback"].CallbackHandler, "on_train_end", on_train_end)

    def _save_checkpoint(
        self, stock: Call, trainer: Any, /, model: Any, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        if trainer.args.push_to_hub:
            self._as_stock("it is pushed to the Hub")
        if trainer.args.push_to_hub or self._is_sharded(trainer.accelerator):
            return stock(trainer, model, trial, *args, **kwargs)
        run_dir, name = private.run_folder(trainer, trial), f"checkpoint-{trainer.state.global_step}"
        rotations: list[Callable[[], object]] = []

        target = access.real_path(run_dir) / name
        with self._in_folder(target) as staged:
            places = {str(staged): os.path.join(run_dir, name), str(staged.parent): run_dir}

            def published(value: Any) -> Any:
                return places.get(value, value) if isinstance(value, str) else value

            def rotate_later(rotate: Call, /, *args: Any, **kwargs: Any) -> None:
                keywords = {key: published(value) for key, value in kwargs.items()}
                rotations.append(functools.partial(rotate, *map(published, args), **keywords))

            with private.saving_into(trainer, str(staged.parent), rotate_later):
                stock(trainer, model, trial, *args, **kwargs)
            if (best := trainer.state.best_model_checkpoint) in places:
                trainer.state.best_model_checkpoint = published(best)
                if trainer.args.should_save:
                    trainer.state.save_to_json(str(staged / "trainer_state.json"))
        for rotate in rotations:
            self._writer.submit(target, rotate)


def _write_file(records: list[serialization.Record], path: Path) -> None:
    """Through an open file, as Lightning does. It frees the records."""
    try:
        with path.open("wb") as file:
            serialization.write(records, file)
    finally:
        records.clear()


def _rotate(newest: Path, limit: int) -> None:
    """As `save_state` does, but only once the new checkpoint is whole."""
    numbered = [
        (int(found[1]), path) for path in newest.parent.iterdir() if (found := re.search(r"(\d+)", path.name))
    ]
    older = [path for _, path in sorted(numbered) if path != newest]
    for folder in older[: max(0, len(older) + 1 - limit)]:
        shutil.rmtree(folder)
