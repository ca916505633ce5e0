"""torch's variable-length attention, which is still a prototype."""

import functools
import importlib
import inspect
from typing import Any

from torch import Tensor

_varlen_attn: Any = None


@functools.cache
def has_varlen() -> bool:
    """Its first release had no scale, window or grouped keys."""
    global _varlen_attn
    try:
        _varlen_attn = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    except ImportError:
        return False
    return {"scale", "window_size", "enable_gqa"} <= inspect.signature(_varlen_attn).parameters.keys()


def varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: tuple[Tensor, Tensor],
    longest: int,
    scale: float | None,
    window: Any,
) -> Tensor:
    """Attention within each sequence of [rows, heads, width], by the offsets of its queries and its keys.

    Where a sequence has fewer queries than keys, the window takes them for its last positions.
    """
    sizes, is_grouped = (*offsets, longest, longest), q.shape[1] != k.shape[1]
    return _varlen_attn(q, k, v, *sizes, scale=scale, window_size=window, enable_gqa=is_grouped)
