"""Tells the frameworks' code, which is known to leave a new checkpoint alone, from any other."""

from __future__ import annotations

from collections.abc import Iterable

from hyperacc.compat.checkpoints import uploads_nothing
from hyperacc.runtime.imports import module_name

_KNOWN_PACKAGES = ("lightning", "pytorch_lightning", "transformers", "peft", "hyperacc")
#: The frameworks' own versions of the hooks that follow a save upload the checkpoint, except for these.
_IDLE = (
    "TrainerCallback.on_save",
    "Logger.after_save_checkpoint",
    "TensorBoardLogger.after_save_checkpoint",
)


def is_known(function: object) -> bool:
    return module_name(function).partition(".")[0] in _KNOWN_PACKAGES


def foreign(owners: Iterable[object], hook: str) -> str | None:
    """The name of the first of these objects' hooks that may use a checkpoint, or None."""
    for owner in owners:
        if (function := getattr(owner, hook, None)) is None:
            continue
        is_safe = is_known(function)
        if is_safe and hook in ("on_save", "after_save_checkpoint"):
            is_safe = function.__qualname__ in _IDLE or uploads_nothing(owner)
        if not is_safe:
            return f"{type(owner).__name__}.{hook}"
    return None
