"""Binds csrc/layers/attention.cpp, which never holds more than a tile of the scores."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor, nn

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


def fits(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """The kernel trusts its sizes. Whatever is refused here, torch computes or raises for."""
    for t in (q, k, v):
        if not t.is_cpu or t.dim() != 4 or t.stride(3) != 1 or t.dtype != q.dtype or not t.numel():
            return False
    (batch, heads, queries, head_dim), keys = q.shape, k.shape[2]
    if k.shape != v.shape or (len(k), k.shape[3]) != (batch, head_dim) or heads % k.shape[1]:
        return False
    is_served = q.dtype in native.DTYPES and head_dim <= _MAX_HEAD_DIM and native.available()
    if not is_served or batch * heads * queries * keys < MIN_SCORES:
        return False
    if mask is None:
        return True
    sizes = zip(reversed(mask.shape), (keys, queries, heads, batch), strict=False)
    broadcasts = 2 <= mask.dim() <= 4 and all(size in (1, full) for size, full in sizes)
    return broadcasts and mask.is_cpu and mask.dtype in (torch.bool, torch.float32, q.dtype)


def settings_for(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Settings:
    scale = q.shape[3] ** -0.5 if scale is None else scale
    if mask is None:
        return Settings(causal, scale)
    if mask.dtype == torch.bool:
        mask = q.new_full(mask.shape, -torch.inf, dtype=torch.float32).masked_fill_(mask, 0)
    bias = mask.float().expand(*q.shape[:3], k.shape[2])
    return Settings(causal, scale, bias if bias.stride(3) == 1 else bias.contiguous())


def _array(tensor: Tensor | None) -> tuple[int, ...]:
    """The kernel's `Array`. An address for reading will do, as it writes only to newly made tensors."""
    return (0, 0, 0, 0) if tensor is None else (read_address(tensor), *tensor.stride()[:3])


def _run(settings: Settings, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor | None, backward: bool) -> None:
    """The tensors are those of the kernel's `Problem`, in float32."""
    batch, heads, queries, head_dim = q.shape
    sizes = batch, heads, heads // k.shape[1], queries, k.shape[2], head_dim, settings.causal
    tensors = q, k, v, settings.bias, settings.noise, *rest
    problem = native.struct(*sizes, *(field for t in tensors for field in _array(t)))
    _kernel(problem, settings.scale, backward)


@functools.cache
def _output_follows_query() -> bool:
    """Older releases always put the heads innermost. Models call `.view` on the result."""
    q = torch.ones(1, 2, 2, 2, dtype=torch.float32, device="cpu")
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
