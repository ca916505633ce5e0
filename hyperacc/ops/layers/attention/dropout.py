"""Attention with dropout, with torch's own masks.

torch has no CPU kernel for it, and builds every score several times over from plain operators. So there is
nothing to replace below autograd, and this is a fusion of `scaled_dot_product_attention` itself.
"""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperacc.compat.torch import dispatcher
from hyperacc.forward_context import context, decided
from hyperacc.guard import Guard, probe
from hyperacc.guard.replacement import Tensors
from hyperacc.guard.sites import OperatorSite
from hyperacc.hardware.backends import is_plain
from hyperacc.ops.layers.attention import flash
from hyperacc.ops.layers.attention.replacement import FlashReplacement
from hyperacc.ops.layers.bernoulli import masks


class Arguments(NamedTuple):
    p: float
    causal: bool
    scale: float | None


def noise_for(scores: tuple[int, ...], p: float) -> Tensor:
    generator = torch.Generator().manual_seed(0) if context.in_probe else torch.default_generator
    return masks.dropout_factors(torch.empty(scores, dtype=torch.float32, device="cpu"), p, generator)


def _settings(call: Arguments, q: Tensor, k: Tensor, mask: Tensor | None) -> flash.Settings:
    noise = noise_for((*q.shape[:3], k.shape[2]), call.p)
    return dataclasses.replace(flash.settings_for(q, k, mask, call.causal, call.scale), noise=noise)


@dataclasses.dataclass(frozen=True)
class WithDropout(FlashReplacement[Arguments]):
    is_repeatable = False

    causal: bool

    def original(self, call: Arguments, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        return flash.reference(_settings(call, q, k, mask), q, k, v)

    def fused(self, call: Arguments, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        return flash.attend(_settings(call, q, k, mask), q, k, v)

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
    # The flag also serves the CPU. It is off where the program has chosen another backend, which it may
    # do for its forward pass alone.
    is_allowed = decided("operators", torch.backends.cuda.flash_sdp_enabled)
    if not (is_allowed and 0 < p < 1 and is_plain((q, k, v, mask))):
        return None
    if not flash.fits(q, k, v, mask) or (mask is not None and (causal or mask.requires_grad)):
        return None
    if q.shape[1] != k.shape[1] and not rest.get("enable_gqa"):
        return None
    if not dispatcher.attention_is_decomposed(q, k, v, mask, p, causal, **rest):
        return None
    if flash.torch_gives_nan(mask):
        return None
    return guard.run(WithDropout(causal), Arguments(p, causal, rest.get("scale")), q, k, v, mask)


SITE = OperatorSite("scaled_dot_product_attention", _intercept)
