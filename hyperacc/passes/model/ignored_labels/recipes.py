"""How the rows of lazy logits follow from an output layer, and what each operator does to that.

Nothing here computes a logit. `derive` answers an ATen operator with a description of its result.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperacc.compat.torch import modes, subclass
from hyperacc.ops.transformer.linear_cross_entropy.projection import Term

aten = torch.ops.aten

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
#: A longer chain of operators is computed, because each chunk would repeat it by recursion.
_MOST_OPERATORS = 32


@dataclass(eq=False)
class Source:
    """One deferred matrix product."""

    term: Term

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in self.term if t is not None)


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
    operators: int = 0


class Promise:
    """A tensor that does not exist yet. Later promises refer to this, and not to the tensor that shows it.

    So that tensor dies when stock's would, and the ones that are alive tell what memory stock would hold.
    """

    def __init__(
        self, recipe: Recipe, geometry: Tensor, compute: Callable[[], Tensor], base: Promise | None = None
    ) -> None:
        self.recipe = recipe
        #: On the meta device, with the tensor's dtype, shape and strides.
        self.geometry = geometry
        #: A meta tensor that stands for the storage, which views share with their `base`.
        self.storage: Tensor = base.storage if base else geometry
        self._result: Tensor | Callable[[], Tensor] = compute

    def result(self) -> Tensor:
        if not isinstance(self._result, Tensor):
            self._result = self._result()
        return self._result


def _meta(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    with modes.no_dispatch_modes():  # one that counts memory would take it for the logits
        return torch.empty(shape, dtype=dtype, device="meta")


def of_product(source: Source) -> Promise:
    x, weight, _ = source.term
    recipe = Recipe((source,), UNCHANGED, torch.arange(len(x), device=x.device)[:, None], axis=1)
    geometry = _meta(len(x), len(weight), dtype=x.dtype)
    return Promise(recipe, geometry, lambda: nn.functional.linear(*source.term))


def values_of(recipe: Recipe) -> Tensor:
    """From the sources, so that no write to the tensor itself shows in them."""
    with subclass.as_base_class():
        logits = recipe.formula.apply([nn.functional.linear(*source.term) for source in recipe.sources])
    return logits[recipe.rows.squeeze(recipe.axis)].movedim(-1, recipe.axis)


def derive(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Promise | list[Promise] | None:
    """The result of an operator whose lazy arguments are given as promises. None if it needs their values."""
    promises = [value for value in args if isinstance(value, Promise)]
    if not promises or any(isinstance(value, Promise | Tensor) for value in kwargs.values()):
        return None
    first, operators = promises[0], 1 + sum(promise.recipe.operators for promise in promises)
    if not first.geometry.numel() or operators > _MOST_OPERATORS:
        return None
    # A custom autograd function replaces whatever is recorded within its `forward`.
    records = torch.is_grad_enabled() and not modes.in_custom_function() and op is not aten.detach.default
    is_recorded = records and all(promise.recipe.is_recorded for promise in promises)
    recipe = replace(first.recipe, is_recorded=is_recorded, operators=operators)
    if op in _SAME_VALUES or op in _RESHAPES or op in _SELECTIONS or op in _PERMUTATIONS:
        return _rearranged(op, first, recipe, args, kwargs)
    if recipe.axis != first.geometry.dim() - 1:
        return None
    if op in _INDEXING:
        return _indexed(op, first, recipe, args[1:]) if args[0] is first else None
    if op is subclass.LOG_SOFTMAX and args[1] % first.geometry.dim() == recipe.axis:
        return _transformed(op, first, recipe, (first, -1, *args[2:]), kwargs)
    stays = op is subclass.TO_COPY and kwargs.get("device") in (None, recipe.rows.device)
    is_pointwise = torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
    return _transformed(op, first, recipe, args, kwargs) if stays or is_pointwise else None


def _on_values(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return op(*(value.result() if isinstance(value, Promise) else value for value in args), **kwargs)


def _rearranged(
    op: Any, promise: Promise, recipe: Recipe, args: Sequence[Any], kwargs: dict[str, Any]
) -> Promise | list[Promise] | None:
    """For an operator that moves or picks rows. It does the same to the table of rows."""
    rest, axis, shape = args[1:], recipe.axis, promise.geometry.shape
    is_last, base = axis == len(shape) - 1, None if op is aten.clone.default else promise
    with modes.no_dispatch_modes():
        geometry = op(promise.geometry, *rest, **kwargs)
    values = functools.partial(_on_values, op, args, kwargs)
    if op in _SAME_VALUES:
        return Promise(recipe, geometry, values, base)
    if op in _RESHAPES:
        if not is_last or geometry.shape[-1:] != (shape[axis],):
            return None
        recipe = replace(recipe, rows=recipe.rows.reshape(*geometry.shape[:-1], 1), axis=geometry.dim() - 1)
    elif op in _PERMUTATIONS:
        marker = _meta(*(2 if i == axis else 1 for i in range(len(shape))))
        recipe = replace(
            recipe, rows=op(recipe.rows, *rest), axis=op(marker, *rest).shape.index(2), is_whole=False
        )
    elif not is_last:
        return None
    elif subclass.argument(op, "dim", args, kwargs) % len(shape) == axis:
        if op is not aten.slice.Tensor:
            return None
        apply = recipe.formula.apply  # a vocabulary that was padded, and is cut again
        recipe = replace(recipe, formula=Formula(lambda logits: op(apply(logits), 1, *rest[1:]), False))
    else:
        rows = op(recipe.rows, *rest, **kwargs)
        if isinstance(rows, Tensor):
            return Promise(_with_rows(recipe, rows), geometry, values, base)
        parts = functools.cache(values)
        return [
            Promise(_with_rows(recipe, rows[i]), geometry[i], functools.partial(_part, parts, i), base)
            for i in range(len(rows))
        ]
    return Promise(recipe, geometry, values, base)


def _part(parts: Callable[[], Sequence[Tensor]], index: int) -> Tensor:
    return parts()[index]


def _with_rows(recipe: Recipe, rows: Tensor) -> Recipe:
    return replace(recipe, rows=rows, axis=rows.dim() - 1, is_whole=False)


def _indexed(op: Any, promise: Promise, recipe: Recipe, rest: Sequence[Any]) -> Promise | None:
    is_select, like = op is aten.index_select.default, promise.geometry
    indices = [None] * (rest[0] % like.dim()) + [rest[1]] if is_select else rest[0]
    if any(index is not None and type(index) is not Tensor for index in indices):
        return None
    axes = sum(t.dim() if t is not None and t.dtype in (torch.bool, torch.uint8) else 1 for t in indices)
    if axes > recipe.axis or not like.is_contiguous():  # the result's strides would follow the input's
        return None
    # The indices are copied, because the caller may write to them before the values are read.
    indices = [None if index is None else index.clone() for index in indices]
    rest = [rest[0], indices[-1]] if is_select else [indices]
    rows = op(recipe.rows, *rest)
    geometry = _meta(*rows.shape[:-1], like.shape[-1], dtype=like.dtype)
    return Promise(_with_rows(recipe, rows), geometry, lambda: op(promise.result(), *rest).contiguous())


def _transformed(
    op: Any, first: Promise, recipe: Recipe, args: Sequence[Any], kwargs: dict[str, Any]
) -> Promise | None:
    """For an operator that treats every row alike: a scale, a soft cap, a bias, an adapter's sum."""
    like = first.geometry
    sources: list[Source] = []
    # For each argument, how a chunk's operator gets it from the sources' logits.
    operands: list[Callable[[Sequence[Tensor]], Any]] = []
    args, is_elementwise = list(args), op is not subclass.LOG_SOFTMAX
    for position, value in enumerate(args):
        if isinstance(value, Promise):
            other = value.recipe
            if other.axis != recipe.axis or value.geometry.shape != like.shape:
                return None
            if not (other.rows is recipe.rows or (other.is_whole and recipe.is_whole)):
                return None
            span = slice(len(sources), len(sources) + len(other.sources))
            operands.append(functools.partial(_of_span, other.formula.apply, span))
            sources += other.sources
            is_elementwise &= other.formula.is_elementwise
            continue
        if isinstance(value, Tensor):
            is_for_all_rows = value.dim() <= like.dim() and value.shape[-1:].numel() == value.numel()
            if type(value) not in (Tensor, nn.Parameter) or value.requires_grad or not is_for_all_rows:
                return None
            if value.numel() not in (1, like.shape[-1]):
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
    elif op is subclass.TO_COPY and sample.dtype in (like.dtype, torch.float32) and like.itemsize <= 4:
        formula = formula._replace(before_cast=recipe.formula.before_cast or recipe.formula)
    layout = torch.contiguous_format if op is subclass.LOG_SOFTMAX else kwargs.get("memory_format")
    with modes.no_dispatch_modes():
        geometry = torch.empty_like(like, dtype=sample.dtype, memory_format=layout or torch.preserve_format)
    result = replace(recipe, sources=tuple(sources), formula=formula)
    return Promise(result, geometry, functools.partial(_on_values, op, args, kwargs))


def _of_span(apply: Callable[[Sequence[Tensor]], Tensor], span: slice, logits: Sequence[Tensor]) -> Tensor:
    return apply(logits[span])


def _constant(value: object, logits: Sequence[Tensor]) -> object:
    return value
