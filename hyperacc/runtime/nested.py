"""The one walker of nested values: a batch, a call's arguments or its result.

torch's pytree enters only the containers that are registered with it. Batches and arguments also come as
any mapping, such as `BatchEncoding`, and as plain objects, such as transformers' cache.
"""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

#: An object may refer to anything, such as its whole dataset, so the walk has to end somewhere.
DEPTH = 6
_SCALARS, _SEQUENCES = (str, bytes, int, float), (list, tuple)
_LEAVES = (Tensor, *_SCALARS)


def parts(value: Any, enters_objects: bool = True) -> Collection[Any]:
    """What the value itself holds. A callable, such as a module, counts as holding nothing."""
    if isinstance(value, _SEQUENCES):
        return value
    if isinstance(value, Mapping):
        return value.values()
    return getattr(value, "__dict__", {}).values() if enters_objects and not callable(value) else ()


def leaves(value: Any, enters_objects: bool = True) -> list[Any]:
    """The tensors, arrays, scalars and lists of scalars within the value, in order."""
    found: list[Any] = []
    _collect([value], enters_objects, DEPTH, found)
    return found


def _collect(values: Collection[Any], enters_objects: bool, depth: int, found: list[Any]) -> None:
    # Every call of a block comes through here, so the commonest values take no function call.
    for value in values:
        if isinstance(value, _LEAVES) or _is_array(value):
            found.append(value)
        elif depth and value is not None:
            _collect(parts(value, enters_objects), enters_objects, depth - 1, found)


def _is_array(value: Any) -> bool:
    if isinstance(value, _SEQUENCES):
        return all(isinstance(item, _SCALARS) for item in value)
    return hasattr(type(value), "__array_interface__")


def tensors(value: Any, enters_objects: bool = False) -> list[Tensor]:
    """The tensors in the value's containers. Only with `enters_objects`, also those in attributes."""
    return [leaf for leaf in leaves(value, enters_objects) if isinstance(leaf, Tensor)]
