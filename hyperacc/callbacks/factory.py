"""What Lightning calls for every Trainer, through an entry point. Without a flag it imports nothing more."""

from __future__ import annotations

import os
from typing import Any

_SWITCHES = ("HA_USE_LIGHTNING", "HA_USE_ALL", "HA_USE_ALL_HOOKS", "HA_CONFIG")


def lightning_callbacks() -> list[Any]:
    if not any(os.environ.get(name, "").strip() for name in _SWITCHES):
        return []
    from hyperacc.options import resolve

    options = resolve(default_set=False)
    if not options.enabled("lightning"):
        return []
    from hyperacc.callbacks.lightning import AutomaticCallback

    return [AutomaticCallback(resolve(default_set=options.is_on("lightning")))]
