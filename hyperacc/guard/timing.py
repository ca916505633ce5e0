"""Times a replacement against its original, forward plus backward, at full size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hyperacc.hardware import devices, heap
from hyperacc.ops import probe
from hyperacc.ops.replacement import Replacement

_ROUNDS = 7
#: Seconds after which two rounds are enough, and after which one is.
_BUDGET, _LIMIT = 0.3, 3.0


def _leaf(t: Tensor | None, constant: bool) -> Tensor | None:
    if t is None:
        return None
    alias = t.clone() if t.is_inference() else t.detach()
    return alias.requires_grad_(t.is_floating_point() and not constant)


def time_share(replacement: Replacement, owner: Any, tensors: Sequence[Any]) -> float:
    """The replacement's best time over the original's. They take turns, so that noise hits both."""
    device = devices.adapter(tensors[0].device)
    with probe.aside(tensors[0].device):
        inputs = [_leaf(t, i in replacement.constant) for i, t in enumerate(tensors)]

        def seconds(function: Any) -> float:
            def run() -> None:
                probe.evaluate(lambda *t: function(owner, *t), inputs, lambda ys: [*map(torch.ones_like, ys)])

            with heap.releasing_growth():
                return device.seconds(run)

        seconds(replacement.fused)  # builds kernels for this size and maps its memory
        original: list[float] = []
        fused: list[float] = []
        while len(fused) < _ROUNDS and sum(original + fused) < (_BUDGET if len(fused) > 1 else _LIMIT):
            original.append(seconds(replacement.original))
            fused.append(seconds(replacement.fused))
    return min(fused) / max(min(original), 1e-9)
