"""`async_checkpoint`: the step waits only for a copy to host memory, and a thread writes the files.

A save is deferred only where the framework's own loop makes it and the user's code is not handed the result.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from hyperacc import compat
from hyperacc.passes.base import LIGHTNINGS, Declined, Pass


def _has(module: str, name: str) -> bool:
    return hasattr(sys.modules.get(module), name)


class AsyncCheckpoint(Pass):
    def can_apply_at_import(self) -> bool:
        return False

    def apply(self, target: object) -> None:
        from hyperacc.compat.torch import steps
        from hyperacc.passes.host.async_checkpoint.lightning import LightningSaves
        from hyperacc.passes.host.async_checkpoint.trainer import TrainerSaves
        from hyperacc.passes.host.async_checkpoint.writer import Writer

        lightnings = [package for package in LIGHTNINGS if _has(package, "Trainer")]
        if not (lightnings or _has("accelerate", "Accelerator")):
            raise Declined("a plain loop writes its checkpoints itself")
        if reason := compat.missing(self.name):
            raise Declined(reason)
        self._writer = writer = Writer(self.outcome)
        self.edits.on_undo(writer.close)
        for package in lightnings:
            LightningSaves(writer, package).patch(self.edits)
        if _has("transformers.trainer", "Trainer"):
            TrainerSaves(writer).patch(self.edits)
        if _has("accelerate", "Accelerator"):
            self.edits.wrap(sys.modules["accelerate"].Accelerator, "save_state", self._save_state)
        steps.subscribe(self.edits, lambda _: writer.poll())
        self.outcome.waiting = self.outcome.watching = True
        self.outcome.waits_for = "the framework has saved no unsharded checkpoint"
        self.outcome.default_reason = "written in the background"

    def _save_state(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._writer.in_the_loop("the script may use the files as soon as save_state returns")
        return stock(*args, **kwargs)

    def finish(self) -> None:
        self.outcome.watching = False  # so that the log tells of a run in which it never acted
        self._writer.wait_for_rank_0()


PASS = AsyncCheckpoint
