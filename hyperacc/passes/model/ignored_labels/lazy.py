"""Logits that are computed when they are read.

They stand below autograd, so the graph that torch records is stock's own. A short list of functions gives
lazy logits again. Anything else computes the values first, and the tensor then has ordinary memory.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc.compat.torch import compiler, modes, subclass
from hyperacc.compat.torch.distributed import is_fsdps
from hyperacc.ops.transformer.linear_cross_entropy.projection import Term
from hyperacc.passes.model.ignored_labels import recipes
from hyperacc.passes.model.ignored_labels.recipes import Promise, Recipe, Source
from hyperacc.runtime import nested
from hyperacc.runtime.weak import WeakIdSet

aten = torch.ops.aten

_ADDRESS_ERROR = (
    "Compiled code asked for the address of logits that hyperacc has not computed yet. Pass it "
    "`logits.detach()`, or set ignored_labels=False (HA_USE_IGNORED_LABELS=0)."
)
#: These functions and properties read no value, or read them only through ATen operators.
_MAY_STAY_LAZY = """
    shape dtype device layout ndim itemsize nbytes requires_grad is_leaf is_cpu is_cuda is_meta is_nested
    is_sparse size dim numel stride storage_offset element_size is_contiguous is_floating_point is_complex
    __len__ view view_as reshape flatten unflatten squeeze unsqueeze contiguous clone transpose permute t T mT
    movedim __getitem__ narrow select index_select unbind split chunk to type_as float double half bfloat16
    cpu add sub mul div true_divide neg tanh sigmoid clamp log_softmax __truediv__ __rsub__
"""
_LAZY_FUNCTIONS = {*_MAY_STAY_LAZY.split(), *subclass.VIEW_PROPERTIES}
#: Through these, the program can see or change the gradient of a tensor.
_WATCHERS = {"register_hook", "retain_grad", "grad", "grad_fn", "backward"}
#: torch refuses these for a subclass, or would put its class into the result.
_NEED_PLAIN = {
    *("numpy", "tolist", "apply_", "map_", "__array__", "__dlpack__"),
    *("__repr__", "__format__", "__reduce_ex__", "__deepcopy__"),
}


class _Thread(threading.local):
    #: The name of the torch function that is running on lazy logits, if it came through Python.
    function: str | None = None


_thread = _Thread()
_computing = threading.RLock()


class Family:
    """The lazy tensors that follow from one product. They are computed together, since they may alias."""

    def __init__(self, score: Callable[..., Tensor | None], on_read: Callable[[Family], None]) -> None:
        #: `score(name, *args, **kwargs)` answers a torch function without the values, or returns None.
        self.score, self._on_read = score, on_read
        self.was_read = self.was_scored = self.was_compiled = False
        #: Someone has asked for a member's gradient, so a loss must send it through them.
        self.is_watched = False
        #: The rows that the report has counted as skipped.
        self.skipped = 0
        self._members: WeakIdSet[LazyLogits] = WeakIdSet()

    def members(self) -> list[LazyLogits]:
        return [*map(subclass.revived, self._members)]

    def add(self, lazy: LazyLogits) -> None:
        lazy.family = self
        self._members.add(lazy)

    def absorb(self, other: Family) -> bool:
        """Joins two, as for the sum of a layer and its adapter. Refuses if a loss already refers to one."""
        if other is not self:
            if other.was_scored or other.is_watched:
                return False
            for member in other.members():
                self.add(member)
            other._members.clear()
        return True

    def needs_gradient(self) -> bool:
        with subclass.as_base_class():  # `backward(inputs=...)` retains gradients without telling Python
            return self.is_watched or any(member.retains_grad for member in self.members())

    def excess_bytes(self) -> int:
        """How much more memory the members hold than they would in stock."""
        promises = [promise for member in self.members() if (promise := member.promise)]
        sources = {source for promise in promises for source in promise.recipe.sources}
        storages = {id(promise.storage): promise.storage.nbytes for promise in promises}
        return sum(source.nbytes for source in sources) - sum(storages.values())

    def compute(self) -> None:
        with _computing:
            if not self.was_read:
                for member in self.members():
                    member.fill()
                self.was_read = True
                self._on_read(self)


class LazyLogits(subclass.NoViewToCompiler):
    family: Family
    #: None once the values exist.
    promise: Promise | None
    _plain: Tensor

    @property
    def recipe(self) -> Recipe | None:
        return self.promise.recipe if self.promise else None

    @property
    def plain(self) -> Tensor:
        """An ordinary tensor on the same memory, outside any graph."""
        self.family.compute()
        return self._plain

    def fill(self) -> None:
        if self.promise:
            with subclass.outside_the_job(self.promise.recipe.rows):
                self._show(self.promise.result())

    def _show(self, values: Tensor) -> None:
        subclass.share_memory(self, values)
        # `.data` is no view, which the compiler needs.
        self._plain, self.promise = values.data if type(values) is Tensor else values, None

    def as_subclass(self, cls: Any) -> Any:
        return as_plain(self).as_subclass(cls)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        """A compiled function gets the values."""
        self.family.compute()
        self.family.was_compiled = True
        subclass.prepare_for_compiler(self, self._plain)
        return ["plain"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: object) -> LazyLogits:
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
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = getattr(function.__self__, "__name__", "")
        first = args[0] if args and isinstance(args[0], cls) else None
        with subclass.as_base_class():
            if name in _WATCHERS:
                for lazy in () if len(args) == 2 and is_fsdps(args[1]) else _lazy_in([args, kwargs]):
                    lazy.family.is_watched = True
            elif first is not None and name in _NEED_PLAIN:
                return function(as_plain(first), *args[1:], **kwargs)
            elif first is not None and (result := first.family.score(name, *args, **kwargs)) is not None:
                return result
            elif name not in _LAZY_FUNCTIONS:
                compute_all([args, kwargs])
            result = _run(name, function, *args, **kwargs)
            if name == "__set__" and first is not None:  # `logits.data = ...` has changed the memory
                first._plain = subclass.plain_alias(first)
            return result

    @classmethod
    @compiler.never_compiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with subclass.as_base_class():
            written = _lazy_in(subclass.written(op, args, kwargs))
            if (result := _lazily(op, args, kwargs)) is not None:
                return result
            result = op(*_replaced(args, "plain"), **_replaced(kwargs, "plain"))
            own = {id(lazy.plain): lazy for lazy in written}
            for lazy in written:
                lazy._show(lazy.plain)  # the operator may have changed its shape
            if _thread.function == "detach":  # `nn.Parameter` demands that this keep the class
                return _computed(result)
            if isinstance(result, tuple):
                return tuple(own.get(id(part), part) for part in result)
            return own.get(id(result), result)


def _run(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer, _thread.function = _thread.function, name
    try:
        return function(*args, **kwargs)
    finally:
        _thread.function = outer


def _lazy_in(value: object) -> list[LazyLogits]:
    return [t for t in nested.tensors(value) if isinstance(t, LazyLogits)]


def compute_all(value: object) -> None:
    """Computes the lazy logits in a tensor, or in nested lists, tuples and dicts."""
    for lazy in _lazy_in(value):
        lazy.family.compute()


def _replaced(value: Any, attribute: str) -> Any:
    """An operator's arguments, with this attribute in the place of each lazy tensor."""
    return subclass.tree_map_only(LazyLogits, operator.attrgetter(attribute), value)


