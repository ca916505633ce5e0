"""Logits that are computed when they are read.

They stand below autograd, so torch records its own graph for whatever is done with them. Views and pointwise
operators give lazy logits again. Anything else computes the values, and from then on they are an ordinary
tensor's.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperacc.compat.torch import compiler, modes, subclass
from hyperacc.compat.torch.distributed import is_fsdps
from hyperacc.ops.transformer.linear_cross_entropy.projection import Term

aten = torch.ops.aten

#: These reach a tensor's memory without the dispatcher.
_RAW_ACCESS = {
    *("numpy", "tolist", "data_ptr", "const_data_ptr", "untyped_storage", "storage", "share_memory_"),
    *("__array__", "__dlpack__", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__"),
}
#: These ask for the gradient of a tensor.
_WATCHERS = {"register_hook", "retain_grad", "grad", "backward"}
_SAME_VALUES = {aten.alias.default, aten.detach.default, aten.clone.default}
_RESHAPES = {aten.view.default, subclass.UNSAFE_VIEW, aten.unsqueeze.default, aten.squeeze.dim}
_SELECTIONS = {
    aten.slice.Tensor,
    aten.select.int,
    aten.unbind.int,
    aten.split.Tensor,
    aten.split_with_sizes.default,
}
_PERMUTATIONS = {aten.transpose.int, aten.permute.default, aten.t.default}
_INDEXING = {aten.index.Tensor, aten.index_select.default}


@dataclass
class Uses:
    """What has happened to the logits of one call. It holds no tensor."""

    was_read: bool = False
    was_scored: bool = False
    #: Someone has asked for their gradient, so a loss must send it through them.
    is_watched: bool = False


class Source:
    """One deferred layer."""

    def __init__(self, term: Term, owns_weight: bool) -> None:
        self.term, self._owns_weight = term, owns_weight

    def keep_weights(self) -> None:
        """From here on an optimizer may change them, or FSDP free them."""
        if not self._owns_weight:
            x, weight, bias = self.term
            self.term, self._owns_weight = (
                Term(x, weight.clone(), None if bias is None else bias.clone()),
                True,
            )


class Family:
    """The lazy tensors of one call. They are computed together, since a write to one may change another."""

    def __init__(self, score: Callable[..., Tensor | None]) -> None:
        #: `score(name, *args, **kwargs)` answers a torch function without the values, or returns None.
        self.score = score
        self.uses = Uses()
        self.sources: list[Source] = []
        self.members: weakref.WeakValueDictionary[int, LazyLogits] = weakref.WeakValueDictionary()

    def keep_weights(self) -> None:
        for source in self.sources if self.members else ():
            source.keep_weights()

    def compute(self) -> None:
        if not self.uses.was_read:
            for member in list(self.members.values()):
                member.values_now()
            self.uses.was_read = True
            self.sources.clear()


class Formula(NamedTuple):
    """How a chunk of rows [n, classes] follows from the logits of its sources."""

    apply: Callable[[Sequence[Tensor]], Tensor]
    #: Each class follows from the same class of the sources, and all alike.
    is_elementwise: bool = True
    #: The formula before the last step, where that only widened the dtype, or was `log_softmax`.
    before_cast: Formula | None = None
    before_log_softmax: Formula | None = None


#: The logits of one source, as they are.
UNCHANGED = Formula(lambda logits: logits[0])


@dataclass(frozen=True)
class Recipe:
    sources: tuple[Source, ...]
    formula: Formula
    #: The sources' row at each position. It has the tensor's shape, but size 1 on the classes' `axis`.
    rows: Tensor
    axis: int
    #: Every row of the sources, in order.
    is_whole: bool = True
    #: Autograd has recorded each step, so a gradient may take a short cut around them.
    is_recorded: bool = True


class LazyLogits(Tensor):
    family: Family
    #: None once the values exist.
    recipe: Recipe | None
    #: On the meta device, with its shape and strides.
    _geometry: Tensor
    _contents: Tensor | Callable[[], Tensor]

    def values_now(self) -> Tensor:
        """Its values, outside any graph."""
        if not isinstance(self._contents, Tensor):
            kind = "cpu" if self.is_meta else self.device.type
            with torch.inference_mode(False), torch.no_grad(), torch.autocast(kind, enabled=False):
                self._contents, self.recipe = self._contents(), None
        return self._contents

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        """A compiled function gets the values."""
        self.family.compute()
        subclass.lend_storage(self, self.values_now())  # Inductor's kernels may read the tensor itself
        return ["_contents"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: object) -> LazyLogits:
        values = inner["_contents"]
        lazy = subclass.without_storage(LazyLogits, values, values.dtype, values.device)
        lazy.family, lazy.recipe, lazy._contents = Family(lambda *_, **__: None), None, values
        lazy.family.compute()
        return lazy

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            with subclass.as_base_class():
                return function(*args, **(kwargs or {}))
        return cls._call(function, args, kwargs or {})

    @classmethod
    @compiler.never_compiled
    def _call(cls, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        with subclass.as_base_class():
            first = args[0] if args and isinstance(args[0], cls) else None
            if first is not None and name in _RAW_ACCESS:
                return function(as_plain(first), *args[1:], **kwargs)
            if name in _WATCHERS and not (len(args) == 2 and is_fsdps(args[1])):
                for lazy in _lazy_in([args, kwargs]):
                    lazy.family.uses.is_watched = True
            elif first is not None and (result := first.family.score(name, *args, **kwargs)) is not None:
                return result
            return function(*args, **kwargs)

    @classmethod
    @compiler.never_compiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with subclass.as_base_class():
            lazies = _lazy_in([args, kwargs])
            family = lazies[0].family
            written = subclass.written(op, args, kwargs)
            is_lazy = not (written or family.uses.was_read) and all(t.family is family for t in lazies)
            if is_lazy and (result := _derive(op, args, kwargs, lazies)) is not None:
                return result
            for lazy in lazies:
                lazy.family.compute()
            result = _on_values(op, args, kwargs)
            is_own_result = (
                len(written) == 1 and isinstance(written[0], cls) and result is written[0].values_now()
            )
            return written[0] if is_own_result else result


def _lazy_in(value: Any) -> list[LazyLogits]:
    if isinstance(value, list | tuple | dict):
        return [t for item in (value.values() if isinstance(value, dict) else value) for t in _lazy_in(item)]
    return [value] if isinstance(value, LazyLogits) else []


def _resolved(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_resolved, value))
    return value.values_now() if isinstance(value, LazyLogits) else value


def _on_values(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return op(*_resolved(args), **{name: _resolved(value) for name, value in kwargs.items()})


def _make(
    family: Family, recipe: Recipe, geometry: Tensor, dtype: torch.dtype, values: Callable[[], Tensor]
) -> LazyLogits:
    lazy = subclass.without_storage(LazyLogits, geometry, dtype, recipe.rows.device)
    lazy.family, lazy.recipe, lazy._geometry, lazy._contents = family, recipe, geometry, values
    family.members[id(lazy)] = lazy
    return lazy


def _derive(op: Any, args: Any, kwargs: dict[str, Any], lazies: list[LazyLogits]) -> Any:
    """The lazy result of an operator, or None if it needs the values."""
    first, recipe = lazies[0], lazies[0].recipe
    if recipe is None or not first.numel():
        return None
    is_recorded = all(t.recipe and t.recipe.is_recorded for t in lazies) and torch.is_grad_enabled()
    recipe = replace(recipe, is_recorded=is_recorded and op is not aten.detach.default)
    if op in _SAME_VALUES or op in _RESHAPES or op in _SELECTIONS or op in _PERMUTATIONS or op in _INDEXING:
        return _rearranged(op, first, recipe, args, kwargs) if len(lazies) == 1 and args[0] is first else None
    if recipe.axis != first.dim() - 1:
        return None
    if op is subclass.LOG_SOFTMAX and args[1] % first.dim() == recipe.axis:
        return _transformed(op, recipe, (first, -1, *args[2:]), kwargs)
    stays = op is subclass.TO_COPY and kwargs.get("device") in (None, first.device)
    is_pointwise = torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
    if (stays or is_pointwise) and not (
        _lazy_in(kwargs) or any(isinstance(v, Tensor) for v in kwargs.values())
    ):
        return _transformed(op, recipe, args, kwargs)
    return None


def _rearranged(op: Any, lazy: LazyLogits, recipe: Recipe, args: Any, kwargs: dict[str, Any]) -> Any:
    """For an operator that moves or picks rows. It does the same to the table of rows."""
    rest, axis, classes = args[1:], recipe.axis, lazy.shape[recipe.axis]
    is_last = axis == lazy.dim() - 1
    if op in _INDEXING:
        return _indexed(op, lazy, recipe, rest) if is_last else None
    geometry = op(lazy._geometry, *rest, **kwargs)
    values = functools.partial(_on_values, op, args, kwargs)
    if op in _SAME_VALUES:
        return _make(lazy.family, recipe, geometry, lazy.dtype, values)
    if op in _RESHAPES:
        if not is_last or geometry.shape[-1:] != (classes,):
            return None
        recipe = replace(recipe, rows=recipe.rows.reshape(*geometry.shape[:-1], 1), axis=geometry.dim() - 1)
    elif op in _PERMUTATIONS:
        marker = torch.empty([2 if i == axis else 1 for i in range(lazy.dim())], device="meta")
        recipe = replace(
            recipe, rows=op(recipe.rows, *rest), axis=op(marker, *rest).shape.index(2), is_whole=False
        )
    elif not is_last:
        return None
    elif subclass.argument(op, "dim", args, kwargs) % lazy.dim() == axis:
        if op is not aten.slice.Tensor:
            return None
        apply = recipe.formula.apply  # a vocabulary that was padded, and is cut again
        recipe = replace(recipe, formula=Formula(lambda logits: op(apply(logits), 1, *rest[1:]), False))
    else:

        def part(rows: Tensor, geometry: Tensor, values: Callable[[], Tensor]) -> LazyLogits:
            selected = replace(recipe, rows=rows, axis=rows.dim() - 1, is_whole=False)
            return _make(lazy.family, selected, geometry, lazy.dtype, values)

        rows = op(recipe.rows, *rest, **kwargs)
        if isinstance(rows, Tensor):
            return part(rows, geometry, values)
        parts = functools.cache(values)
        return [part(rows[i], geometry[i], lambda i=i: parts()[i]) for i in range(len(rows))]  # type: ignore[misc]
    return _make(lazy.family, recipe, geometry, lazy.dtype, values)


def _indexed(op: Any, lazy: LazyLogits, recipe: Recipe, rest: Sequence[Any]) -> LazyLogits | None:
    # The indices are copied, because the caller may write to them before the values are read.
    if op is aten.index_select.default:
        axes, rest = rest[0] % lazy.dim() + 1, [rest[0], rest[1].clone()]
    else:
        axes = sum(t.dim() if t is not None and t.dtype in (torch.bool, torch.uint8) else 1 for t in rest[0])
        rest = [[None if t is None else t.clone() for t in rest[0]]]
    if axes > recipe.axis:
        return None
    rows = op(recipe.rows, *rest)
    geometry = torch.empty((*rows.shape[:-1], lazy.shape[-1]), device="meta")
    selected = replace(recipe, rows=rows, axis=rows.dim() - 1, is_whole=False)
    return _make(
        lazy.family, selected, geometry, lazy.dtype, lambda: op(lazy.values_now(), *rest).contiguous()
    )


def _transformed(op: Any, recipe: Recipe, args: Any, kwargs: dict[str, Any]) -> LazyLogits | None:
    """For an operator that treats every row alike: a scale, a soft cap, a bias, an adapter's sum."""
    first = _lazy_in(args)[0]
    sources: list[Source] = []
    # For each argument, how a chunk's operator gets it from the sources' logits.
    operands: list[Callable[[Sequence[Tensor]], Any]] = []
    args, is_elementwise = list(args), op is not subclass.LOG_SOFTMAX
    for position, value in enumerate(args):
        if isinstance(value, LazyLogits):
            other = value.recipe
            if other is None or other.axis != recipe.axis or value.shape != first.shape:
                return None
            if not (other.rows is recipe.rows or (other.is_whole and recipe.is_whole)):
                return None
            span = slice(len(sources), len(sources) + len(other.sources))
            operands.append(functools.partial(_of_span, other.formula.apply, span))
            sources += other.sources
            is_elementwise &= other.formula.is_elementwise
            continue
        if isinstance(value, Tensor):
            is_for_all_rows = value.dim() <= first.dim() and value.shape[-1:].numel() == value.numel()
            if type(value) not in (Tensor, nn.Parameter) or value.requires_grad or not is_for_all_rows:
                return None
            if value.numel() not in (1, first.shape[-1]):
                return None
            args[position] = value.clone()  # the caller may write to it
            value = args[position].flatten() if value.dim() else args[position]
            is_elementwise &= value.numel() == 1
        operands.append(functools.partial(_constant, value))

    def apply(logits: Sequence[Tensor]) -> Tensor:
        return op(*(operand(logits) for operand in operands), **kwargs)

    sample = apply([source.term.x.new_empty((0, len(source.term.weight))) for source in sources])
    if not (isinstance(sample, Tensor) and sample.is_floating_point()):
        return None
    formula = Formula(apply, is_elementwise)
    if op is subclass.LOG_SOFTMAX:
        formula = formula._replace(before_log_softmax=recipe.formula)
    elif op is subclass.TO_COPY and sample.dtype in (first.dtype, torch.float32) and first.itemsize <= 4:
        formula = formula._replace(before_cast=recipe.formula.before_cast or recipe.formula)
    is_contiguous = op is subclass.LOG_SOFTMAX or kwargs.get("memory_format") is torch.contiguous_format
    geometry = first._geometry.clone(memory_format=torch.contiguous_format if is_contiguous else None)
    result = replace(recipe, sources=tuple(sources), formula=formula)
    return _make(
        first.family, result, geometry, sample.dtype, functools.partial(_on_values, op, args, kwargs)
    )


