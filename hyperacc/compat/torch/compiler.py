"""Dynamo, AOTAutograd and Inductor."""

from __future__ import annotations

import contextlib
import importlib
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

import torch

from hyperacc.compat import find

#: Loaded once anything may be compiled.
COMPILER = "torch._dynamo"


def skip_frames(*functions: Any) -> None:
    """Keeps the compiler from starting a graph at these functions. It may still inline them."""
    if skip := find("torch._dynamo.eval_frame", "skip_code"):
        for function in functions:
            skip(function.__code__)


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable` for hooks, which is cheap while no compiled function is running."""
    disabled = getattr(torch, "_disable_dynamo", torch.compiler.disable)(function)
    frames = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    compiler = getattr(frames, "get_eval_frame_callback", lambda: True)

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if compiler() is None else disabled(*args, **kwargs)

    return call


def _patch_config(module: str, name: str, value: Any) -> AbstractContextManager[Any]:
    config = importlib.import_module(f"{module}.config")
    return config.patch(**{name: value}) if hasattr(config, name) else contextlib.nullcontext()


def can_compile_backward_now() -> bool:
    return hasattr(importlib.import_module("torch._functorch.config"), "force_non_lazy_backward_lowering")


def compile_backward_now() -> AbstractContextManager[Any]:
    """Makes a backward graph's compile errors surface where a backend can catch them."""
    return _patch_config("torch._functorch", "force_non_lazy_backward_lowering", True)


def eager_on_tracing_errors() -> AbstractContextManager[Any]:
    return _patch_config("torch._dynamo", "suppress_errors", True)


def inductor_config() -> Any:
    return importlib.import_module("torch._inductor.config")


def dynamo_error() -> type[Exception]:
    """The base class of failures of tracing, as opposed to errors of the traced code at run time."""
    return find("torch._dynamo.exc", "TorchDynamoException", _Never)


def recompile_limit_error() -> type[Exception]:
    return find("torch._dynamo.exc", "FailOnRecompileLimitHit", _Never)


class _Never(Exception):
    pass


def compile_backend(name: str, mode: str) -> Callable[..., Any]:
    """The registered backend, with Inductor's mode applied."""
    backend = find("torch._dynamo", "lookup_backend")(name)
    if name != "inductor" or mode == "default":
        return backend
    patches = find("torch._inductor", "list_mode_options")(mode)
    return lambda graph, inputs: backend(graph, inputs, config_patches=patches)


def graph_break(graph: torch.fx.GraphModule) -> str | None:
    """Why and where a captured graph ends early, or None if it reaches the function's end."""
    cause = getattr(graph, "compile_subgraph_reason", None)
    if cause is None or not getattr(cause, "graph_break", False):
        return None
    frame = cause.user_stack[-1] if cause.user_stack else None
    where = f"{frame.filename}:{frame.lineno}: " if frame else ""
    return where + str(cause.reason).strip().splitlines()[0]


def recompile_cause() -> tuple[CodeType, str] | None:
    """Inside a backend: the function being compiled again and the guard that failed, if any."""
    try:
        code = find("torch._dynamo.symbolic_convert", "InstructionTranslator").current_tx().f_code
        failures = find("torch._dynamo.utils", "guard_failures").get(code)
    except AttributeError:
        return None
    # Each earlier compilation reports a failed guard, as "0/2: cause". The latest one tells what changed.
    found = [re.match(r"(?:\d+/(\d+): )?(.+)", str(failure)) for failure in reversed(failures or ())]
    latest = max(filter(None, found), key=lambda match: int(match[1] or 0), default=None)
    return (code, latest[2]) if latest else None


def is_compiled(module: torch.nn.Module) -> bool:
    """True for the result of `torch.compile(module)` or `module.compile()`."""
    return "_orig_mod" in module._modules or getattr(module, "_compiled_call_impl", None) is not None


def restart_error() -> type[Exception]:
    return find("torch._dynamo.exc", "RestartAnalysis", _Never)
