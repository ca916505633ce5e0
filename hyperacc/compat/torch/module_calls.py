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

from hyperacc.compat.torch import compiler
from hyperacc.compat.torch.profiler import wrap_profiler_start
from hyperacc.runtime.edits import Edits, Shared
from hyperacc.runtime.imports import when_imported
from hyperacc.runtime.interception import Around


def intercept(edits: Edits, around: Around) -> None:
    """Route every module's eager calls through `around(original, module, *args, **kwargs)`."""
    edits.append(_patch.acquire(edits), around)


def _install(edits: Edits) -> list[Around]:
    original = nn.Module.__call__
    # Innermost first. They share one patch, so that they may be undone in any order.
    arounds: list[Around] = []

    @functools.wraps(original)
    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        proceed = original
        if not compiler.in_dynamo():
            for around in arounds:
                proceed = functools.partial(around, proceed)
        return proceed(self, *args, **kwargs)

    edits.set_attribute(nn.Module, "__call__", call)
    # Otherwise the compiler would take the patch for a function to compile.
    edits.on_undo(when_imported(compiler.COMPILER, lambda _: compiler.skip_frames(call)))
    wrap_profiler_start(edits.wrap, unpatched)
    return arounds


_patch = Shared(_install)


def unpatched(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function that takes note of `nn.Module.__call__`, and shows it torch's own.

    Once the patch is undone, a profiler that noted it would name no module, and Dynamo would trace again.
    """
    if (installed := _patch.installed) is None:
        return function(*args, **kwargs)
    shown = Edits()
    shown.set_attribute(nn.Module, "__call__", inspect.unwrap(nn.Module.__call__))
    try:
        return function(*args, **kwargs)
    finally:
        if _patch.installed is installed:  # the patch may have been undone meanwhile, and must then stay out
            shown.undo()
