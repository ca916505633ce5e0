"""What a proof about a module or function rests on, in a form that is quick to check again."""

from __future__ import annotations

import types
from typing import Any

from torch import Tensor, nn

from hyperacc.compat.torch.modules import has_hooks
from hyperacc.compat.torch.tensors import version_counter
from hyperacc.guard import reach

_SMALL = 64
_BY_IDENTITY = (type, types.ModuleType, types.BuiltinFunctionType)


def _mark(value: Any, root: Any) -> Any:
    """Stands for the value without its parts. It refers to no instance, so it keeps no model alive."""
    if reach.is_constant(value) or isinstance(value, _BY_IDENTITY):
        return value
    if isinstance(value, nn.Module):
        # The module's own hooks run around a replacement. Those of a child that it skips would not.
        is_hooked = value is not root and has_hooks(value)
        return type(value), is_hooked, value.training == getattr(root, "training", value.training)
    if isinstance(value, types.FunctionType):
        return () if "__wrapped__" in vars(value) else value.__code__
    if isinstance(value, Tensor):
        readable = type(value) in (Tensor, nn.Parameter) and value.is_cpu and value.numel() <= _SMALL
        return value.tolist() if readable else (id(value), version_counter(value))
    if type(value).__module__ == "numpy" and hasattr(type(value), "flat"):
        return value.flat[:_SMALL].tobytes()
    return type(value)


class Premises:
    """Everything that the code of a module or function could read when this was made."""

    def __init__(self, root: Any) -> None:
        self._reach = reach.Reach(root)
        self.marks = self._marks(root)

    def hold(self, root: Any) -> bool:
        return self._marks(root) == self.marks

    def _marks(self, root: Any) -> list[Any]:
        return [_mark(value, root) for value in self._reach.values(root)]
