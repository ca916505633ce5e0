"""Binds csrc/layers/attention.cpp, which never holds more than a tile of the scores."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc.compat.torch.modes import is_batched
from hyperacc.compat.torch.tensors import read_address
from hyperacc.hardware import native

_kernel = native.Kernel("ha_attention")
_MAX_HEAD_DIM = 256
#: With fewer scores, a call's Python costs more than the kernel saves.
MIN_SCORES = 1 << 14


@dataclass(frozen=True)
class Settings:
    causal: bool
    scale: float
    #: Added to the scores, and dropout's factors. Both are float32, with the shape of the scores.
    bias: Tensor | None = None
    noise: Tensor | None = None
    #: For sequences that lie end to end in a batch of one: contiguous int64 [examples, 6], with the first
    #: position of an example's queries, their end and their first row, and then the same for its keys. The
    #: spans must cover all rows, and each query must see a key. `bias` and `noise` keep the padded shape.
    spans: Tensor | None = None


def serves(dtype: torch.dtype, head_dim: int) -> bool:
    return dtype in native.DTYPES and head_dim <= _MAX_HEAD_DIM and native.available()


def fits(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """The kernel trusts its sizes. Whatever is refused here, torch computes or raises for."""
    for t in (q, k, v):
        if not t.is_cpu or t.dim() != 4 or t.stride(3) != 1 or t.dtype != q.dtype or not t.numel():
            return False
    (batch, heads, queries, head_dim), keys = q.shape, k.shape[2]
    if k.shape != v.shape or (len(k), k.shape[3]) != (batch, head_dim) or heads % k.shape[1]:
        return False
    if not serves(q.dtype, head_dim) or batch * heads * queries * keys < MIN_SCORES:
        return False
    if mask is None:
        return True
    sizes = zip(reversed(mask.shape), (keys, queries, heads, batch), strict=False)
    broadcasts = 2 <= mask.dim() <= 4 and all(size in (1, full) for size, full in sizes)
    return broadcasts and mask.is_cpu and mask.dtype in (torch.bool, torch.float32, q.dtype)


def are_finite(*tensors: Tensor) -> bool:
    """How far NaN spreads depends on the size of a tile, so where this fails the original must decide."""
    return all(math.isfinite(t.sum(dtype=torch.float32)) for t in tensors)


@functools.cache
def _hidden_rows_give_zeros() -> bool:
    q = torch.ones(1, 1, 1, 1, dtype=torch.float64, device="cpu")
    return not nn.functional.scaled_dot_product_attention(q, q, q, q < 0).isnan()


def torch_gives_nan(mask: Tensor | None) -> bool:
    """For a query that may attend to nothing, torch 2.4 gives NaN. The kernel and later releases give 0."""
    if mask is None or _hidden_rows_give_zeros():
        return False
    hidden = ~mask if mask.dtype == torch.bool else mask.isneginf()
    return bool(hidden.all(-1).any())


def settings_for(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Settings:
    scale = q.shape[3] ** -0.5 if scale is None else scale
    return Settings(causal, scale, None if mask is None else bias_of(mask, (*q.shape[:3], k.shape[2])))


def bias_of(mask: Tensor, scores: tuple[int, ...]) -> Tensor:
    if mask.dtype == torch.bool:
        mask = mask.new_full(mask.shape, -torch.inf, dtype=torch.float32).masked_fill_(mask, 0)
    bias = mask.float().expand(scores)
    return bias if bias.stride(3) == 1 else bias.contiguous()


def _array(tensor: Tensor | None) -> tuple[int, ...]:
    """The kernel's `Array`. An address for reading will do, as it writes only to newly made tensors."""
    return (0, 0, 0, 0) if tensor is None else (read_address(tensor), *tensor.stride()[:3])


def _run(settings: Settings, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor | None, backward: bool) -> None:
    """The tensors are those of the kernel's `Problem`, in float32."""
    batch, heads, queries, head_dim = q.shape
    batch = batch if settings.spans is None else len(settings.spans)
    sizes = batch, heads, heads // k.shape[1], queries, k.shape[2], head_dim, settings.causal
    tensors = q, k, v, settings.bias, settings.noise, *rest
    spans = 0 if settings.spans is None else settings.spans.data_ptr()
    problem = native.struct(*sizes, spans, *(field for t in tensors for field in _array(t)))
    _kernel(problem, settings.scale, backward)


