"""An output layer and its cross-entropy, a few rows at a time, so that the logits never exist whole."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hyperacc.hardware.backends import autocast_dtype
from hyperacc.ops.core.operator import Operator
from hyperacc.ops.transformer.cross_entropy import check, cross_entropy, normalize
from hyperacc.ops.transformer.linear_cross_entropy.chunks import rows_at_a_time

__all__ = ["linear_cross_entropy"]

_operator = Operator(
    "linear_cross_entropy",
    __name__,
    "Tensor x, Tensor weight, Tensor? bias, Tensor target, int ignore_index, float smoothing, bool own_gemm, "
    "bool[] wanted",
    stash=3,
)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    num_items_in_batch: Tensor | int | None = None,
    recompute: bool = False,
    own_gemm: bool = True,
) -> Tensor:
    """`cross_entropy(F.linear(x, weight, bias), target, ...)` for x [..., D] and weight [classes, D].

    A mean or sum computes its gradients on the way, so it needs no more products than the unfused form.
    With `recompute`, and for `reduction="none"`, backward computes the logits again instead: a third more
    arithmetic, and no gradient of the weight's size is held in between. With `own_gemm=False` every
    matrix product is torch's, even on a CPU where ours is faster.
    """
    if (
        weight.dim() != 2
        or x.shape[-1:] != weight.shape[1:]
        or (bias is not None and bias.shape != weight.shape[:1])
    ):
        got = ", ".join(str(list(t.shape)) for t in (x, weight, bias) if t is not None)
        raise ValueError(f"expected x [..., D], weight [classes, D] and bias [classes], got {got}")
    check(x.shape[:-1], target, reduction, label_smoothing)
    if (dtype := autocast_dtype(x)) and x.dtype != torch.float64:
        x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    if not x.is_floating_point() or any(t is not None and t.dtype != x.dtype for t in (weight, bias)):
        raise ValueError(
            f"x, weight and bias must have one floating-point dtype, got {x.dtype} and {weight.dtype}"
        )
    rows, labels = x.reshape(target.numel(), x.shape[-1]), target.flatten()
    if reduction != "none":
        now = torch.is_grad_enabled() and not recompute
        wanted = [now and t is not None and t.requires_grad for t in (x, weight, bias)]
        total = _operator(rows, weight, bias, labels, ignore_index, float(label_smoothing), own_gemm, wanted)
        return normalize(total, target, ignore_index, reduction, num_items_in_batch)

    def losses(part: Tensor, wanted: Tensor) -> Tensor:
        logits = torch.nn.functional.linear(part, weight, bias)
        return cross_entropy(
            logits, wanted, ignore_index=ignore_index, reduction="none", label_smoothing=label_smoothing
        )

    step = rows_at_a_time(rows, weight)
    parts = zip(rows.split(step), labels.split(step), strict=True)
    return torch.cat([checkpoint(losses, *part, use_reentrant=False) for part in parts]).view(target.shape)