def _lazily(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The lazy result of an operator, or None if it needs the values."""
    # Autograd detaches a saved tensor to unpack it, also where no gradient will need its values.
    is_known = _thread.function in _LAZY_FUNCTIONS or (op is aten.detach.default and modes.in_backward())
    lazies = _lazy_in([args, kwargs])
    if not is_known or torch.is_inference_mode_enabled() or any(lazy.promise is None for lazy in lazies):
        return None
    family = lazies[0].family
    if subclass.written(op, args, kwargs) or not all(family.absorb(lazy.family) for lazy in lazies):
        return None
    found = recipes.derive(op, _replaced(args, "promise"), _replaced(kwargs, "promise"))
    if isinstance(found, list):
        return [_promised(family, promise) for promise in found]
    return found and _promised(family, found)


def _promised(family: Family, promise: Promise) -> LazyLogits:
    lazy = subclass.without_memory(LazyLogits, promise.geometry, promise.recipe.rows.device, _ADDRESS_ERROR)
    lazy.promise = promise
    family.add(lazy)
    return lazy


def _computed(values: Tensor) -> LazyLogits:
    lazy = subclass.without_memory(LazyLogits, values, values.device, None)
    lazy.family = Family(lambda *_, **__: None, lambda _: None)
    lazy.family.was_read = True
    lazy._show(values)
    return lazy


class _DeferProduct(modes.OwnDispatchMode):
    """Answers the matrix product within `F.linear` with lazy logits, after autocast and autograd."""

    def __init__(self, family: Family) -> None:
        super().__init__()
        self._family = family
        self.operands: tuple[Tensor, Tensor, Tensor | None] | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in (aten.mm.default, aten.addmm.default) and len({t.dtype for t in args}) == 1:
            *bias, x, columns = args
            self.operands = x, columns, next(iter(bias), None)
            self.source = Source(Term(x, columns.t(), self.operands[2]))
            return _promised(self._family, recipes.of_product(self.source))
        return op(*args, **(kwargs or {}))


def linear(family: Family, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, lazily. The shapes must fit."""
    x = x.contiguous()  # or torch might add the bias in place
    with subclass.as_base_class(), _DeferProduct(family) as mode:
        logits = _run("view", nn.functional.linear, x, weight, bias)
    if mode.operands:
        # The logits get copies, because an optimizer may change the weights and FSDP may free them.
        # What autocast has cast is a copy already.
        rows, columns, cast_bias = mode.operands
        own = columns.t() if columns.dtype != weight.dtype else columns.t().clone()
        mode.source.term = Term(rows.clone(), own, None if cast_bias is None else cast_bias.clone())
    return logits


class _Plain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lazy: LazyLogits) -> Tensor:
        return _run("alias", Tensor.detach, lazy)  # which shares the version counter

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def as_plain(lazy: LazyLogits) -> Tensor:
    """An ordinary tensor on the same memory, which is part of the same graph."""
    with subclass.as_base_class():
        lazy.family.compute()
        if lazy.grad_fn is not None:
            with torch.enable_grad():
                return _Plain.apply(lazy)
        return _run("alias", Tensor.detach, lazy).requires_grad_(lazy.requires_grad)
