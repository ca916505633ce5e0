"""Entry points for training frameworks. They only translate events for the engine."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

from hyperacc.callbacks.flavours import PACKAGES
from hyperacc.runtime.imports import when_imported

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


def register_strategy() -> None:
    """Make `strategy="hyperacc"` known to each of Lightning's packages, without importing either."""

    def build() -> object:
        return __getattr__("HyperAccStrategy")()

    def register(module: ModuleType) -> None:
        module.StrategyRegistry.register("hyperacc", build, description="DDP with hyperacc", override=True)

    for package in PACKAGES:
        when_imported(f"{package}.strategies", register)
