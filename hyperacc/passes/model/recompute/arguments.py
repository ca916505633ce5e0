"""A call's arguments and results, through their containers and plain objects, such as a cache of keys."""

from __future__ import annotations

import copy
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

_DEPTH = 6
_SHARED = (Tensor, nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)


def _state(value: object) -> dict[str, Any] | None:
    return vars(value) if type(value).__dictoffset__ and not isinstance(value, _SHARED) else None


def tensors_in(value: Any, depth: int = _DEPTH, seen: set[int] | None = None) -> Iterator[Tensor]:
    seen = set() if seen is None else seen
    if isinstance(value, Tensor):
        yield value
    elif depth and id(value) not in seen:
        seen.add(id(value))
        parts = value if isinstance(value, list | tuple | dict) else _state(value) or ()
        for part in parts.values() if isinstance(parts, dict) else parts:
            yield from tensors_in(part, depth - 1, seen)


def copied(value: Any, known: dict[int, Any], depth: int = _DEPTH) -> Any:
    """A copy that shares its tensors, except those that `known` replaces by their ids."""
    if id(value) in known or not depth:
        return known.get(id(value), value)
    if type(value) in (list, tuple):
        return type(value)([copied(part, known, depth - 1) for part in value])
    if type(value) is dict:
        return {key: copied(part, known, depth - 1) for key, part in value.items()}
    if not (state := _state(value)):
        return value
    try:
        twin = known[id(value)] = copy.copy(value)
    except Exception:  # a handle or a lock, which a recomputation may share
        return value
    if twin is not value:
        vars(twin).update(copied(dict(state), known, depth))
    return twin
