"""The products of a float32 Linear layer on CPU, without autograd.

They are those of a 1x1 convolution in which each row is an image of one pixel.
"""

from __future__ import annotations

import functools
import timeit
from typing import Any

import torch
from torch import Tensor

from hyperacc.ops import native
from hyperacc.ops.routes.direct import Direct


def _pixels(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1, tensor.shape[-1], 1, 1)


def _route(weight: Tensor) -> Direct:
    return Direct((1, 1), (0, 0), 1, (*weight.shape, 1, 1))


def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = x.new_empty((*x.shape[:-1], len(weight)))
    _route(weight).forward(_pixels(x), weight, _pixels(y))
    return y if bias is None else y.add_(bias)


def backward(grad: Tensor, x: Tensor, weight: Tensor, needs_x: bool, needs_weight: bool) -> tuple[Any, Any]:
    dx, dweight = _route(weight).backward(_pixels(grad), _pixels(x), _pixels(weight), needs_x, needs_weight)
    return dx.view(x.shape) if needs_x else None, dweight.view(weight.shape) if needs_weight else None


def add_weight_grad(grad: Tensor, x: Tensor, total: Tensor) -> None:
    """`total` is contiguous."""
    _route(total).add_weight_grad(_pixels(grad), _pixels(x), total)


@functools.cache
def _wins() -> bool:
    x, weight = (torch.ones(rows, 512, dtype=torch.float32, device="cpu") for rows in (256, 2048))
    with torch.autocast("cpu", enabled=False):
        ours, theirs = (
            min(timeit.repeat(functools.partial(f, x, weight, None), number=1))
            for f in (forward, torch.nn.functional.linear)
        )
    return ours < 0.9 * theirs


def is_ahead_of_torch(x: Tensor) -> bool:
    """For callers that no guard times."""
    eligible = x.device.type == "cpu" and x.dtype == torch.float32 and x.numel() > 0 and native.is_tuned()
    return eligible and not torch.are_deterministic_algorithms_enabled() and _wins()
