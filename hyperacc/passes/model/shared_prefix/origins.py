"""Follows integers, such as tokens and positions, from a model's call to its first block.

A tensor [batch, positions, ...] has *keys* if it is known how each of its rows follows from integers: two
positions with equal keys then have equal rows. No two rows are ever compared.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperacc.compat.torch import compiler, modes
from hyperacc.passes import host_copies
from hyperacc.passes.model.deferred import summed
from hyperacc.passes.model.deferred.batch import Unchanged
from hyperacc.passes.model.deferred.operators import Kind, Operator, argument, dims_of, operator_of
from hyperacc.passes.model.deferred.tensor import METADATA, function_name
from hyperacc.passes.model.packing.tree import Keys, columns
from hyperacc.runtime import nested
from hyperacc.runtime.weak import WeakIdDict

#: These neither write to a tensor nor hand out its memory.
_HARMLESS = {*METADATA, "requires_grad_", "register_hook", "grad_fn"}
_SCALINGS = ("mul", "div", "truediv")


class _Origin(NamedTuple):
    keys: Keys
    geometry: tuple[object, ...]
    unchanged: Unchanged


def _is_ordinary(x: object) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided and not x.is_nested  # type: ignore[attr-defined]


def _geometry(x: Tensor) -> tuple[object, ...]:
    return x.dtype, x.shape, x.stride(), x.storage_offset()


class Origins(modes.OwnMode):
    """For one call of a model. It changes no function's result."""

    def __init__(self, examples: int, length: int) -> None:
        super().__init__()
        self._leading, self._is_following = (examples, length), False
        #: By storage, because FSDP and checkpoints hand a block aliases of its arguments.
        self._origins: WeakIdDict[torch.UntypedStorage, _Origin] = WeakIdDict()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        self.__enter__()
        self._is_following = True
        try:
            yield
        finally:
            self.stop()
            self._origins.clear()

    def stop(self) -> bool:
        """Leaves torch's stack of modes. False if it has already, or if another mode has to leave first."""
        if not (self._is_following and modes.innermost_function_mode() is self):
            return False
        self._is_following = False
        self.__exit__(None, None, None)
        return True

    def keys_of(self, x: Tensor) -> Keys | None:
        origin = self._origins.get(x.untyped_storage()) if _is_ordinary(x) else None
        is_same = origin and origin.geometry == _geometry(x) and origin.unchanged.holds_for(x)
        return origin.keys if origin and is_same else None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **(kwargs or {}))
        return self._call(function, args, kwargs or {})

    @compiler.never_compiled
    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function_name(function) in _HARMLESS or modes.is_transformed():
            return function(*args, **kwargs)
        found, tensors = operator_of(function, args, kwargs), nested.tensors((args, kwargs))
        # A custom function's backward would read each copy's gradient.
        is_known = found and all(map(_is_ordinary, tensors)) and not modes.in_custom_function()
        keys = self._keys_after(found, args, kwargs, tensors) if found and is_known else None
        # An unknown function may write to any argument, or hand out its memory, as `.data` does.
        written = tensors if found is None else tensors[:1] if found.is_in_place else []
        for x in filter(_is_ordinary, written):
            self._origins.pop(x.untyped_storage(), None)
        result = function(*args, **kwargs)
        is_state = _is_ordinary(result) and result.is_floating_point() and self._has_rows(result)
        if keys and is_state and self.keys_of(result) is None:
            unchanged = Unchanged(result, is_new=True)
            self._origins[result.untyped_storage()] = _Origin(keys, _geometry(result), unchanged)
        return result

    def _has_rows(self, x: Tensor) -> bool:
        return x.dim() == 3 and x.shape[:2] == self._leading

    def _keys_after(
        self, found: Operator, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Keys | None:
        """The keys of a call's result, if that turns out to have rows."""
        if found.name in ("embedding", "getitem"):
            return self._keys_of_lookup(found.name, args, kwargs)
        if found.kind is Kind.CAST:
            tensors = tensors[:1]  # any other only tells the dtype
        elif found.kind is not Kind.POINTWISE and not (
            found.kind is Kind.ALONG and dims_of(found.name, args, kwargs) in ([-1], [2])
        ):
            return None
        if not any(map(self._has_rows, tensors)) or not self._has_cheap_backward(found, tensors):
            return None
        each = [*map(self._keys_as_operand, tensors)]
        if any(keys is None for keys in each):
            return None
        return tuple({id(key): key for keys in each for key in keys or ()}.values())

    def _keys_of_lookup(self, name: str, args: Any, kwargs: dict[str, Any]) -> Keys | None:
        """For the rows of a table. Only an embedding's dense backward can do with summed gradients."""
        if len(args) < 2 or not all(isinstance(x, Tensor) for x in args[:2]):
            return None
        index, table = args[:2] if name == "embedding" else reversed(args[:2])
        is_dense_embedding = name == "embedding" and not argument(args, kwargs, 6, "sparse")
        fits = table.dim() == 2 and index.shape == self._leading
        return self._own_keys(index) if fits and (is_dense_embedding or not table.requires_grad) else None

    def _has_cheap_backward(self, found: Operator, tensors: list[Tensor]) -> bool:
        """Any other function's backward would read each copy's gradient, which costs more than stock."""
        if found.kind is Kind.CAST or not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
            return True
        if found.name in _SCALINGS and len(tensors) == 2:
            factor = tensors[1] if self._has_rows(tensors[0]) else tensors[0]
            return factor.dim() < 2 and not factor.requires_grad
        return found.name in (*_SCALINGS, "add", "sub", "clone")

    def _keys_as_operand(self, x: Tensor) -> Keys | None:
        if x.dim() > 3:
            return None
        if x.dim() < 3 or len(x) == 1 or x.stride(0) == 0:  # the same for every example
            return (columns(self._leading[1]),) if x.dim() > 1 and x.shape[-2] > 1 else ()
        if x.is_floating_point():
            return self.keys_of(x)
        return self._own_keys(x) if x.shape == (*self._leading, 1) else None

    def _own_keys(self, x: Tensor) -> Keys | None:
        """Integers are their own keys."""
        if x.dtype not in (torch.int32, torch.int64):
            return None
        (values,) = host_copies.fetch([x])
        key = values.reshape(self._leading).to(torch.int64, copy=True)
        summed.note_tokens(x, key)
        return (key,)
