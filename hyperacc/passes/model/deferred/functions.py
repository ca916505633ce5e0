"""The torch functions that a tensor with missing rows answers without them, such as a model's last norm."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc.compat.torch import modes
from hyperacc.forward_context import is_checkpointed, needs_original_ops
from hyperacc.passes.model.deferred import exchange, rows
from hyperacc.passes.model.deferred.exchange import Source
from hyperacc.passes.model.deferred.layout import Layout, host_range
from hyperacc.passes.model.deferred.operators import Kind, argument, dims_of, dropout_rate, operator_of
from hyperacc.passes.model.deferred.replay import Geometry, Replay
from hyperacc.passes.model.deferred.rows import Stored
from hyperacc.passes.model.deferred.summed import MergedCall
from hyperacc.passes.model.deferred.tensor import Deferred

#: Their results are views, or several tensors.
_NOT_ONE_NEW_TENSOR = {"split", "chunk", "unbind", "narrow", "select", "topk", "sort", "max", "min"}
_TYPES = (Tensor, nn.Parameter, Deferred)


def answer(x: Deferred, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The function's result, or None if it may need the missing rows of x."""
    found = operator_of(function, args, kwargs)
    # A checkpoint's second run might find the tensor filled, and would then save other tensors.
    if found is None or found.is_in_place or is_checkpointed() or needs_original_ops():
        return None
    if found.name == "cat":
        return _first_entry(x, args, kwargs)
    have = rows.stored(x)
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    if not (
        have
        and have.leading
        and have.layout.size
        and all(type(t) in _TYPES and t.layout is torch.strided for t in tensors)
    ):
        return None
    if not any(t is x for t in tensors):
        return None
    if found.kind is Kind.POINTWISE:
        masked = _masked(x, have, found.name, function, args, kwargs)
        return _each_row(x, have, function, args, kwargs) if masked is None else masked
    if not args or args[0] is not x:
        return None
    if special := _SPECIAL.get(found.name):
        return special(x, have, function, args, kwargs)
    if not _acts_on_features(x, len(have.leading), found.kind, found.name, args, kwargs):
        return None
    return _each_row(x, have, function, args, kwargs, has_weights=found.kind is not Kind.ALONG)


def on_last_axis(x: Deferred, now: Any, later: Any, weight: Tensor | None) -> Tensor | None:
    """See `MayLackRows.by_rows`."""
    have = rows.stored(x)
    if not (have and x.dim() > len(have.leading) and have.layout.size):
        return None
    if is_checkpointed() or not _is_in_order(x):
        return None
    taker = _Taker(x, have, [x])
    if (result := now(taker.take(0, x))) is None:
        return None
    return taker.result(functools.partial(_call_flat, later, 2, []), [x, weight], result)


class _Taker:
    """Takes the existing rows of a function's operands, x among them. Rows merged alike in all stay so."""

    def __init__(self, x: Tensor, have: Stored, operands: list[Tensor]) -> None:
        self._x, self._leading, merged = x, have.leading, rows.common_merging(operands)
        self._layout = merged or have.layout
        self._call = MergedCall(merged, rows.batch_of(x)) if merged else None

    def take(self, position: int, t: Tensor) -> Tensor:
        if self._call:
            return self._call.take(position, t, self._leading, t)
        return exchange.take(t, self._leading, self._layout)

    def result(self, call: Callable[..., Any], values: list[Any], known: Tensor) -> Tensor:
        """That of `call(*values)`, of which these rows are known."""
        shape = (*self._leading, *known.shape[1:])
        if self._layout.size == self._layout.count:
            return rows.spread(known, self._layout).view(shape)
        return deferred_call(self._x, call, values, known, self._layout, shape, self._call)


