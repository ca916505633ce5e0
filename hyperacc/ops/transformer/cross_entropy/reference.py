"""Cross-entropy for each row, in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor


def forward(logits: Tensor, target: Tensor, ignore_index: int, smoothing: float) -> Tensor:
    logs = logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)
    losses = torch.nn.functional.nll_loss(logs, target, ignore_index=ignore_index, reduction="none")
    if not smoothing:
        return losses
    return (1 - smoothing) * losses - smoothing * logs.mean(-1).masked_fill(target == ignore_index, 0)


def allocate(logits: Tensor, target: Tensor, ignore_index: int, smoothing: float) -> tuple[Tensor, Tensor]:
    rows = logits.shape[0]
    return logits.new_empty(rows, dtype=torch.float32), logits.new_empty((rows, 2), dtype=torch.float32)
