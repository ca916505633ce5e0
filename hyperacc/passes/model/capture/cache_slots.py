"""Lets equal blocks share a graph although each writes to its own slot of transformers' cache.

The compiler would guard on the slot's number. So the block gets a stand-in that notes the write without
looking at the number, and the real cache is written after the call.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc.compat.torch import compiler
from hyperacc.compat.transformers import dynamic_cache

#: An empty layer of these kinds hands back the keys and values that it is given.
_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


class Slot:
    """A block's slot. It is read at each call, since a job that prunes layers numbers them anew."""

    def __init__(self, block: nn.Module) -> None:
        self._holders = [weakref.ref(module) for module in block.modules() if "layer_idx" in vars(module)]

    def get(self) -> int | None:
        slots = {getattr(reference(), "layer_idx", None) for reference in self._holders}
        return slot if len(slots) == 1 and type(slot := slots.pop()) is int else None


def _find(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    cls = dynamic_cache()
    return next((value for value in (*args, *kwargs.values()) if type(value) is cls), None)


def _is_empty(cache: Any, slot: int) -> bool:
    if slot >= len(cache.layers):
        return True
    return type(cache.layers[slot]).__name__ in _PLAIN_LAYERS and not cache.layers[slot].get_seq_length()


def is_filled(slot: int | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """True if the call has a cache that already holds keys for this block."""
    return slot is not None and (cache := _find(args, kwargs)) is not None and not _is_empty(cache, slot)


#: The attribute from which the block that is being traced has read the number that it gives the cache.
_origin: list[str | None] = [None]


def _note_origin(tracer: Any) -> None:
    _origin[0] = compiler.attribute_behind(tracer, "layer_idx", "module")


def _is_own_slot() -> bool:
    return _origin[0] == "layer_idx"


@functools.cache
def _stand_in_class(base: type) -> type:
    torch.compiler.assume_constant_result(_is_own_slot)

    class DeferredCache(base):  # type: ignore[valid-type, misc]
        def __init__(self, real: Any, slot: int) -> None:
            self.real, self.slot, self.is_fresh = real, slot, True
            self.write: tuple[Any, ...] | None = None

        def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
            if not self.is_fresh:
                return self.written().update(keys, values, layer_idx, *args, **kwargs)
            compiler.comptime(_note_origin)
            if not (torch.compiler.is_compiling() and _is_own_slot()):
                self.slot = layer_idx
            # Aliases, so that the graph has no output from which another is computed.
            self.write = torch.ops.aten.alias(keys), torch.ops.aten.alias(values), args, kwargs
            self.is_fresh = False
            return keys, values

        def written(self) -> Any:
            if self.write is not None:
                keys, values, args, kwargs = self.write
                self.write = None
                self.real.update(keys, values, self.slot, *args, **kwargs)
            return self.real

        def __getattr__(self, name: str) -> Any:
            return getattr(self.written(), name)

    return DeferredCache


def with_stand_in(function: Callable[..., Any], slot: int | None, args: Any, kwargs: dict[str, Any]) -> Any:
    cache = None if slot is None else _find(args, kwargs)
    if slot is None or cache is None or not _is_empty(cache, slot):
        return function(*args, **kwargs)
    stand_in = _stand_in_class(cache.__class__)(cache, slot)
    result = function(
        *[stand_in if value is cache else value for value in args],
        **{name: stand_in if value is cache else value for name, value in kwargs.items()},
    )
    stand_in.written()
    return tuple(cache if y is stand_in else y for y in result) if type(result) is tuple else result
