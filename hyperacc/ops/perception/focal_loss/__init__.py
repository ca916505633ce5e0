"""The softmax and sigmoid focal losses."""

from __future__ import annotations

import torch
from torch import Tensor

from hyperacc.ops.core.operator import Operator
from hyperacc.ops.transformer.cross_entropy import REDUCTIONS

__all__ = ["sigmoid_focal_loss", "softmax_focal_loss"]

#: The losses, at least float32: [N] with `softmax`, and otherwise [N, C]. For the sigmoid form the target may
#: also be probabilities [N, C], and a negative alpha means no balancing.
operator = Operator(
    "focal_loss",
    __name__,
    "Tensor logits, Tensor target, Tensor? weight, float gamma, float alpha, bool softmax",
)


def check(logits: Tensor, target: Tensor, gamma: float, weight: Tensor | None, reduction: str) -> None:
    if logits.dim() != 2 or not logits.shape[1] or not logits.is_floating_point():
        raise ValueError(f"input must be floating-point [N, C], got {logits.dtype}{list(logits.shape)}")
    if target.dtype != torch.int64 or target.shape != logits.shape[:1]:
        raise ValueError(
            f"target must be int64 of shape [{len(logits)}], got {target.dtype}{list(target.shape)}"
        )
    if weight is not None and weight.shape != logits.shape[1:]:
        raise ValueError(f"weight must have shape [{logits.shape[1]}], got {list(weight.shape)}")
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {REDUCTIONS}, got {reduction!r}")
    if not gamma >= 0:
        raise ValueError(f"gamma must not be negative, got {gamma}")


def reduced(losses: Tensor, reduction: str) -> Tensor:
    """The mean is over rows, and is zero where there are none."""
    return (
        losses if reduction == "none" else losses.sum() / (max(1, len(losses)) if reduction == "mean" else 1)
    )


def _loss(
    softmax: bool,
    logits: Tensor,
    target: Tensor,
    gamma: float,
    alpha: float,
    weight: Tensor | None,
    reduction: str,
) -> Tensor:
    check(logits, target, gamma, weight, reduction)
    weight = None if weight is None else weight.detach().to(torch.promote_types(logits.dtype, torch.float32))
    losses = operator(logits, target, weight, float(gamma), float(alpha), softmax)
    return reduced(losses, reduction).to(logits.dtype)


def softmax_focal_loss(
    input: Tensor,
    target: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`-alpha * weight[t] * (1 - p)^gamma * log(p)` with `p = softmax(input)[t]`, for [N, C] and classes [N].

    "mean" divides by N. A negative class gives zero. One from C on raises IndexError on CPU, and gives NaN on
    a GPU.
    """
    return _loss(True, input, target, gamma, alpha, weight, reduction)


def sigmoid_focal_loss(
    input: Tensor,
    target: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The binary focal loss of each of input [N, C] against classes t [N], each row scaled by `weight[t]`.

    "mean" divides by N. Class C or a negative one is background, with weight 1. One above C raises IndexError
    on CPU, and gives NaN on a GPU.
    """
    return _loss(False, input, target, gamma, alpha, weight, reduction)
