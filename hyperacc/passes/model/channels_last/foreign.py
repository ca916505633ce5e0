"""Finds modules whose code may hand a tensor to something that a function mode does not see."""

from __future__ import annotations

import inspect
import queue
import sys
import threading
import types
from collections.abc import Hashable
from concurrent.futures import Executor
from typing import Any

import torch
from torch import nn

from hyperacc.compat.torch import tensors
from hyperacc.compat.torch.compiler import is_compiled
from hyperacc.compat.torch.modules import forward_hooks, has_hooks, is_scripted
from hyperacc.guard.premises import Reach

#: Their compiled code reaches a tensor only through its Python methods, if at all.
_TRUSTED = frozenset({"torch", "numpy", *sys.stdlib_module_names})
#: Under any function mode they leave their fast path, which treats padding differently.
_MODE_SHY = (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer)
#: A mode belongs to one thread, and is off inside a custom function.
_BEYOND_MODES = (torch.autograd.Function, threading.Thread, queue.Queue, queue.SimpleQueue, Executor)


def _is_foreign(value: Any) -> bool:
    if isinstance(value, tuple(tensors.script_callables())):
        return True
    if isinstance(value, type):
        return issubclass(value, _BEYOND_MODES)
    if isinstance(value, types.BuiltinFunctionType):
        home = (value.__module__ or "builtins").partition(".")[0]
        return home not in _TRUSTED or _is_foreign(value.__self__)
    return inspect.isfunction(value) and tensors.is_compiled_function(value)


def makeup(root: nn.Module) -> list[Hashable]:
    """Changes when a module within gets another child, class or hook."""
    return [(id(module), type(module), *map(id, forward_hooks(module))) for module in root.modules()]


def is_opaque(module: nn.Module) -> bool:
    """Judged by its own code and hooks. Its children are judged by theirs."""
    if isinstance(module, _MODE_SHY) or is_compiled(module) or is_scripted(module):
        return True
    if type(module).__module__.startswith("torch.nn.") and not has_hooks(module):
        return False
    return any(map(_is_foreign, Reach(module, hooks=True).values(module)))
