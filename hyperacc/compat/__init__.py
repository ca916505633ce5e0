"""Every private name of another library that hyperacc uses, in one module or folder for each library."""

from __future__ import annotations

import functools
import importlib
from typing import Any


@functools.cache
def find(module: str, name: str, default: Any = None) -> Any:
    try:
        return getattr(importlib.import_module(module), name, default)
    except ImportError:
        return default
