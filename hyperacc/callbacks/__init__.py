"""Entry points for training frameworks. They only translate events for the engine."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hyperacc.callbacks.accelerate import HyperAccPlugin
    from hyperacc.callbacks.lightning import HyperAccCallback
    from hyperacc.callbacks.strategy import HyperAccStrategy

__all__ = ["HyperAccCallback", "HyperAccPlugin", "HyperAccStrategy"]

_HOMES = {"HyperAccCallback": "lightning", "HyperAccPlugin": "accelerate", "HyperAccStrategy": "strategy"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
