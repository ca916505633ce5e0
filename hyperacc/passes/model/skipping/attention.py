"""`scaled_dot_product_attention` for only the queries that a plan computes, and the keys that they see."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperacc.compat.torch.onednn import cpu_multiplies
from hyperacc.compat.torch.tensors import copy_on_write
from hyperacc.hardware import native
from hyperacc.ops.core import layout
from hyperacc.ops.layers.attention import flash
from hyperacc.ops.layers.bernoulli import masks
from hyperacc.passes.model.skipping import rows
from hyperacc.passes.model.skipping.plan import Plan

#: Through torch's kernels, sequences go in this many groups of like length, if that saves enough scores.
_GROUPS, _MOST_SCORES = 4, 0.75


class Call(NamedTuple):
    """The operator's arguments. q, k and v are [B, H, T, D]."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    p: float = 0.0
    causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def is_regular(self) -> bool:
        """Anything else is torch's to compute, or to raise for."""
        q, k, v, mask = self[:4]
        if not (q.dim() == k.dim() == v.dim() == 4 and len(q) == len(k) == len(v) and 0 <= self.p < 1):
            return False
        if k.shape[2] != v.shape[2] or not (q.shape[1] == k.shape[1] or self.enable_gqa):
            return False
        if mask is None:
            return True
        sizes = zip(reversed(mask.shape), (k.shape[2], q.shape[2], q.shape[1], len(q)), strict=False)
        fits = 2 <= mask.dim() <= 4 and all(size in (1, full) for size, full in sizes)
        return fits and not self.causal and mask.shape[-1] == k.shape[2]

    @property
    def fits_our_kernel(self) -> bool:
        q, k, v, mask = self[:4]
        if not flash.fits(q, k, v, mask) or (mask is not None and mask.requires_grad):
            return False
        if not torch.backends.cuda.flash_sdp_enabled():  # the flag also serves the CPU
            return False
        # With dropout torch has no kernel. Without, it may have AMX for 16-bit values.
        return self.p > 0 or (native.is_tuned() and (q.dtype == torch.float32 or not cpu_multiplies(q.dtype)))


def _visible(mask: Tensor) -> Tensor:
    """[B or 1, T or 1, S]: whether any head of a query sees a key."""
    mask = mask.detach()[(None,) * (4 - mask.dim())]
    visible = mask if mask.dtype == torch.bool else ~(mask <= torch.finfo(mask.dtype).min / 2)
    return visible[:, 0] if visible.shape[1] == 1 else _any(visible, 1)


def _is_blind(mask: Tensor) -> Tensor:
    """[B or 1, T or 1]: whether an additive mask hides every key from some head of a query."""
    return (mask.detach()[(None,) * (4 - mask.dim())].amax(3) <= torch.finfo(mask.dtype).min / 2).any(1)


def _any(flags: Tensor, axis: int) -> Tensor:
    """`flags.any(axis)`, which is many times slower on CPU."""
    return flags.view(torch.uint8).amax(axis).view(torch.bool)


def _span(flags: Tensor) -> Tensor:
    """[B, 2]: the first True of each row, and the end of them. Zeros where there is none."""
    ends = torch.arange(1, flags.shape[1] + 1, device=flags.device)
    last = (flags * ends).amax(1)
    return torch.stack([torch.minimum(flags.byte().argmax(1), last), last], 1)


class Structure(NamedTuple):
    """What a mask allows the kept queries, found on the host from its values."""

    #: For the kernel. There is no bias where the spans and `causal` say all that the mask does.
    settings: flash.Settings
    #: Each copy in the plan sees the same keys as its original, and none after itself.
    copies_agree: bool


def structure(call: Call, plan: Plan) -> Structure | None:
    """None if a query sees nothing under an additive mask, because it then attends to every key alike."""
    (batch, _, queries, _), keys, mask = call.q.shape, call.k.shape[2], call.mask
    positions, everything = torch.arange(keys, device="cpu"), torch.tensor([0, keys], device="cpu")
    settings = flash.settings_for(call.q, call.k, None, call.causal, call.scale)
    if mask is None:
        spans = torch.cat([_span(plan.computed), everything.expand(batch, 2)], 1)
        return Structure(dataclasses.replace(settings, spans=spans), call.causal and queries == keys)
    visible = _visible(mask).expand(batch, -1, -1)
    kept = plan.keep if visible.shape[1] > 1 else plan.keep.any(1, keepdim=True)
    counts = visible.view(torch.uint8).sum(2, dtype=torch.int32)
    if mask.is_floating_point() and (kept & _is_blind(mask)).any():
        return None
    visible = visible & kept[:, :, None]
    left, right = (key_spans := _span(_any(visible, 1))).t()[:, :, None]
    causal = queries == keys == visible.shape[1] and not _any(visible.triu(1).flatten(), 0)
    most = ((torch.minimum(right, positions + 1) if causal else right) - left).clamp(min=0)
    is_implied = mask.dtype == torch.bool and (mask.dim() < 3 or mask.shape[-3] == 1)
    if not (is_implied and ((counts == most) | ~kept).all()):
        settings = flash.settings_for(call.q, call.k, mask, False, call.scale)
    spans = torch.cat([_span(plan.computed), key_spans], 1)
    agree = causal and plan.copy_count > 0 and _rows_agree(plan, mask)
    return Structure(dataclasses.replace(settings, causal=causal, spans=spans), agree)


