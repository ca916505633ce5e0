"""One line that makes a PyTorch training job faster without changing what it learns."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from hyperacc import callbacks
from hyperacc.errors import CheckpointError, ConfigError, StrictError
from hyperacc.runtime.version import __version__ as __version__

if TYPE_CHECKING:
    from hyperacc.api import optimize
    from hyperacc.callbacks import HyperAccCallback, HyperAccPlugin, HyperAccStrategy
    from hyperacc.hardware.hccl import hccl_options
    from hyperacc.outcomes import Report

__all__ = [
    "CheckpointError",
    "ConfigError",
    "HyperAccCallback",
    "HyperAccPlugin",
    "HyperAccStrategy",
    "StrictError",
    "hccl_options",
    "optimize",
    "report",
    "undo",
]

# Loaded on first use, so that importing hyperacc does not import torch.
_LAZY = {"optimize": "hyperacc.api", "hccl_options": "hyperacc.hardware.hccl"}
_LAZY |= dict.fromkeys(callbacks.__all__, "hyperacc.callbacks")

callbacks.register_strategy()


def report() -> Report:
    """Returns the report of the current or the last run: which features acted, and why the rest did not.

    Print it for a table, or call its `to_dict()` for JSON data. `report().features["rmsnorm"]` has one
    feature's `status`, `reason`, `backend` and `calls`.
    """
    return importlib.import_module("hyperacc.outcomes").current()


def undo() -> None:
    """Restore every model, optimizer, library and process setting that hyperacc has changed.

    `report().irreversible` lists the few changes that cannot be restored.
    """
    if "hyperacc.engine" in sys.modules:
        sys.modules["hyperacc.engine"].undo()


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("hyperacc.ops")
    if name not in _LAZY:
        raise AttributeError(f"module 'hyperacc' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
