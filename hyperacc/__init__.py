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
    """What ran and why the rest did not, for the run in progress or else the last one."""
    return importlib.import_module("hyperacc.outcomes").current()


def undo() -> None:
    """Take back everything that can be taken back. The report names the rest."""
    if "hyperacc.engine" in sys.modules:
        sys.modules["hyperacc.engine"].undo()


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("hyperacc.ops")
    if name not in _LAZY:
        raise AttributeError(f"module 'hyperacc' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
