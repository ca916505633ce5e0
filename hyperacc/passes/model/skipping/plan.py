"""Which slots of a batch are computed, and the moves between padded and compact tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Size, Tensor

from hyperacc.compat.torch.modes import is_batched
from hyperacc.passes.model.skipping import rows

#: Gets the gradient of the masked slots.
Check = Callable[[Tensor], None]


class Plan:
    """Built on the host, in time linear in the slots.

    `keep` [B, T] is False at masked slots. `first_row` [B, T] names the first sequence that agrees with each
    one up to that position, or is None. With `time_major`, tensors are [T, B, ...]. With
    `computes_one_masked`, the first masked slot gets a compact row too, which answers for all of them.
    """

    def __init__(
        self,
        keep: Tensor,
        first_row: Tensor | None,
        time_major: bool,
        device: torch.device,
        computes_one_masked: bool = False,
    ) -> None:
        self.keep, self._device = keep, device
        batch, length = keep.shape
        numbers = torch.arange(batch * length, device="cpu")
        slot = numbers.view(length, batch).t() if time_major else numbers.view(batch, length)
        original = slot
        if first_row is not None:
            original = torch.where(keep & keep.gather(0, first_row), slot.gather(0, first_row), slot)
        #: [B, T]: neither masked nor a copy.
        self.computed = keep & (original == slot)
        parts = keep, self.computed, original
        self._kept, self._computed, self._original = ((t.t() if time_major else t).flatten() for t in parts)
        self.slots, self.count = batch * length, int(self.computed.sum())
        self.masked_count = self.slots - int(keep.sum())
        self.copy_count = self.slots - self.count - self.masked_count
        #: The compact row that answers for masked slots.
        self._filler = 0
        if computes_one_masked and self.masked_count:
            first = int(self._kept.byte().argmin())
            self._computed = self._computed.clone()
            self._computed[first], self._filler = True, int(self._computed[:first].sum())
            self.count += 1

    def _on_device(self, index: Tensor) -> Tensor:
        return index.to(self._device, non_blocking=True)

    def _slots_where(self, condition: Tensor) -> Tensor:
        return self._on_device(condition.nonzero().flatten())

    @functools.cached_property
    def rows(self) -> Tensor:
        """The slot of each compact row."""
        return self._slots_where(self._computed)

    @functools.cached_property
    def others(self) -> Tensor:
        return self._slots_where(~self._computed)

    @functools.cached_property
    def masked(self) -> Tensor:
        return self._slots_where(~self._kept)

    @functools.cached_property
    def copies(self) -> Tensor:
        return self._slots_where(self._kept & ~self._computed)

    @functools.cached_property
    def originals(self) -> Tensor:
        """The slot that each of `copies` repeats."""
        return self._on_device(self._original[self._kept & ~self._computed])

    @functools.cached_property
    def source(self) -> Tensor:
        """The compact row that answers for each slot.

        Masked slots get one too. Zeros could turn into NaN in a later layer, and would hide a loss such as
        `x.square()` from the check of the gradient.
        """
        return self._on_device((self._computed.cumsum(0) - 1)[self._original].where(self._kept, self._filler))

    @functools.cached_property
    def answering(self) -> Tensor:
        """For each slot, its original, which is itself unless it is a copy."""
        return self._on_device(self._original)

    @functools.cached_property
    def by_source(self) -> tuple[Tensor, Tensor]:
        """The kept slots in the order of the compact rows that answer for them, and those rows."""
        kept = self._slots_where(self._kept)
        sources, order = self.source[kept].sort(stable=True)
        return kept[order], sources

    def has_true_copies(self, x: Tensor, axes: int) -> Tensor:
        """Whether each copy equals its original, in a tensor whose first `axes` axes are the slots."""
        return rows.are_equal(_with_two_axes(x.detach(), axes), self.copies, self.originals)

    def check_masked(self, grad: Tensor, axes: int, check: Check) -> None:
        """Pass on the masked rows of a gradient, unless they are known to be zero."""
        if self.masked_count and not is_batched(grad):
            grad = _with_two_axes(grad.detach(), axes)
            if not rows.are_known_zero(grad, self.masked):
                check(grad.flatten(0, 1).index_select(0, self.masked))

    def gather(self, x: Tensor, axes: int) -> Tensor:
        """The computed rows of x, whose first `axes` axes are the slots, as [N, ...] or [1, N, ...]."""
        return _Gather.apply(x, self, axes)

    def spread(self, y: Tensor, leading: Size, check: Check) -> Tensor:
        """The inverse of `gather`, to a tensor that begins with the axes `leading`."""
        return _Spread.apply(y, self, leading, check)


def _with_two_axes(x: Tensor, axes: int) -> Tensor:
    return x if axes == 2 else x[None]


def _take(x: Tensor, axes: int, index: Tensor, leading: tuple[int, ...]) -> Tensor:
    """Rows of x in a new tensor. It is no view, because autograd forbids writing to a function's views."""
    result = x.new_empty((*leading, *x.shape[axes:]))
    torch.index_select(x.flatten(0, axes - 1), 0, index, out=result.flatten(0, len(leading) - 1))
    return result


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: Plan, axes: int) -> Tensor:
        ctx.plan, ctx.axes, ctx.shape = plan, axes, x.shape
        return _take(x, axes, plan.rows, (1, plan.count)[-axes:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, grad = ctx.plan, _with_two_axes(grad, ctx.axes)
        if rows.has_kernel(grad):
            padded = grad.new_empty((1, plan.slots, *grad.shape[2:]))
            rows.sum_into(padded, grad, torch.arange(plan.count, device=grad.device), plan.rows)
        else:
            padded = grad[0].index_select(0, plan.source).index_fill_(0, plan.others, 0)
        return padded.view(ctx.shape), None, None


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, plan: Plan, leading: Size, check: Check) -> Tensor:
        ctx.plan, ctx.axes, ctx.shape, ctx.check = plan, len(leading), y.shape, check
        return _take(y, len(leading), plan.source, leading)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, grad = ctx.plan, _with_two_axes(grad, ctx.axes)
        plan.check_masked(grad, 2, ctx.check)
        if rows.has_kernel(grad):
            compact = rows.sum_into(grad.new_empty((1, plan.count, *grad.shape[2:])), grad, *plan.by_source)
            return compact.view(ctx.shape), None, None, None
        grad = grad.flatten(0, 1)
        compact = grad.index_select(0, plan.rows)
        if plan.copy_count:
            wide = torch.promote_types(grad.dtype, torch.float32)  # a row may have a thousand copies
            added = grad.index_select(0, plan.copies).to(wide)
            compact = compact.to(wide).index_add_(0, plan.source[plan.copies], added).to(grad.dtype)
        return compact.view(ctx.shape), None, None, None


def slot_axes(shape: Size, batch: Size, time_major: bool) -> int:
    """How many leading axes of this shape hold the slots of a [B, T] batch: 2, 1, or 0 if none do."""
    if len(shape) > 2 and shape[:2] == (batch[::-1] if time_major else batch):
        return 2
    return int(len(shape) == 2 and shape[0] == batch.numel())


def layouts(shape: Size, batch: Size) -> list[bool]:
    """The values of `time_major` that fit a tensor's shape."""
    found = [time_major for time_major in (False, True) if slot_axes(shape, batch, time_major)]
    return found[:1] if 1 in batch else found  # then both orders are the same
