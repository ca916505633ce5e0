"""`F.scaled_dot_product_attention` by our own kernel, with torch's own dropout masks.

torch's CPU kernel multiplies through MKL, and with dropout it builds every score several times over.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hyperacc.ops import inspection, native
from hyperacc.ops.operator import CPU, autocast_dtype, is_plain
from hyperacc.ops.replacement import Gate, Replacement, Site
from hyperacc.ops.routes import bernoulli, flash
from hyperacc.ops.routes.scope import Scope

#: With fewer scores, a call's Python costs more than the route saves.
_SMALLEST = 1 << 14
_CALLERS = {"scaled_dot_product_attention", "multi_head_attention_forward", "ALL_ATTENTION_FUNCTIONS"}


@dataclass(frozen=True)
class _Route(Replacement):
    """Its owner is the `Settings`, and its tensors are q, k, v and a mask or None."""

    slowest = 0.95
    constant = (3,)

    drops: bool
    causal: bool

    def original(self, owner: Any, *tensors: Any) -> Any:
        grouped = {"enable_gqa": True} if tensors[0].shape[1] != tensors[1].shape[1] else {}
        return _scope.stock(*tensors, owner.p, owner.causal, scale=owner.scale, **grouped)

    def fused(self, owner: Any, *tensors: Any) -> Any:
        return flash.attention(owner, *tensors)

    def form(self, *tensors: Any) -> Hashable:
        q, k, _, mask = tensors
        sizes = q.shape[3], q.shape[1] // k.shape[1], k.shape[2].bit_length()
        return q.dtype, sizes, None if mask is None else mask.dtype

    def backend(self, *tensors: Any) -> str | None:
        return CPU if native.available() and tensors[0].device.type == "cpu" else None

    def is_always_timed(self, *tensors: Any) -> bool:
        return (autocast_dtype(tensors[0]) or tensors[0].dtype) != torch.float32  # torch may have AMX

    def excerpt(self, *tensors: Any) -> Any:
        q, k, v, mask = tensors
        heads, length = 2 * q.shape[1] // k.shape[1], 300
        if mask is not None:
            mask = mask.expand(*q.shape[:3], k.shape[2])[:2, :heads, :length, :length]
            # In a row that hides every key, torch's own result or gradient can be NaN or wrong.
            first = torch.arange(mask.shape[3], device=mask.device) == 0
            mask = mask.masked_fill(first, mask.dtype == torch.bool)
        # Random values, because real ones can be all alike, and the gradients then hold only rounding errors.
        return *map(torch.randn_like, (q[:2, :heads, :length], k[:2, :2, :length], v[:2, :2, :length])), mask

    def expected(self, owner: Any, *tensors: Any) -> Any:
        return None if self.drops else super().expected(owner, *tensors)

    def check(self, owner: Any, *tensors: Any) -> Any:
        return bernoulli.with_equal_draws(*super().check(owner, *tensors))


def _bound(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: Any = False,
) -> tuple[Any, ...] | None:
    tensors = query, key, value, attn_mask
    numbers = isinstance(dropout_p, int | float) and isinstance(scale, int | float | None)
    if not (numbers and isinstance(is_causal, bool) and 0 <= dropout_p < 1 and is_plain(tensors)):
        return None
    if (is_causal and attn_mask is not None) or not flash.fits(*tensors, enable_gqa is True):
        return None
    if query.shape[:3].numel() * key.shape[2] < _SMALLEST:
        return None
    return flash.Settings(dropout_p, is_causal, query.shape[3] ** -0.5 if scale is None else scale), *tensors


def _intercept(gate: Gate, *args: Any, **kwargs: Any) -> Any:
    try:
        call = _bound(*args, **kwargs)
    except TypeError:
        return None
    # The flag also serves the CPU. It is off where the program has chosen another backend.
    if call is None or not torch.backends.cuda.flash_sdp_enabled():
        gate.leave_alone("calls that are small, or of a form without a kernel, stay with torch")
        return None
    return gate.of(_Route(call[0].p > 0, call[0].causal))(*call)


_scope = Scope("attention", "scaled_dot_product_attention", _intercept)


def find(model: nn.Module) -> Iterator[Site]:
    for module in model.modules():
        # A part that the module itself checkpoints would be recomputed outside its `forward`, by torch.
        if inspection.names_used(module) & _CALLERS and not any(
            inspection.mentions(part, "checkpoint") for part in module.modules()
        ):
            yield _scope.site(module)
