"""What Lightning calls for every Trainer, through an entry point. Without a flag it imports nothing more."""

import os
import sys
from typing import Any


def lightning_callbacks() -> list[Any]:
    flagged = any(name.startswith(("HA_USE_", "HA_CONFIG", "HYPERACC_")) for name in os.environ)
    if not (flagged or "hyperacc.auto" in sys.modules):
        return []
    from hyperacc.options.resolve import for_framework

    if (options := for_framework("lightning")) is None:
        return []
    from hyperacc.callbacks.lightning import BY_FLAG, AddedCallback

    return [AddedCallback(options, BY_FLAG)]
