"""Cross-entropy that keeps only two numbers a row for backward, beside the logits."""

from __future__ import annotations

import torch
from torch import Tensor

from hyperacc.ops.core.operator import Operator

__all__ = ["cross_entropy"]

REDUCTIONS = ("mean", "sum", "none")

_operator = Operator(
    "cross_entropy", __name__, "Tensor logits, Tensor target, int ignore_index, float smoothing", stash=1
)


def check(rows: torch.Size, target: Tensor, reduction: str, label_smoothing: float) -> None:
    if target.dtype != torch.int64 or target.shape != rows:
        raise ValueError(
            f"target must be int64 of shape {list(rows)}, got {target.dtype}{list(target.shape)}"
        )
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {REDUCTIONS}, got {reduction!r}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {label_smoothing}")


def normalize(
    total: Tensor, target: Tensor, ignore_index: int, reduction: str, items: Tensor | int | None
) -> Tensor:
    if items is not None:
        return total / (items.to(total.device) if isinstance(items, Tensor) else items)
    if reduction == "sum":
        return total
    # With every target ignored the mean is NaN and the gradients are zero, as in torch.
    count = (target != ignore_index).sum()
    return total / count.clamp(min=1) + torch.where(count > 0, 0.0, torch.nan)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    num_items_in_batch: Tensor | int | None = None,
) -> Tensor:
    """`F.cross_entropy` for logits [..., classes] and class indices [...]. The loss is at least float32.

    With `num_items_in_batch`, a mean or sum is the sum divided by that number, as in transformers.
    A target out of range raises IndexError on CPU, and gives NaN on a GPU.
    """
    if not logits.is_floating_point() or logits.dim() == 0:
        raise ValueError(
            f"logits must be floating-point with a class axis, got {logits.dtype}{list(logits.shape)}"
        )
    check(logits.shape[:-1], target, reduction, label_smoothing)
    rows = logits.reshape(target.numel(), logits.shape[-1])
    losses = _operator(rows, target.flatten(), ignore_index, float(label_smoothing))
    if reduction == "none":
        return losses.view(target.shape)
    return normalize(losses.sum(), target, ignore_index, reduction, num_items_in_batch)
