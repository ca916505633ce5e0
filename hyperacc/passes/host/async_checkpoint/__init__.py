"""`async_checkpoint`: the step waits only for a copy to host memory, and a thread writes the files."""

from __future__ import annotations

import sys

from hyperacc import compat
from hyperacc.passes.base import LIGHTNINGS, Declined, Pass


def _has(module: str, name: str) -> bool:
    return hasattr(sys.modules.get(module), name)


class AsyncCheckpoint(Pass):
    def can_apply_at_import(self) -> bool:
        return False

    def apply(self, target: object) -> None:
        from hyperacc.compat.torch import steps
        from hyperacc.compat.transformers import can_redirect_checkpoints
        from hyperacc.passes.host.async_checkpoint import access
        from hyperacc.passes.host.async_checkpoint.frameworks import Saves
        from hyperacc.passes.host.async_checkpoint.writer import Writer

        lightnings = [package for package in LIGHTNINGS if _has(package, "Trainer")]
        if not (lightnings or _has("accelerate", "Accelerator")):
            raise Declined("a plain loop writes its checkpoints itself")
        if reason := compat.missing(self.name):
            raise Declined(reason)
        self._writer = writer = Writer()
        self.edits.on_undo(writer.close)
        saves = Saves(writer, self.outcome)
        for package in lightnings:
            saves.patch_lightning(package, self.edits)
        if _has("accelerate", "Accelerator"):
            saves.patch_accelerate(self.edits)
        if _has("transformers.trainer", "Trainer") and can_redirect_checkpoints():
            saves.patch_trainer(self.edits)
        access.install(self.edits)
        self.irreversible("an audit hook stays in the interpreter, and does nothing")
        steps.subscribe(self.edits, lambda _: writer.poll())
        self.outcome.waiting = self.outcome.watching = True
        self.outcome.waits_for = "the framework has saved no unsharded checkpoint"
        self.outcome.default_reason = "written in the background"

    def finish(self) -> None:
        self.outcome.watching = False  # so that the log tells of a run in which it never acted
        self._writer.wait()


PASS = AsyncCheckpoint