@functools.cache
def _output_follows_query() -> bool:
    """Older releases always put the heads innermost. Models call `.view` on the result."""
    q = torch.ones(1, 2, 2, 2, dtype=torch.float64, device="cpu")  # which no route of ours serves
    return nn.functional.scaled_dot_product_attention(q, q, q).is_contiguous()


def _heads_innermost(like: Tensor, heads: int) -> Tensor:
    return like.new_empty((len(like), like.shape[2], heads, like.shape[3])).transpose(1, 2)


def forward(settings: Settings, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The output, laid out as torch's, and each row's maximum and sum of exponentials."""
    wide = q.float()
    out = torch.empty_like(wide) if settings.noise is None else wide.new_empty(q.shape)
    if settings.noise is None and not (out.stride(3) == 1 and _output_follows_query()):
        out = _heads_innermost(wide, q.shape[1])
    stats = wide.new_empty((*q.shape[:3], 2))
    _run(settings, wide, k.float(), v.float(), out, stats, None, None, None, None, backward=False)
    return out.to(q.dtype), stats


def backward(
    settings: Settings, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, stats: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = q.float(), k.float(), v.float()
    out, grad = ((t if t.stride(3) == 1 else t.contiguous()).float() for t in (out, grad))
    dq, dk, dv = (_heads_innermost(t, q.shape[1]) for t in inputs)
    _run(settings, *inputs, out, stats, grad, dq, dk, dv, backward=True)
    if k.shape[1] != q.shape[1]:
        dk, dv = (t.transpose(1, 2).unflatten(2, (k.shape[1], -1)).sum(3).transpose(1, 2) for t in (dk, dv))
    return dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype)


def reference(settings: Settings, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """As torch computes it from plain operators."""
    if settings.spans is not None:
        examples = enumerate(settings.spans.tolist())
        return torch.cat([_reference_for_span(settings, q, k, v, b, span) for b, span in examples], 2)
    k, v = (t.float().repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = q.float() @ k.mT * settings.scale
    if settings.bias is not None:
        scores = scores + settings.bias
    if settings.causal:
        scores = scores + scores.new_full(scores.shape[2:], -torch.inf).triu(1)
    blind = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    return ((weights if settings.noise is None else weights * settings.noise) @ v).to(q.dtype)


def _reference_for_span(
    settings: Settings, q: Tensor, k: Tensor, v: Tensor, b: int, span: list[int]
) -> Tensor:
    top, bottom, first_query, left, right, first_key = span
    bias, noise = (
        None if t is None else t[b : b + 1, :, top:bottom, left:right]
        for t in (settings.bias, settings.noise)
    )
    if settings.causal:
        hidden = q.new_full((bottom - top, right - left), -torch.inf, dtype=torch.float32).triu(
            1 + top - left
        )
        bias = hidden if bias is None else bias + hidden
    k, v = (t.narrow(2, first_key, right - left) for t in (k, v))
    return reference(
        Settings(False, settings.scale, bias, noise), q.narrow(2, first_query, bottom - top), k, v
    )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Settings, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, stats = forward(settings, q, k, v)
        ctx.settings = replace(settings, bias=None, noise=None)
        ctx.save_for_backward(q, k, v, settings.bias, settings.noise, out, stats)
        # With dropout, torch does not keep its result, which may then be changed in place.
        return out if settings.noise is None else out.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, bias, noise, out, stats = ctx.saved_tensors
        settings, again = replace(ctx.settings, bias=bias, noise=noise), torch.is_grad_enabled()
        if not (again or is_batched(grad)):
            return None, *backward(settings, grad, q, k, v, out, stats)
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            # Views, because one tensor may serve in several places.
            q, k, v = (t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in (q, k, v))
            result = reference(settings, q, k, v)
            return None, *torch.autograd.grad(result, (q, k, v), grad, create_graph=again)


def attend(settings: Settings, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """`forward`, with a gradient."""
    return _Attention.apply(settings, q, k, v)
