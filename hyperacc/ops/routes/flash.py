"""Binds csrc/attention.cpp, which never holds more than a tile of the scores."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc import compat
from hyperacc.ops import native, probe
from hyperacc.ops.operator import autocast_dtype
from hyperacc.ops.routes import bernoulli

_kernel = native.Kernel("ha_attention", "pfi")
_WIDEST = 256


@dataclass(frozen=True)
class Settings:
    p: float
    causal: bool
    scale: float


def _described(tensor: Tensor | None) -> tuple[int, ...]:
    return (0, 0, 0, 0) if tensor is None else (tensor.data_ptr(), *tensor.stride()[:3])


def _run(settings: Settings, q: Tensor, k: Tensor, *others: Tensor | None) -> None:
    """The tensors are those of `Problem`, in float32. The forward pass has none after `stats`."""
    batch, heads, queries, width = q.shape
    sizes = batch, heads, heads // k.shape[1], queries, k.shape[2], width, settings.causal
    arrays = [
        field for tensor in (q, k, *others, *[None] * (9 - len(others))) for field in _described(tensor)
    ]
    _kernel(native.struct(*sizes, *arrays), settings.scale, len(others) > 5)


def _plain(
    settings: Settings, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, noise: Tensor | None
) -> Tensor:
    """The same in differentiable operations."""
    k, v = (t.float().repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = q.float() @ k.mT * settings.scale
    if settings.causal:
        bias = scores.new_full(scores.shape[2:], -math.inf).triu(1)
    scores = scores if bias is None else scores + bias
    blind = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    return ((weights if noise is None else weights * noise) @ v).to(q.dtype)


@functools.cache
def _output_follows_query() -> bool:
    """Older releases always put the heads innermost. Models call `.view` on the result."""
    with probe.aside():
        q = torch.ones(1, 2, 2, 2, dtype=torch.float32, device="cpu")
        return nn.functional.scaled_dot_product_attention(q, q, q).is_contiguous()


def _output_like(q: Tensor, drops: bool) -> Tensor:
    out = q.new_empty(q.shape) if drops else torch.empty_like(q)
    if out.stride(3) == 1 and (drops or _output_follows_query()):
        return out
    return q.new_empty(q.transpose(1, 2).shape).transpose(1, 2)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, settings: Settings, q: Tensor, k: Tensor, v: Tensor, bias: Any, noise: Any
    ) -> Tensor:
        wide = q.float()
        out, stats = _output_like(wide, noise is not None), wide.new_empty((*q.shape[:3], 2))
        _run(settings, wide, k.float(), v.float(), bias, noise, out, stats)
        ctx.settings, out = settings, out.to(q.dtype).detach()
        # With dropout, torch's result may be changed in place.
        ctx.save_for_backward(q, k, v, bias, noise, out if noise is None else out.clone(), stats)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, bias, noise, out, stats = ctx.saved_tensors
        if (again := torch.is_grad_enabled()) or compat.is_batched(grad):
            with torch.enable_grad(), torch.autocast("cpu", enabled=False):
                # Views, because one tensor may serve in several places.
                inputs = [t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in (q, k, v)]
                result = _plain(ctx.settings, inputs[0], inputs[1], inputs[2], bias, noise)
                return None, *torch.autograd.grad(result, inputs, grad, create_graph=again), None, None
        wide, grad = q.float(), (grad if grad.stride(3) == 1 else grad.contiguous()).float()
        dq = _output_like(wide, False)
        dk, dv = (wide.new_empty((len(k), k.shape[2], q.shape[1], k.shape[3])).transpose(1, 2) for _ in "kv")
        _run(ctx.settings, wide, k.float(), v.float(), bias, noise, out.float(), stats, grad, dq, dk, dv)
        if k.shape[1] != q.shape[1]:
            dk, dv = (t.unflatten(1, (k.shape[1], -1)).sum(2) for t in (dk, dv))
        return None, dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype), None, None


def fits(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grouped: bool) -> bool:
    """The kernel trusts its sizes. Whatever is refused here, torch computes or raises for."""
    if any(t is None or t.dim() != 4 or t.stride(3) != 1 or t.dtype not in native.DTYPES for t in (q, k, v)):
        return False
    (batch, heads, queries, width), keys = q.shape, k.shape[2]
    if k.shape != v.shape or (len(k), k.shape[3]) != (batch, width) or width > _WIDEST:
        return False
    if heads % k.shape[1] if grouped else heads != k.shape[1]:
        return False
    if not (q.dtype == k.dtype == v.dtype or autocast_dtype(q)):
        return False
    return mask is None or (
        mask.dtype in (torch.bool, torch.float32, q.dtype)
        and not mask.requires_grad
        and 2 <= mask.dim() <= 4
        and all(
            n in (1, full) for n, full in zip(mask.shape[::-1], (keys, queries, heads, batch), strict=False)
        )
    )


def attention(settings: Settings, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """For tensors that `fits` accepts."""
    if dtype := autocast_dtype(q):
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
        mask = mask.to(dtype) if mask is not None and mask.is_floating_point() else mask
    scores, bias, noise = (*q.shape[:3], k.shape[2]), None, None
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = q.new_full(mask.shape, -math.inf, dtype=torch.float32).masked_fill_(mask, 0)
        bias = mask.float().expand(scores)
        bias = bias if bias.stride(3) == 1 else bias.contiguous()
    if settings.p:
        noise = bernoulli.fill(q.new_empty(scores, dtype=torch.float32), settings.p)
    return _Attention.apply(settings, q, k, v, bias, noise)