def _of_span(apply: Callable[[Sequence[Tensor]], Tensor], span: slice, logits: Sequence[Tensor]) -> Tensor:
    return apply(logits[span])


def _constant(value: object, logits: Sequence[Tensor]) -> object:
    return value


class _Deferred(torch.autograd.Function):
    """`F.linear`. Its backward runs only if a gradient comes through the logits themselves."""

    @staticmethod
    def forward(ctx: Any, family: Family, source: Source, leading: torch.Size, *term: Any) -> Tensor:
        x, weight, _ = term
        ctx.save_for_backward(x if ctx.needs_input_grad[4] else None, weight)
        ctx.set_materialize_grads(False)
        rows = torch.arange(len(x), device=x.device).view(*leading, 1)
        recipe = Recipe((source,), UNCHANGED, rows, len(leading))
        with modes.no_dispatch_modes():  # one that counts memory would take it for the logits
            geometry = torch.empty((*leading, len(weight)), device="meta")
        return _make(
            family, recipe, geometry, x.dtype, lambda: nn.functional.linear(*source.term).view(geometry.shape)
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 6
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad[3:]
        grad = grad.reshape(-1, len(weight))
        grads = grad.mm(weight) if needs[0] else None, grad.t().mm(x) if needs[1] else None
        return None, None, None, *grads, grad.sum(0) if needs[2] else None


def defer(family: Family, x: Tensor, weight: Tensor, bias: Tensor | None, owns_weight: bool) -> Tensor:
    """`F.linear(x, weight, bias)`, lazily. With `owns_weight`, nobody else can write to that or the bias."""
    rows = x.clone(memory_format=torch.contiguous_format).view(-1, x.shape[-1])  # the caller may write to x
    source = Source(Term(rows, weight, bias), owns_weight)
    family.sources.append(source)
    return _Deferred.apply(family, source, x.shape[:-1], rows, weight, bias)


class _Plain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lazy: LazyLogits) -> Tensor:
        return lazy.values_now().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def as_plain(lazy: LazyLogits) -> Tensor:
    """An ordinary tensor on the same memory, which is part of the same graph."""
    lazy.family.compute()
    is_leaf = lazy.grad_fn is None
    return lazy.values_now().detach().requires_grad_(lazy.requires_grad) if is_leaf else _Plain.apply(lazy)
