"""Lightning's private names."""

from __future__ import annotations

from typing import Any


def layer_sync(strategy: Any) -> Any:
    """The plugin with which a Lightning strategy converts BatchNorm layers, if it has one."""
    return getattr(strategy, "_layer_sync", None)


LIGHTNING_SIGTERM_HANDLER = "_sigterm_notifier_fn"
