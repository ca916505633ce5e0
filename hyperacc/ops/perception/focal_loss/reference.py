"""The focal losses in plain PyTorch."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def _power(base: Tensor, gamma: float) -> Tensor:
    """With a finite gradient at zero, which `pow` lacks for gamma below 1."""
    return base.clamp(min=torch.finfo(base.dtype).tiny) ** gamma


def forward(
    logits: Tensor, target: Tensor, weight: Tensor | None, gamma: float, alpha: float, softmax: bool
) -> Tensor:
    x, classes = logits.to(torch.promote_types(logits.dtype, torch.float32)), logits.shape[1]
    if target.is_floating_point():
        return _binary(x, target.to(x.dtype), gamma, alpha)
    is_class, beyond = (target >= 0) & (target < classes), target >= classes + (not softmax)
    if target.is_cpu and not torch.compiler.is_compiling() and beyond.any():
        raise IndexError(f"focal_loss: class {int(target.max())} is out of range for {classes} classes")
    chosen = target.clamp(0, classes - 1)
    scale = (
        torch.ones_like(x[:, 0]) if weight is None else torch.where(is_class, weight.to(x.dtype)[chosen], 1)
    )
    scale = scale.masked_fill(beyond, torch.nan)
    if not softmax:
        wanted = (target[:, None] == torch.arange(classes, device=x.device)) & is_class[:, None]
        return _binary(x, wanted.to(x.dtype), gamma, alpha) * scale[:, None]
    log_p = x.masked_fill(target[:, None] < 0, 0).log_softmax(1).gather(1, chosen[:, None])[:, 0]
    return (-alpha * scale * _power(-log_p.expm1(), gamma) * log_p).masked_fill(target < 0, 0)


def _binary(x: Tensor, y: Tensor, gamma: float, alpha: float) -> Tensor:
    entropy = -y * F.logsigmoid(x) - (1 - y) * F.logsigmoid(-x)
    losses = entropy * _power((1 - y) * x.sigmoid() + y * (-x).sigmoid(), gamma)
    return losses if alpha < 0 else losses * (alpha * y + (1 - alpha) * (1 - y))


def allocate(
    logits: Tensor, target: Tensor, weight: Tensor | None, gamma: float, alpha: float, softmax: bool
) -> tuple[Tensor]:
    return (logits.new_empty(logits.shape[: 1 if softmax else 2], dtype=torch.float32),)
