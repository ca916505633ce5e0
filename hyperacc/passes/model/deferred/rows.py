"""Deferred tensors of which some rows exist: hidden states, and gradients whose other rows are zero."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperacc.compat.torch import modes, subclass
from hyperacc.hardware.devices import adapter
from hyperacc.ops.core.arguments import widened
from hyperacc.passes.model.deferred.batch import Batch
from hyperacc.passes.model.deferred.layout import Layout, Merged, RowView, host_range
from hyperacc.passes.model.deferred.replay import Geometry, Promise, Reading
from hyperacc.passes.model.deferred.snapshots import Snapshot, copy_of
from hyperacc.passes.model.deferred.tensor import Deferred, Family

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
        """For a gradient of merged rows, what `exchange.at_stored_rows` gives."""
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
    # An inference tensor has no version counter, so it must not become an alias of an ordinary tensor.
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


def merging_of(x: Any) -> Merged | None:
    """For the whole of a tensor that is still deferred, and whose equal rows are stored once."""
    found = stored(x)
    layout = x.family.layout if found else None
    return layout if found and isinstance(layout, Merged) and found.layout is layout.apart else None


def common_merging(tensors: Sequence[Any]) -> Merged | None:
    """None unless all of them are merged alike."""
    merged = merging_of(tensors[0])
    return merged if merged and all(merging_of(x) is merged for x in tensors[1:]) else None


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


def sparse(rows: Tensor, layout: Layout, shape: Sequence[int]) -> Deferred:
    return Rows(rows, layout).new_member(Geometry.dense(rows.dtype, shape), rows.device)


def sparse_rows(grad: object) -> tuple[Tensor, Layout] | None:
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
    if kwargs or not (first := sparse_rows(args[0])):
        return None
    (rows, layout), width = first, first[0].shape[1]
    if op is aten.add.Tensor and (second := sparse_rows(args[1])) and args[0].shape == args[1].shape:
        for (a, mine), (b, theirs) in ((first, second), (second, first)):
            if a.shape[1] == b.shape[1] and (other := moved(b, theirs, mine)) is not None:
                return sparse(a + other, mine, args[0].shape)
    elif op in _UNDO_VIEW and math.prod(shape := args[1]) % width == 0:
        with modes.no_dispatch_modes():
            view = RowView.of(_UNDO_VIEW[op](torch.empty(shape, device="meta"), *args[2:]), width)
        if view:
            count = math.prod(shape) // width
            where = host_range(count).as_strided(*view).flatten()[layout.where]
            return sparse(rows, Layout(where, count, layout.device, layout.capacity), shape)
    return None
