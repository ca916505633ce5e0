"""The three ways in which torch itself takes a tensor's address without asking its subclass."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch.utils import dlpack

from hyperacc.compat.torch import dispatcher, subclass
from hyperacc.passes.model.deferred.tensor import deferred_in
from hyperacc.runtime.edits import Edits, Shared


def _on_computed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    for member in deferred_in([args, kwargs]):
        member.family.compute()
    return function(*args, **kwargs)


def _install(edits: Edits) -> None:
    edits.on_undo(dispatcher.override_for_subclasses(subclass.DATA_CHECK, _on_computed))
    for cls in subclass.script_callables():  # TorchScript's fused kernels read their inputs directly
        edits.wrap(cls, "__call__", _on_computed)
    # Modules usually import `to_dlpack` by name, so each of those names is replaced.
    original = dlpack.to_dlpack
    for module in [module for module in list(sys.modules.values()) if type(module) is ModuleType]:
        for name in [name for name, value in list(vars(module).items()) if value is original]:
            if not name.startswith("_") or not module.__name__.startswith("torch."):
                edits.wrap(module, name, _on_computed)


#: While it is held, each of them computes deferred tensors first.
patches = Shared(_install)