def _rows_agree(plan: Plan, mask: Tensor) -> bool:
    return mask.dim() < 4 or len(mask) == 1 or bool(plan.has_true_copies(mask.transpose(1, 2), 2))


class _FillCopies(torch.autograd.Function):
    """Gives each copy among the queries of x [B, H, T, D] the result of its original."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: Plan) -> Tensor:
        ctx.plan = plan
        return _summed(x, plan.answering, torch.arange(plan.slots, device=x.device))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        originals, slots = ctx.plan.answering.sort(stable=True)
        return _summed(grad, slots, originals), None


def _summed(x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    """`rows.sum_into` for the slots of x [B, H, T, D], whose layout the result has."""
    result, x = torch.empty_like(x), x.transpose(1, 2)
    if rows.has_kernel(x) and result.stride(3) == 1:
        rows.sum_into(result.transpose(1, 2), x, sources, targets)
    else:
        wide = x.flatten(0, 1).float()
        result.transpose(1, 2).copy_(
            torch.zeros_like(wide).index_add(0, targets, wide[sources]).view(x.shape)
        )
    return result


def by_our_kernel(call: Call, plan: Plan, settings: flash.Settings) -> Tensor:
    q, k, v = call[:3]
    if call.p:
        empty = q.new_empty((*q.shape[:3], k.shape[2]), dtype=torch.float32)
        positions, (top, bottom) = (
            torch.arange(q.shape[2], device="cpu"),
            _span(plan.computed).t()[:, :, None, None],
        )
        is_read = ((top <= positions) & (positions < bottom)).expand(q.shape[:3]).flatten()
        wanted = masks.Rows(is_read.nonzero().flatten(), len(is_read), k.shape[2], are_packed=False)
        noise = masks.dropout_factors(empty, call.p, torch.default_generator, wanted)
        settings = dataclasses.replace(settings, noise=noise)
        q, k, v = map(copy_on_write, (q, k, v))  # torch keeps copies, so the caller may write to these
    result = flash.attend(settings, q, k, v)
    return _FillCopies.apply(result, plan) if plan.copy_count else result


class Groups(NamedTuple):
    """Sequences in order of length, for self-attention in which kept queries see only their own span."""

    order: Tensor
    inverse: Tensor
    #: For each group: its number of sequences, and the first and the end of their positions.
    parts: list[tuple[int, int, int]]
    #: On the device: [B, T] for the kept queries, and [B, 1, T] for the keys outside their span.
    kept: Tensor
    outside: Tensor


def groups(plan: Plan, causal: bool, device: torch.device) -> Groups | None:
    spans, (batch, length) = _span(plan.keep), plan.keep.shape
    if causal:  # the flag aligns the first query with the first key
        spans[:, 0] = 0
    order, parts = (spans[:, 1] - spans[:, 0]).argsort(stable=True), []
    for members in order.chunk(_GROUPS):
        start, end = int(spans[members, 0].min()), int(spans[members, 1].max())
        parts.append((len(members), start, max(end, start + 1)))
    if sum(size * (end - start) ** 2 for size, start, end in parts) > _MOST_SCORES * batch * length**2:
        return None
    positions = torch.arange(length, device="cpu")
    outside = (positions < spans[:, :1]) | (positions >= spans[:, 1:])
    moved = [t.to(device, non_blocking=True) for t in (order, order.argsort(), plan.keep, outside)]
    return Groups(moved[0], moved[1], parts, moved[2], moved[3][:, None])


def hides_the_rest(mask: Tensor, found: Groups) -> Tensor:
    """Whether no kept query attends to a key outside its span."""
    strays = _any(_visible(mask) & found.outside, 2)
    return ~((strays | _is_blind(mask) if mask.is_floating_point() else strays) & found.kept).any()


def in_groups(stock: Callable[..., Tensor], call: Call, found: Groups) -> Tensor:
    """Through torch's kernels, on any device."""
    (batch, _, length, _), sizes = call.q.shape, [size for size, _, _ in found.parts]
    keywords = {"scale": call.scale} | ({"enable_gqa": True} if call.enable_gqa else {})
    parts = [t.transpose(1, 2).index_select(0, found.order).split(sizes) for t in call[:3]]
    mask = None if call.mask is None else call.mask[(None,) * (4 - call.mask.dim())].expand(batch, -1, -1, -1)
    results = []
    for (_, start, end), members, *inputs in zip(found.parts, found.order.split(sizes), *parts, strict=True):
        span = slice(start, end)
        part = None if mask is None else mask[:, :, span if mask.shape[2] > 1 else slice(1), span][members]
        result = stock(*(t[:, span].transpose(1, 2) for t in inputs), part, 0.0, call.causal, **keywords)
        results.append(nn.functional.pad(result.transpose(1, 2), (0, 0, 0, 0, start, length - end)))
    joined = torch.cat(results).index_select(0, found.inverse).transpose(1, 2)
    return (
        joined.contiguous() if _is_contiguous_in_stock(call, functools.partial(stock, **keywords)) else joined
    )


def _is_contiguous_in_stock(call: Call, stock: Callable[..., Tensor]) -> bool:
    """Models call `.view` on the result, whose layout depends on torch's kernel and on the query's."""
    q, k, v = (t.detach()[:1, :, :2] for t in call[:3])
    if layout.memory_order(call.q, fixed=1):
        return False
    mask = None if call.mask is None else call.mask.new_ones((2, 2))
    return stock(q.contiguous(), k, v, mask, 0.0, call.causal).is_contiguous()
