"""The one walker of nested values: a batch, a call's arguments or its result.

torch's pytree enters only the containers that are registered with it. Batches and arguments also come as
any mapping, such as `BatchEncoding`, and as plain objects, such as transformers' cache.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor

#: An object may refer to anything, such as its whole dataset, so the walk has to end somewhere.
DEPTH = 6
_SCALARS = (str, bytes, int, float)


def parts(value: Any, enters_objects: bool = True) -> Collection[Any]:
    """What the value itself holds. A callable, such as a module, counts as holding nothing."""
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        return value.values()
    return getattr(value, "__dict__", {}).values() if enters_objects and not callable(value) else ()


def leaves(value: Any, enters_objects: bool = True, depth: int = DEPTH) -> Iterator[Any]:
    """The tensors, arrays, scalars and lists of scalars within the value, in order."""
    is_flat = isinstance(value, list | tuple) and all(isinstance(item, _SCALARS) for item in value)
    if is_flat or isinstance(value, (Tensor, *_SCALARS)) or hasattr(type(value), "__array_interface__"):
        yield value
    elif depth:
        for part in parts(value, enters_objects):
            yield from leaves(part, enters_objects, depth - 1)


def tensors(value: Any, enters_objects: bool = False) -> list[Tensor]:
    """The tensors in the value's containers. Only with `enters_objects`, also those in attributes."""
    return [leaf for leaf in leaves(value, enters_objects) if isinstance(leaf, Tensor)]