def _acts_on_features(x: Tensor, lead: int, kind: Kind, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    rest = (*args[1:], *kwargs.values())
    if kind is Kind.CAST:
        targets = [value.device if isinstance(value, Tensor) else value for value in rest]
        return name != "detach" and all(
            isinstance(t, torch.dtype | bool | None) or t == x.device for t in targets
        )
    if kind is Kind.ALONG:
        dims, others = dims_of(name, args, kwargs), [t for t in rest if isinstance(t, Tensor)]
        if name in _NOT_ONE_NEW_TENSOR or not dims or not all(-x.dim() <= d < x.dim() for d in dims):
            return False
        return all(d % x.dim() >= lead for d in dims) and all(
            t.shape[:lead] == x.shape[:lead] for t in others
        )
    if any(isinstance(value, Deferred) for value in rest):
        return False
    if name in ("layer_norm", "rms_norm"):
        return len(argument(args, kwargs, 1, "normalized_shape")) <= x.dim() - lead
    return x.dim() > lead and (
        name == "linear" or (name == "matmul" and len(args) == 2 and args[1].dim() == 2)
    )


def _is_in_order(x: Tensor) -> bool:
    """Otherwise stock's result would follow its strides, and not be contiguous."""
    steps = [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1 and step]
    return steps == sorted(steps, reverse=True)


def _call_flat(function: Any, positional: int, names: list[str], *values: Any) -> list[Tensor]:
    return [function(*values[:positional], **dict(zip(names, values[positional:], strict=True)))]


def _each_row(
    x: Tensor, have: Stored, function: Any, args: Any, kwargs: dict[str, Any], has_weights: bool = False
) -> Tensor | None:
    """Runs the function on the rows that exist. They keep their rank, so that `dim` keeps its meaning."""
    leading, values, names = have.leading, [*args, *kwargs.values()], list(kwargs)
    features = x.dim() - len(leading)
    per_row = [
        i
        for i, t in enumerate(values)
        if t is x or (isinstance(t, Tensor) and t.dim() > features and not has_weights)
    ]
    for t in (values[i] for i in per_row):
        sizes = zip(reversed(t.shape[: t.dim() - features]), reversed(leading), strict=False)
        if t.dim() > x.dim() or t.device != x.device or any(size not in (1, full) for size, full in sizes):
            return None
        if isinstance(t, Deferred) and t.shape[: t.dim() - features] != leading:
            return None
        if not _is_in_order(t) and kwargs.get("memory_format") is not torch.contiguous_format:
            return None

    call, packed = functools.partial(_call_flat, function, len(args), names), list(values)
    taker = _Taker(x, have, [values[i] for i in per_row])
    for i in per_row:
        t = values[i] if values[i].dim() == x.dim() else values[i][(None,) * (x.dim() - values[i].dim())]
        taken = taker.take(i, t)
        packed[i] = taken.view(len(taken), *[1] * (len(leading) - 1), *taken.shape[1:])
    (result,) = call(*packed)
    if result is packed[0]:  # a cast that changes nothing
        return x
    return taker.result(call, values, result.flatten(0, len(leading) - 1))


def deferred_call(
    x: Tensor,
    call: Callable[..., Any],
    values: list[Any],
    known: Tensor,
    layout: Layout,
    shape: Any = None,
    merged: MergedCall | None = None,
) -> Tensor:
    """The result of `call(*values)`, of which these rows are known. It belongs to the batch of x."""
    shape = shape or (layout.count,)
    weights = [i for i, value in enumerate(values) if isinstance(value, nn.Parameter)]
    replay = Replay(call, values, rows.batch_of(x), x.device, weights)
    geometry = Geometry.dense(known.dtype, shape)
    sources = _sources(values) if known.requires_grad else []
    return exchange.defer(
        replay, 0, geometry, sources, known, layout, on_gradient=merged.result_got if merged else None
    )


def _sources(values: list[Any]) -> list[Source]:
    return [Source(i, t) for i, t in enumerate(values) if isinstance(t, Tensor) and t.requires_grad]


def _masked(x: Tensor, have: Stored, name: str, function: Any, args: Any, kwargs: Any) -> Tensor | None:
    """Where a mask wipes out all the missing rows, as in mean pooling, the result is an ordinary tensor."""
    if kwargs or sum(isinstance(value, Deferred) for value in args) > 1:
        return None
    if name == "mul" and len(args) == 2:
        mask, wipes_if = args[args[0] is x], False
    elif name == "masked_fill" and args[0] is x:
        mask, wipes_if = args[1], True
    elif name == "where" and function is torch.where and args[0] is not x:
        mask, wipes_if = args[0], args[1] is not x
    else:
        return None
    leading, layout, _ = have
    features = x.dim() - len(leading)
    if type(mask) is not Tensor or mask.requires_grad or not features < mask.dim() <= x.dim():
        return None
    if torch.broadcast_shapes(mask.shape, x.shape) != x.shape or mask.device != x.device:
        return None
    by_row = mask.reshape(*mask.shape[: mask.dim() - features], -1)
    is_read = ~by_row.all(-1) if wipes_if else by_row.any(-1)
    is_read = is_read.expand(leading).flatten()
    if bool(is_read.index_fill(0, layout.index, False).any()):
        return None
    if x.family.postponed and is_read.any():  # type: ignore[attr-defined]
        layout = Layout(is_read.nonzero().flatten(), layout.count, x.device)
    dense = rows.spread(exchange.take(x, leading, layout), layout).view(x.shape)
    dense = dense if x.is_contiguous() else torch.empty_like(x).copy_(dense)  # the result follows its strides
    return function(*[dense if value is x else value for value in args])


def _contiguous(x: Tensor, have: Stored, function: Any, args: Any, kwargs: Any) -> Tensor | None:
    if len(args) > 1 or kwargs or x.is_contiguous():
        return None
    return _each_row(x, have, torch.clone, (x,), {"memory_format": torch.contiguous_format})


def _reshaped(x: Tensor, have: Stored, function: Any, args: Any, kwargs: Any) -> Tensor | None:
    """A reshape that gives a view needs no answer."""
    if x.is_contiguous():
        return None
    with modes.no_dispatch_modes():
        like = torch.empty_strided(x.shape, x.stride(), device="meta")
        if function(like, *args[1:], **kwargs).untyped_storage() is like.untyped_storage():
            return None
    copy = _contiguous(x, have, None, (x,), {})
    return None if copy is None else function(copy, *args[1:], **kwargs)


def _dropped(x: Tensor, have: Stored, function: Any, args: Any, kwargs: Any) -> Tensor | None:
    if dropout_rate(args, kwargs) == 0:
        return x
    if not x.is_contiguous():
        return None
    factors = function(torch.ones(x.shape, dtype=x.dtype, device=x.device), *args[1:], **kwargs)
    return _each_row(x, have, torch.mul, (x, factors), {})


def select(x: Tensor, where: Tensor) -> Tensor | None:
    """The rows at the host's flat positions `where`, or None if one of them is missing."""
    have = rows.stored(x)
    if have is None or not len(where):
        return None
    layout = Layout(where, have.layout.count, x.device, is_unique=len(where.unique()) == len(where))
    return exchange.take(x, have.leading, layout) if exchange.has_rows(x, have.leading, layout) else None


def _indexed(x: Tensor, have: Stored, function: Any, args: Any, kwargs: Any) -> Tensor | None:
    index = list(args[1]) if isinstance(args[1], tuple) else [args[1]]
    while index and (index[-1] is Ellipsis or (type(index[-1]) is slice and index[-1] == slice(None))):
        index.pop()
    tensors = [i for i in index if type(i) is Tensor]
    if not any(t.dim() for t in tensors) or not all(type(i) in (Tensor, int, slice) for i in index):
        return None
    axes = len(index) + sum(t.dim() - 1 for t in tensors if t.dtype in (torch.bool, torch.uint8))
    if axes > len(have.leading):
        return None
    table = host_range(have.layout.count).view(have.leading)
    return _at(x, have, table[tuple(i.cpu() if isinstance(i, Tensor) else i for i in index)])


def _index_selected(x: Tensor, have: Stored, function: Any, args: Any, kwargs: Any) -> Tensor | None:
    dim, index = argument(args, kwargs, 1, "dim"), argument(args, kwargs, 2, "index")
    if type(dim) is not int or type(index) is not Tensor or not 0 <= dim < len(have.leading):
        return None
    return _at(x, have, host_range(have.layout.count).view(have.leading).index_select(dim, index.cpu()))


def _at(x: Tensor, have: Stored, where: Tensor) -> Tensor | None:
    found = select(x, where.flatten())
    return None if found is None else found.view(*where.shape, *found.shape[1:]).clone()


def _loss(x: Tensor, have: Stored, function: Any, args: Any, kwargs: Any) -> Tensor | None:
    target, layout = args[1] if len(args) == 2 else None, have.layout
    if (
        type(target) is not Tensor
        or x.dim() != 2
        or target.shape != have.leading
        or target.is_floating_point()
    ):
        return None
    has_label = target != kwargs.get("ignore_index", -100)
    if bool(has_label.index_fill(0, layout.index, False).any()):
        return None
    logits = exchange.take(x, have.leading, layout)[: layout.size]
    loss = function(logits, target[layout.index[: layout.size]], **kwargs)
    return rows.spread(loss, layout) if loss.dim() else loss


def _first_entry(x: Tensor, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """A cache of keys begins by joining them to an empty tensor."""
    parts: Any = args[0] if args else ()
    if len(parts) != 2 or parts[1] is not x or type(empty := parts[0]) is not Tensor:
        return None
    dim = argument(args, kwargs, 1, "dim", 0)
    if (empty.shape, empty.device) != ((0,), x.device) or not -x.dim() <= dim < x.dim():
        return None
    # Under autocast, transformers 5.17 joins bfloat16 values to an empty tensor of the keys' float32.
    dtype = torch.promote_types(empty.dtype, x.dtype)
    if x.dtype != empty.dtype and dtype != torch.float32:
        return None
    replay = Replay(
        lambda x: [x.to(dtype, copy=True, memory_format=torch.contiguous_format)],
        [x],
        rows.batch_of(x),
        x.device,
    )
    sources = _sources([x]) if torch.is_grad_enabled() else []
    return exchange.defer(replay, 0, Geometry.dense(dtype, x.shape), sources)


_SPECIAL: dict[str, Callable[..., Tensor | None]] = {
    "contiguous": _contiguous,
    "reshape": _reshaped,
    "flatten": _reshaped,
    "dropout": _dropped,
    "getitem": _indexed,
    "index_select": _index_selected,
    "cross_entropy": _loss,
    "nll_loss": _loss,
}
rows.Rows.rowwise, rows.Rows.on_last_axis = answer, on_last_axis
