"""Intercepts the calls of every module, in a way that profilers survive.

When a profiler first records stacks, it notes the code of `nn.Module.__call__`. From then on it takes each
frame of that code for a module's call, and reads the local `self` unchecked. The wrapper of `Edits.wrap` has
no such local and serves many functions, so it would end the process with a segmentation fault.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from hyperacc import compat
from hyperacc.patching import Edits


def intercept(edits: Edits, around: Callable[..., Any]) -> None:
    """Route every module's calls through `around(original, module, *args, **kwargs)`."""
    edits.wrap(nn.Module, "__call__", around)
    routed = nn.Module.__call__

    @functools.wraps(routed)
    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return routed(self, *args, **kwargs)

    edits.set_attribute(nn.Module, "__call__", call)
    compat.wrap_profiler_start(edits.wrap, _start_on_stock_call)


def _start_on_stock_call(start: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A profiler that noted our code would name no module once we have undone it."""
    shown = Edits()
    shown.set_attribute(nn.Module, "__call__", inspect.unwrap(nn.Module.__call__))
    try:
        return start(*args, **kwargs)
    finally:
        shown.undo()
