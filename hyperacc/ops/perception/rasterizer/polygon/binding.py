"""Fits a backend's `draw` and `pull`, which `native_rasterizer` also calls, to `Operator`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from hyperacc.ops.perception.rasterizer.polygon.reference import HARD_MASK, MASK


def forward(draw: Callable[..., None], outputs: Sequence[Tensor], vertices: Tensor, *settings: Any) -> None:
    image, kept, edges = outputs
    _, _, tau, mode, _ = settings
    draw(vertices.contiguous(), image, edges, tau, mode)
    kept.copy_(image)


def backward(
    pull: Callable[..., Tensor], grad: Tensor, stash: Any, needs: Any, vertices: Tensor, *settings: Any
) -> tuple[Tensor]:
    _, _, tau, mode, upstream = settings
    if mode == HARD_MASK and not upstream:
        return (vertices.new_zeros(vertices.shape),)
    return (pull(*(t.contiguous() for t in (grad, *stash, vertices)), tau, upstream or mode == MASK),)
