"""Takes rows out of a deferred tensor, and makes a deferred tensor of rows, both within autograd.

Every gradient passes through the deferred tensor itself, at stock's shape, so its hooks see stock's. Such a
gradient is deferred too: its missing rows are zero. Only one that is not zero there needs a replay.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperacc.compat.torch import aot, modes, subclass
from hyperacc.compat.torch.tensors import version_counter
from hyperacc.passes.model.deferred.layout import Layout
from hyperacc.passes.model.deferred.replay import Geometry, Promise, Replay
from hyperacc.passes.model.deferred.rows import (
    Rows,
    is_deferred,
    merging_of,
    moved,
    sparse,
    sparse_rows,
    spread,
    stored,
)
from hyperacc.passes.model.deferred.snapshots import linked
from hyperacc.passes.model.deferred.tensor import Deferred, as_plain


class _Take(torch.autograd.Function):
    """It saves nothing, so a checkpoint's two runs match even if the tensor is filled between them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layout: Layout, rows: Callable[[], Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.layout, ctx.shape = layout, x.shape
        return rows()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is None:
            return None, None, None
        rows = as_plain(grad).reshape(len(grad), -1)
        if torch.is_grad_enabled() or modes.is_batched(grad) or not ctx.layout.is_unique:
            return spread(rows, ctx.layout).view(ctx.shape), None, None
        return sparse(rows, ctx.layout, ctx.shape), None, None


def has_rows(x: Tensor, leading: tuple[int, ...], layout: Layout) -> bool:
    """Whether `take` would leave a deferred tensor so."""
    found = stored(x)
    if found is None or (math.prod(found.leading), found.layout.count) != (math.prod(leading), layout.count):
        return False
    return found.layout is layout.apart or bool((found.layout.slots[layout.where] >= 0).all())


def take(x: Tensor, leading: tuple[int, ...], layout: Layout, through: Tensor | None = None) -> Tensor:
    """The rows of any tensor that the layout names, as [capacity, *features].

    Their gradient goes to `through`, if that stands in for a deferred tensor.
    """
    features = x.shape[len(leading) :]
    if not isinstance(x, Deferred):
        return x.expand(*leading, *features).reshape(layout.count, *features).index_select(0, layout.index)
    return _Take.apply(x if through is None else through, layout, lambda: values_at(x, leading, layout))


def values_at(x: Tensor, leading: tuple[int, ...], layout: Layout) -> Tensor:
    """What `take` gives, outside any graph."""
    features, family = x.shape[len(leading) :], getattr(x, "family", None)
    if not has_rows(x, leading, layout):
        values = x.plain if isinstance(x, Deferred) else x.detach()
        return values.reshape(layout.count, *features).index_select(0, layout.index)
    found: Any = stored(x)
    if found.layout is layout:
        slots = found.slots
    elif merging_of(x) is layout:
        slots = None
    else:
        own = found.layout.slots[layout.filled]
        slots = own if found.slots is None else found.slots[own]
    return family.at(slots).view(-1, *features).detach()  # type: ignore[union-attr]


class Source(NamedTuple):
    """An argument of a replay from which a gradient leads to a result."""

    position: int
    tensor: Tensor


class _Result(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, made: list[Any], rows: Tensor | None, *edges: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        member, ctx.replay, ctx.position, ctx.sources, ctx.on_gradient = made
        made.clear()
        ctx.versions = [version_counter(source.tensor) for source in ctx.sources]
        ctx.layout, ctx.row_shape = member.family.layout, None if rows is None else rows.shape
        return member

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        replay, sources, nothing = ctx.replay, ctx.sources, [None] * len(ctx.versions)
        if not aot.keeps_graph():  # or holding the loss would hold the old weights
            ctx.replay = ctx.sources = None
        if grad is None:
            return None, None, *nothing
        with subclass.as_base_class():
            needs_replay = replay is None and ctx.on_gradient
            if ctx.row_shape and not needs_replay and (rows := at_stored_rows(grad, ctx.layout)) is not None:
                if ctx.on_gradient:
                    ctx.on_gradient(replay, ctx.position, sources, grad)
                return None, rows.view(ctx.row_shape), *nothing
            if replay is None:
                raise RuntimeError(
                    "Trying to backward through the graph a second time. Specify retain_graph=True."
                )
            return (
                None,
                None,
                *_replayed_gradients(replay, ctx.position, sources, ctx.versions, as_plain(grad)),
            )


def at_stored_rows(grad: Tensor, layout: Layout) -> Tensor | None:
    """A gradient's rows in this layout. None if it is not known to be zero at the others."""
    # The gradient of a gradient need not be zero where that one is.
    if torch.is_grad_enabled() or modes.is_batched(grad):
        return None
    if is_deferred(grad) and (rows := grad.family.sums_for(grad, layout)) is not None:  # type: ignore[attr-defined]
        return rows
    if (given := sparse_rows(grad)) and (rows := moved(*given, layout)) is not None:
        return rows
    flat, apart = as_plain(grad).reshape(layout.count, -1), layout.apart
    if apart.size == apart.count:
        return moved(flat, apart, layout)
    if bool(flat.any(1).index_fill_(0, apart.index, False).any()):
        return None
    rows = flat.index_select(0, apart.index)
    rows[apart.size :] = 0
    return moved(rows, apart, layout)


def _replayed_gradients(
    replay: Replay, position: int, sources: list[Source], versions: list[int], grad: Tensor
) -> Sequence[Tensor | None]:
    args, again = replay.arguments(), torch.is_grad_enabled()
    if again:
        if versions != [version_counter(source.tensor) for source in sources]:
            raise RuntimeError("a variable needed for gradient computation has been modified in place")
        for source in sources:
            args[source.position] = linked(source.tensor, args[source.position])
    result = replay.run(args)[position]
    wanted = [args[source.position] for source in sources]
    return torch.autograd.grad(result, wanted, grad, create_graph=again, allow_unused=True)


def defer(
    replay: Replay,
    position: int,
    geometry: Geometry,
    sources: list[Source],
    rows: Tensor | None = None,
    layout: Layout | None = None,
    edges: Sequence[Any] = (),
    on_gradient: Callable[[Replay, int, list[Source], Tensor], None] | None = None,
) -> Tensor:
    """A result of the replay. If some of its rows exist, it is contiguous, and they come in `layout`'s order.

    `edges` has the replay's arguments, where other tensors stand in for some of them in autograd.
    `on_gradient` is told of each gradient that goes to `rows`.
    """
    flat = None if rows is None or layout is None else rows.detach().reshape(layout.capacity, -1).contiguous()
    family = Rows(flat, layout, Promise(replay, position, geometry), replay.batch)
    member = family.new_member(geometry, replay.device)
    if not sources:
        return member
    inputs = [edges[source.position] if edges else source.tensor for source in sources]
    return _Result.apply([member, replay, position, sources, on_gradient], rows, *inputs)
