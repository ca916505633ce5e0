"""Root-mean-square normalisation."""

from __future__ import annotations

from torch import Tensor

from hyperacc.ops.core import layout
from hyperacc.ops.core.operator import Operator
from hyperacc.ops.transformer.rmsnorm.reference import CASTS

__all__ = ["rms_norm"]

_operator = Operator(
    "rms_norm", __name__, "Tensor x, Tensor? weight, float eps, float offset, str cast", stash=1
)


def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, offset: float = 0.0, cast: str = "output"
) -> Tensor:
    """`(offset + weight) * n`, where `n = x / sqrt(mean(x**2) + eps)` over the last axis, in float32.

    `offset` is 1 for Gemma. `cast` says where 16-bit values are rounded:

    - "output": once, at the end, to the dtype of `x` (torch.nn.RMSNorm, Olmo2, Gemma).
    - "input": `n` is rounded to the dtype of `x`, and a wider weight widens the result (Llama).
    - "weight": `n` is rounded to the weight's dtype, which the result has (T5).
    """
    if not x.is_floating_point() or x.dim() == 0:
        raise ValueError(f"x must be floating-point with at least one axis, got {x.dtype}{list(x.shape)}")
    if weight is not None and (weight.shape != x.shape[-1:] or not weight.is_floating_point()):
        got = f"{weight.dtype}{list(weight.shape)}"
        raise ValueError(f"weight must be floating-point of shape [{x.shape[-1]}], got {got}")
    if cast not in CASTS:
        raise ValueError(f"cast must be one of {CASTS}, got {cast!r}")
    return layout.rowwise(lambda rows: _operator(rows, weight, float(eps), float(offset), cast), x)
