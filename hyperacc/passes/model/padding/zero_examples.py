"""Leaves examples whose gradient is zero, such as a masked camera's images, out of attention's backward."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyperacc.compat.torch import modes
from hyperacc.forward_context import context
from hyperacc.passes.base import Pass
from hyperacc.passes.model.padding.zero_rows import ZeroRows, is_finite, live_rows


def _zeros_like(x: Tensor) -> Tensor:
    """With the strides that torch gives these gradients."""
    batch, heads, length, width = x.shape
    return x.new_zeros((batch, length, heads, width)).transpose(1, 2)


class ZeroExamples:
    """Serves the backward of torch's CPU flash attention."""

    def __init__(self, work: Pass, rows: ZeroRows) -> None:
        self._outcome, self._rows = work.outcome, rows
        self._has_served = False

    def __call__(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> object:
        grad, q, k, v, out = args[:5]
        is_backward = modes.graph_task_id() != -1 and not torch.is_grad_enabled()
        if not is_backward or self._outcome.withdrawn or context.in_probe or grad is None:
            return stock(*args, **kwargs)
        if not (grad.shape == out.shape and len(q) == len(k) == len(v)):
            return stock(*args, **kwargs)
        if grad.numel() * k.shape[2] < self._rows.least_multiplies:
            return stock(*args, **kwargs)
        live = live_rows((grad if grad.is_contiguous() else grad.transpose(1, 2)).flatten(1))
        if live is None or not is_finite(out):
            return stock(*args, **kwargs)
        self._has_served = True
        self._rows.count_pass()
        results = tuple(map(_zeros_like, (q, k, v)))
        if len(live):
            mask = kwargs.get("attn_mask")
            if mask is not None and mask.dim() == 4 and len(mask) > 1:
                kwargs = kwargs | {"attn_mask": mask.index_select(0, live)}
            tensors = [t.index_select(0, live) for t in args[:6]]
            for result, part in zip(results, stock(*tensors, *args[6:], **kwargs), strict=True):
                result.index_copy_(0, live, part)
        return results

    def end_step(self) -> bool:
        has_served, self._has_served = self._has_served, False
        return has_served
