"""The deferred tensor: it has stock's shape, strides and place in autograd, but no memory until it is read.

Its `Family` knows the few uses that need no values. Anything else computes them first, and the tensor then
has ordinary memory.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyperacc.compat.lightning import is_fabrics
from hyperacc.compat.torch import compiler, subclass
from hyperacc.compat.torch.distributed import is_fsdps
from hyperacc.guard.replacement import MayLackRows
from hyperacc.hardware.devices import ADAPTERS
from hyperacc.runtime import nested
from hyperacc.runtime.weak import WeakIdSet

#: These functions and properties read no value.
_METADATA = """
    shape dtype device layout ndim itemsize nbytes requires_grad is_leaf is_cpu is_meta is_nested is_sparse
    size dim numel stride storage_offset element_size is_contiguous is_floating_point is_complex __len__
    is_quantized is_mkldnn is_conj is_neg is_inference get_device ndimension nelement output_nr retains_grad
"""
METADATA = {*_METADATA.split(), *(f"is_{kind}" for kind in ADAPTERS), *subclass.VIEW_PROPERTIES}
#: Through these, the program can see or change the gradient of a tensor.
_WATCHERS = {"register_hook", "retain_grad", "grad", "grad_fn", "backward"}
#: torch refuses these for a subclass, or would put its class into the result.
_NEED_PLAIN = {
    *("numpy", "tolist", "apply_", "map_", "__array__", "__dlpack__"),
    *("__repr__", "__format__", "__reduce_ex__", "__deepcopy__"),
}


class _Thread(threading.local):
    #: The name of the torch function that is running on deferred tensors, if it came through Python.
    function: str | None = None


_thread = _Thread()
_computing = threading.RLock()


class Family:
    """Deferred tensors that are computed together, since they may alias. This one's values all exist."""

    #: For C++ that takes the address of a member without memory.
    address_error: str | None = None

    def __init__(self) -> None:
        self.was_read = self.was_compiled = False
        #: Someone has asked for a member's gradient, so a loss must send it through them.
        self.is_watched = False
        self._members: WeakIdSet[Deferred] = WeakIdSet()

    def members(self) -> list[Deferred]:
        return [*map(subclass.revived, self._members)]

    def add(self, member: Deferred) -> None:
        member.family = self
        self._members.add(member)

    def new_member(self, like: Any, device: torch.device) -> Deferred:
        """With the dtype, shape and strides of `like`."""
        member = subclass.without_memory(Deferred, like, device, self.address_error)
        self.add(member)
        return member

    def answer(self, member: Deferred, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of a torch function, found without the values. None if there is no such way."""
        return None

    def by_rows(self, member: Deferred, now: Any, later: Any, weight: Tensor | None) -> Tensor | None:
        return None

    def prepare(self, member: Deferred, name: str | None) -> None:
        """Gives the member memory, unless the function of this name reads it only through ATen operators."""

    def derive(self, op: Any, args: Any, kwargs: dict[str, Any], function: str | None) -> Any:
        """The deferred result of an ATen operator, or None if it needs the values."""
        return None

    def snapshot(self, member: Deferred) -> Callable[[], Tensor] | None:
        """Will give the values that the member has now, if those do not exist yet."""
        return None

    def compute(self) -> None:
        with _computing:
            if not self.was_read:
                self._fill()
                self.was_read = True

    def _fill(self) -> None:
        """Gives each member its values, through `Deferred.show`."""


class Deferred(subclass.NoViewToCompiler, MayLackRows):
    family: Family
    #: What its family has noted of it, until it has memory.
    promise: Any = None
    #: An ordinary tensor on the same memory, once there is some.
    memory: Tensor | None = None

    @property
    def plain(self) -> Tensor:
        """An ordinary tensor on the same memory, outside any graph."""
        if self.memory is None:
            self.family.prepare(self, None)
        assert self.memory is not None
        return self.memory

    def show(self, values: Tensor) -> None:
        subclass.share_memory(self, values)
        # `.data` is no view, which the compiler needs.
        self.memory, self.promise = values.data if type(values) is Tensor else values, None

    def by_rows(self, now: Any, later: Any, weight: Tensor | None) -> Tensor | None:
        with subclass.as_base_class():
            return self.family.by_rows(self, now, later, weight)

    def as_subclass(self, cls: Any) -> Any:
        return as_plain(self).as_subclass(cls)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        """A compiled function gets the values."""
        self.family.compute()
        self.family.was_compiled = True
        subclass.prepare_for_compiler(self, self.plain)
        return ["plain"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: object) -> Deferred:
        return _computed(inner["plain"])

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if subclass.is_compiling():
            with subclass.as_base_class():
                return function(*args, **(kwargs or {}))
        return cls._call(function, args, kwargs or {})

    @classmethod
    @compiler.never_compiled
    def _call(cls, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = function_name(function)
        with subclass.as_base_class():
            if name in METADATA:
                return function(*args, **kwargs)
            found = deferred_in([args, kwargs])
            first = args[0] if args and isinstance(args[0], cls) else None
            if name in _WATCHERS:
                is_blind = len(args) == 2 and (is_fsdps(args[1]) or is_fabrics(args[1]))
                for member in () if is_blind else found:
                    member.family.is_watched = True
                return call_as(name, function, *args, **kwargs)
            if first is not None and name in _NEED_PLAIN:
                first.family.prepare(first, name)
                return function(as_plain(first), *args[1:], **kwargs)
            for member in found:
                if (result := member.family.answer(member, name, function, args, kwargs)) is not None:
                    return result
            for member in found:
                member.family.prepare(member, name)
            result = call_as(name, function, *args, **kwargs)
            if name == "__set__" and first is not None:  # `x.data = ...` has changed the memory
                first.memory = subclass.plain_alias(first)
            return result

    @classmethod
    @compiler.never_compiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with subclass.as_base_class():
            for member in [x for x in args if isinstance(x, cls)] or deferred_in([args, kwargs])[:1]:
                if (result := member.family.derive(op, args, kwargs, _thread.function)) is not None:
                    return result
            written = deferred_in(subclass.written(op, args, kwargs))
            result = op(*replaced(args, "plain"), **replaced(kwargs, "plain"))
            own = {id(member.plain): member for member in written}
            for member in written:
                member.show(member.plain)  # the operator may have changed its shape
            if _thread.function == "detach":  # `nn.Parameter` demands that this keep the class
                return _computed(result)
            if isinstance(result, tuple):
                return tuple(own.get(id(part), part) for part in result)
            return own.get(id(result), result)


def function_name(function: Any) -> str:
    """For the reading of a property, and for setting `requires_grad`, the property's name."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = getattr(function.__self__, "__name__", "")
        return attribute if name == "__get__" or attribute == "requires_grad" else name
    return name


def call_as(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The operators that the function runs count as those of the torch function with this name."""
    outer, _thread.function = _thread.function, name
    try:
        return function(*args, **kwargs)
    finally:
        _thread.function = outer


def deferred_in(value: object) -> list[Deferred]:
    return [t for t in nested.tensors(value) if isinstance(t, Deferred)]


def replaced(value: Any, attribute: str) -> Any:
    """An operator's arguments, with this attribute in the place of each deferred tensor."""
    return subclass.tree_map_only(Deferred, operator.attrgetter(attribute), value)


def _computed(values: Tensor) -> Deferred:
    member = Family().new_member(values, values.device)
    member.family.was_read = True
    member.show(values)
    return member


class _Plain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, member: Deferred) -> Tensor:
        return call_as("alias", Tensor.detach, member)  # which shares the version counter

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def as_plain(x: Any) -> Any:
    """For a deferred tensor, an ordinary one on the same memory, which is part of the same graph."""
    if not isinstance(x, Deferred):
        return x
    with subclass.as_base_class():
        x.family.prepare(x, None)
        if x.requires_grad:
            with torch.enable_grad():
                return _Plain.apply(x)
        return call_as("alias", Tensor.detach, x)
