"""Attention with dropout, with torch's own masks.

torch has no CPU kernel for it, and builds every score several times over from plain operators. So there is
nothing to replace below autograd, and this is a fusion of `scaled_dot_product_attention` itself.
"""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperacc.compat.torch import dispatcher
from hyperacc.compat.torch.modes import is_batched
from hyperacc.guard import Guard, probe
from hyperacc.guard.replacement import Replacement, Tensors
from hyperacc.guard.sites import OperatorSite
from hyperacc.hardware.backends import is_plain
from hyperacc.hardware.devices import CPU
from hyperacc.ops.layers.attention import flash
from hyperacc.ops.layers.bernoulli import masks


class Arguments(NamedTuple):
    p: float
    causal: bool
    scale: float | None


def _plain(settings: flash.Settings, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """As torch computes it."""
    assert settings.noise is not None
    k, v = (t.float().repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores, bias = q.float() @ k.mT * settings.scale, settings.bias
    if settings.causal:
        bias = scores.new_full(scores.shape[2:], -torch.inf).triu(1)
    scores = scores if bias is None else scores + bias
    blind = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    return ((weights * settings.noise) @ v).to(q.dtype)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: flash.Settings, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, stats = flash.forward(settings, q, k, v)
        ctx.causal, ctx.scale = settings.causal, settings.scale
        ctx.save_for_backward(q, k, v, settings.bias, settings.noise, out, stats)
        return out.clone()  # torch's result may be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, bias, noise, out, stats = ctx.saved_tensors
        settings, again = flash.Settings(ctx.causal, ctx.scale, bias, noise), torch.is_grad_enabled()
        if not (again or is_batched(grad)):
            return None, *flash.backward(settings, grad, q, k, v, out, stats)
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            # Views, because one tensor may serve in several places.
            q, k, v = (t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in (q, k, v))
            return None, *torch.autograd.grad(_plain(settings, q, k, v), (q, k, v), grad, create_graph=again)


def _settings(call: Arguments, q: Tensor, k: Tensor, mask: Tensor | None) -> flash.Settings:
    generator = torch.Generator().manual_seed(0) if probe.is_running() else torch.default_generator
    empty = q.new_empty((*q.shape[:3], k.shape[2]), dtype=torch.float32)
    noise = masks.dropout_factors(empty, call.p, generator)
    return dataclasses.replace(flash.settings_for(q, k, mask, call.causal, call.scale), noise=noise)


@dataclasses.dataclass(frozen=True)
class WithDropout(Replacement[Arguments, Tensor, Tensor, Tensor, Tensor | None]):
    constant = (3,)
    is_repeatable = False

    causal: bool

    def original(self, call: Arguments, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        return _plain(_settings(call, q, k, mask), q, k, v)

    def fused(self, call: Arguments, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        return _Fused.apply(_settings(call, q, k, mask), q, k, v)

    def cache_key(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Hashable:
        return q.dtype, q.shape[3], q.shape[1] // k.shape[1], None if mask is None else mask.dtype

    def backend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> str | None:
        return CPU

    def writable(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[int, ...]:
        return 0, 1, 2, 3  # torch keeps scaled or reshaped copies

    def sample(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensors:
        heads, length = 2 * q.shape[1] // k.shape[1], 300
        if mask is not None:
            mask = mask.expand(*q.shape[:3], k.shape[2])[:2, :heads, :length, :length]
        # Random values, because real ones can be all alike, and the gradients then hold only rounding errors.
        parts = q[:2, :heads, :length], k[:2, :2, :length], v[:2, :2, :length]
        return *probe.random_grads(parts), mask


def _intercept(
    guard: Guard,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    p: float = 0.0,
    causal: bool = False,
    **rest: Any,
) -> Tensor | None:
    # The flag also serves the CPU. It is off where the program has chosen another backend.
    if not (0 < p < 1 and is_plain((q, k, v, mask)) and torch.backends.cuda.flash_sdp_enabled()):
        return None
    if not flash.fits(q, k, v, mask) or (mask is not None and (causal or mask.requires_grad)):
        return None
    if q.shape[1] != k.shape[1] and not rest.get("enable_gqa"):
        return None
    if not dispatcher.attention_is_decomposed(q, k, v, mask, p, causal, **rest):
        return None
    return guard.run(WithDropout(causal), Arguments(p, causal, rest.get("scale")), q, k, v, mask)


SITE = OperatorSite("scaled_dot_product_attention", _intercept)
