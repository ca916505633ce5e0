"""Rotary position embeddings."""

from __future__ import annotations

import torch
from torch import Tensor

from hyperacc.ops.core import layout
from hyperacc.ops.core.operator import Operator
from hyperacc.ops.transformer.rope import reference

__all__ = ["rope"]

_operator = Operator("rope", __name__, "Tensor x, Tensor cos, Tensor sin, bool interleaved", linear=True)


def fits(x: Tensor, table: Tensor) -> bool:
    """True if the table broadcasts against `x` and covers an even number of its channels."""
    if not (x.is_floating_point() and table.is_floating_point() and 0 < table.dim() <= x.dim()):
        return False
    leading = zip(reversed(table.shape[:-1]), reversed(x.shape[:-1]), strict=False)
    return (
        table.shape[-1] % 2 == 0 and table.shape[-1] <= x.shape[-1] and all(a in (1, b) for a, b in leading)
    )


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, *, keep_layout: bool = True) -> Tensor:
    """One tensor, in its own dtype. The tables must fit it."""
    if (
        x.dim() > 4
        or not cos.shape[-1]
        or (torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad))
    ):
        return reference.forward(x, cos, sin, interleaved)
    missing = (None,) * (x.dim() - cos.dim())
    order = layout.memory_order(x, fixed=1) if keep_layout else None
    return layout.in_order(lambda *t: _operator(*t, interleaved), order, x, cos[missing], sin[missing])


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    unsqueeze_dim: int | None = 1,
    *,
    interleaved: bool = False,
    keep_dtype: bool = False,
) -> tuple[Tensor, Tensor]:
    """`x * cos + rot(x) * sin` for q and k, where rot maps each pair of channels (a, b) to (-b, a).

    q is [B, H, T, D], and k may have fewer heads. The tables are [B or 1, T, R], and gain an axis at
    `unsqueeze_dim` (-2 for the vision form, None for none). Only the first R channels turn. A pair is
    (i, i + R/2), or two neighbours if `interleaved`. Wider tables widen the result unless `keep_dtype`.
    """
    if unsqueeze_dim is not None:
        cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    if cos.shape != sin.shape or not (fits(q, cos) and fits(k, sin)):
        shapes = ", ".join(
            f"{name} {list(t.shape)}" for name, t in (("q", q), ("k", k), ("cos", cos), ("sin", sin))
        )
        raise ValueError(
            "cos and sin must be floating-point, broadcast against q and k, and cover an even number of "
            f"their channels; after unsqueezing got {shapes}"
        )
    q, k = (x if keep_dtype else x.to(torch.promote_types(x.dtype, cos.dtype)) for x in (q, k))
    return rotate(q, cos, sin, interleaved), rotate(k, cos, sin, interleaved)
