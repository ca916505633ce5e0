"""Deferred tensors of which some rows exist, and their place in autograd.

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
from hyperacc.hardware.devices import adapter
from hyperacc.ops.core.arguments import widened
from hyperacc.passes.model.deferred.batch import Batch
from hyperacc.passes.model.deferred.layout import Layout, Merged, RowView, dense_strides, host_range
from hyperacc.passes.model.deferred.replay import Geometry, Promise, Reading, Replay
from hyperacc.passes.model.deferred.snapshots import Snapshot, copy_of, linked
from hyperacc.passes.model.deferred.tensor import Deferred, Family, as_plain

aten = torch.ops.aten

_VIEWS = {
    *(aten.view.default, subclass.UNSAFE_VIEW, aten.alias.default, aten.detach.default, aten.expand.default),
    *(aten.slice.Tensor, aten.select.int, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.default),
    *(aten.t.default, aten.transpose.int, aten.permute.default),
    *(aten.unbind.int, aten.split.Tensor, aten.split_with_sizes.default),
}
_READ_NO_VALUE = {
    *(aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty, aten.new_empty_strided),
    *(aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like),
}
_UNDO_VIEW = {aten.slice_backward.default: aten.slice.Tensor, aten.select_backward.default: aten.select.int}
#: These torch functions reach values only through ATen operators, which are often views.
_THROUGH_OPERATORS = """
    view view_as reshape reshape_as flatten unflatten squeeze unsqueeze expand expand_as transpose permute t T
    mT movedim __getitem__ narrow select unbind split chunk detach requires_grad_ contiguous to float type_as
    cpu new_zeros new_ones new_full new_empty zeros_like ones_like full_like empty_like
