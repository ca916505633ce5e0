"""Lightning ships twice, as `lightning` and `pytorch_lightning`, and each accepts only its own classes."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from hyperacc.importing import when_imported

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
#: Each framework's feature, and its top-level packages.
FRAMEWORKS = {"lightning": ("lightning", "pytorch_lightning"), "accelerate": ("accelerate",)}


def classes(module: str, name: str) -> tuple[Any, ...]:
    """The class `name` from each installed package's `module`."""
    found, errors = [], []
    # Each package points their shared messages at its own logger, and the user may have silenced theirs.
    shared: Any = sys.modules.get("lightning_utilities.core.rank_zero")
    logger = shared.log if shared and any(package in sys.modules for package in PACKAGES) else None
    for package in PACKAGES:
        try:
            found.append(getattr(importlib.import_module(f"{package}.{module}"), name))
        except Exception as error:  # a stale copy of the package that the user does not use
            errors.append(error)
    if logger:
        shared.log = logger
    if not found:
        raise ImportError("This entry point needs Lightning: pip install lightning") from errors[0]
    return tuple(dict.fromkeys(found))


def register_strategy() -> None:
    """Make `strategy="hyperacc"` known to each package, without importing either."""

    def build() -> Any:
        return importlib.import_module("hyperacc.callbacks.strategy").HyperAccStrategy()

    def register(module: Any) -> None:
        module.StrategyRegistry.register("hyperacc", build, description="DDP with hyperacc", override=True)

    for package in PACKAGES:
        when_imported(f"{package}.strategies", register)