"""
_STAY_DEFERRED = set(_THROUGH_OPERATORS.split())
#: These can reach the memory around a view.
_BEYOND_THE_VIEW = "as_strided storage data_ptr set_ resize __set__ __reduce_ex__ __deepcopy__".split()  # noqa: SIM905


class Stored(NamedTuple):
    """The rows that exist of one view. The copies of a merged row are apart here."""

    #: The sizes of the axes that count rows.
    leading: tuple[int, ...]
    layout: Layout
    #: The slots that they have in the family's rows. None if they are just those.
    slots: Tensor | None


class Rows(Family):
    """The views of one tensor. Its missing rows come from the promise, and without one are zero."""

    address_error = (
        "Compiled code asked for the address of a tensor whose masked positions hyperacc has not computed. "
        "Call its `data_ptr()` once beforehand, or set padding=False and shared_prefix=False "
        "(HA_USE_PADDING=0 HA_USE_SHARED_PREFIX=0)."
    )
    #: These answer what acts on each row alone. `functions.py` sets them.
    rowwise: Callable[..., Any]
    on_last_axis: Callable[..., Any]

    def __init__(
        self,
        rows: Tensor | None,
        layout: Layout | None,
        promise: Promise | None = None,
        batch: Batch | None = None,
    ) -> None:
        """`rows` is [capacity, width], or None where no row exists."""
        super().__init__()
        self.rows, self.layout, self.promise, self.batch = rows, layout, promise, batch
        #: The tensor's memory with the existing rows, once a view that has no others has been read.
        self._memory: Tensor | None = None
        #: For `postpone`: what computes stored rows, and which it has yet to.
        self.postponed: tuple[Callable[[Tensor], Tensor], Tensor] | None = None
        if batch:
            batch.families.add(self)

    @property
    def is_deferred(self) -> bool:
        return not self.was_read and self._memory is None

    def stored(self, member: Tensor) -> Stored | None:
        """None unless the member consists of whole rows."""
        if self.rows is None:
            return None
        if "stored" not in vars(member):
            with subclass.as_base_class():
                vars(member)["stored"] = self._find_stored(member, self.rows.shape[1])
        return vars(member)["stored"]

    def _find_stored(self, member: Tensor, width: int) -> Stored | None:
        if self.layout is None or not (view := RowView.of(member, width)):
            return None
        if math.prod(view.sizes) == self.layout.count and member.is_contiguous():
            slots = self.layout.copies if isinstance(self.layout, Merged) else None
            return Stored(view.sizes, self.layout.apart, slots)
        return Stored(view.sizes, *self.layout.viewed(view))

    def answer(self, member: Deferred, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return Rows.rowwise(member, function, args, kwargs) if self.promise and self.is_deferred else None

    def by_rows(self, member: Deferred, now: Any, later: Any, weight: Tensor | None) -> Tensor | None:
        return Rows.on_last_axis(member, now, later, weight) if self.promise and self.is_deferred else None

    def sums_for(self, member: Deferred, layout: Layout) -> Tensor | None:
        """For a gradient of merged rows, what `at_stored_rows` gives."""
        return None

    @property
    def is_complete(self) -> bool:
        return self.layout is not None and self.layout.apart.size == self.layout.count

    def prepare(self, member: Deferred, name: str | None) -> None:
        if name in _STAY_DEFERRED:
            return
        found = None if self.was_read or not self.promise or self.is_complete else self.stored(member)
        is_enough = found and found.layout.size == found.layout.count
        if not is_enough or (name and any(part in name for part in _BEYOND_THE_VIEW)):
            self.compute()
        elif member.memory is None:  # as for `hidden[:, 0]`
            with subclass.outside_the_job(member.device):
                self._memory = self._spread() if self._memory is None else self._memory
                _show(member, self._memory)

    def at(self, slots: Tensor | None) -> Tensor:
        """The stored rows at the host's `slots`, or all of them."""
        assert self.rows is not None
        if self.postponed:
            compute, is_due = self.postponed
            with subclass.outside_the_job(self.rows.device):
                due = is_due.nonzero().flatten() if slots is None else slots[is_due[slots]].unique()
                if len(due):
                    self.rows[due], is_due[due] = compute(due).view(len(due), -1), False
        return _selected(self.rows, slots)

    def _spread(self) -> Tensor:
        assert self.layout is not None
        if not isinstance(self.layout, Merged):
            return spread(self.at(None), self.layout)
        copies = self.at(self.layout.copies)
        return copies if self.is_complete else spread(copies, self.layout.apart)

    def _fill(self) -> None:
        members = self.members()
        values = self.promise.values() if self.promise and not self.is_complete else None
        with subclass.as_base_class(), subclass.outside_the_job(torch.device("cpu")):
            if values is None:
                memory = self._spread()
            elif self._memory is None:
                memory = copy_of(values)
            else:  # the job may have written to the rows that were there
                assert self.layout is not None
                missing = adapter(values.device).send((self.layout.slots < 0).nonzero().flatten())
                memory = self._memory.index_copy_(0, missing, values.view(self._memory.shape)[missing])
            for member in members:
                if member.memory is None:
                    _show(member, memory)
        self.rows = self.promise = self._memory = self.postponed = None

    def derive(self, op: Any, args: Any, kwargs: dict[str, Any], function: str | None) -> Any:
        x = args[0]
        if self.was_read or not isinstance(x, Deferred) or (function == "alias" and x.memory is not None):
            return None
        if op in _VIEWS or op.overloadpacket in _READ_NO_VALUE:
            with subclass.no_subclass_dispatch():
                result = op(*args, **kwargs)
            if op not in _VIEWS:
                return result
            with torch.inference_mode(x.is_inference()):  # a view shares its base's version counter
                if isinstance(result, Tensor):
                    return self.new_member(result, x.device)
                return [self.new_member(part, x.device) for part in result]
        return None if self.promise else _of_gradients(op, args, kwargs)

    def snapshot(self, member: Deferred) -> Snapshot | None:
        if not self.is_deferred:
            return None
        if self.promise:
            return Reading(self.promise, member)
        rows, layout, view = self.rows, self.layout, (member.shape, member.stride(), member.storage_offset())
        return lambda: spread(rows, layout).as_strided(*view)  # type: ignore[arg-type]


def _show(member: Deferred, memory: Tensor) -> None:
    geometry = member.storage_offset(), member.shape, member.stride()
    # An inference tensor has no version counter, and so must not take on the kind of an ordinary one's memory.
    with torch.inference_mode(member.is_inference()):
        member.show(memory.new_empty(0).set_(memory.untyped_storage(), *geometry))


def is_deferred(x: object) -> bool:
    return isinstance(x, Deferred) and isinstance(x.family, Rows) and x.family.is_deferred


def lacks_rows(x: Any) -> bool:
    """True if reading all of it would repeat a call."""
    return is_deferred(x) and not x.family.is_complete


def stored(x: Any) -> Stored | None:
    """What exists of a tensor that is still deferred."""
    return x.family.stored(x) if is_deferred(x) else None


def postpone(x: Any, compute: Callable[[Tensor], Tensor]) -> None:
    """For a new deferred tensor on CPU: its stored rows hold no values until `compute(slots)` gives them."""
    with subclass.outside_the_job(x.device):
        x.family.rows = torch.empty_like(x.family.rows)
        x.family.postponed = compute, torch.ones(len(x.family.rows), dtype=torch.bool, device=x.device)


def batch_of(x: Any) -> Batch:
    return x.family.batch


def spread(rows: Tensor, layout: Layout) -> Tensor:
    """All the rows, with zeros for the missing ones."""
    exact = layout.index[: layout.size]
    return rows.new_zeros((layout.count, *rows.shape[1:])).index_add_(0, exact, rows[: layout.size])


def _sparse(rows: Tensor, layout: Layout, shape: Sequence[int]) -> Deferred:
    geometry = Geometry(rows.dtype, shape, dense_strides(tuple(shape)))
    return Rows(rows, layout).new_member(geometry, rows.device)


def _sparse_rows(grad: object) -> tuple[Tensor, Layout] | None:
    """For a gradient that is zero but at some rows: those, and where they are."""
    found = stored(grad)
    if found is None or (family := grad.family).promise:  # type: ignore[attr-defined]
        return None
    return _selected(family.rows, found.slots), found.layout


def _selected(rows: Tensor, slots: Tensor | None) -> Tensor:
    return rows if slots is None else rows.index_select(0, adapter(rows.device).send(slots))


def moved(rows: Tensor, layout: Layout, target: Layout) -> Tensor | None:
    """A gradient's rows in another layout, or None if that lacks one of them. Merged rows get their sum."""
    if layout is target:
        return rows
    if layout.count != target.count or bool(((slots := target.slots[layout.where]) < 0).any()):
        return None
    terms = widened(rows) if isinstance(target, Merged) else rows
    return spread(terms[: layout.size], Layout(slots, target.capacity, target.device)).to(rows.dtype)


def _of_gradients(op: Any, args: Any, kwargs: dict[str, Any]) -> Deferred | None:
    """The operators with which autograd adds gradients up and undoes views."""
    if kwargs or not (first := _sparse_rows(args[0])):
        return None
    (rows, layout), width = first, first[0].shape[1]
    if op is aten.add.Tensor and (second := _sparse_rows(args[1])) and args[0].shape == args[1].shape:
        for (a, mine), (b, theirs) in ((first, second), (second, first)):
            if a.shape[1] == b.shape[1] and (other := moved(b, theirs, mine)) is not None:
                return _sparse(a + other, mine, args[0].shape)
    elif op in _UNDO_VIEW and math.prod(shape := args[1]) % width == 0:
        with modes.no_dispatch_modes():
            view = RowView.of(_UNDO_VIEW[op](torch.empty(shape, device="meta"), *args[2:]), width)
        if view:
            count = math.prod(shape) // width
            where = host_range(count).as_strided(*view).flatten()[layout.where]
            return _sparse(rows, Layout(where, count, layout.device, layout.capacity), shape)
    return None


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
        return _sparse(rows, ctx.layout, ctx.shape), None, None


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
    if merging_of(x) is layout:
        slots = None
    elif found.layout is layout:
        slots = found.slots
    else:
        own = found.layout.slots[layout.filled]
        slots = own if found.slots is None else found.slots[own]
    return family.at(slots).view(-1, *features).detach()  # type: ignore[union-attr]


def merging_of(x: Any) -> Merged | None:
    """For the whole of a tensor that is still deferred, and whose equal rows are stored once."""
    found = stored(x)
    layout = x.family.layout if found else None
    return layout if found and isinstance(layout, Merged) and found.layout is layout.apart else None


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
    if (sparse := _sparse_rows(grad)) and (rows := moved(*sparse, layout)) is not None:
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
