"""Binds csrc/perception/polygon.cpp."""

from __future__ import annotations

import torch
from torch import Tensor

from hyperacc.hardware.native import Kernel
from hyperacc.ops.core.types import Grads, Needs, Tensors
from hyperacc.ops.perception.rasterizer.polygon.reference import HARD_MASK, MASK

_forward = Kernel("ha_polygon_forward")
_backward = Kernel("ha_polygon_backward")

_BAND_ROWS = 32


def forward(
    outputs: Tensors, vertices: Tensor, width: int, height: int, tau: float, mode: int, _: bool
) -> None:
    image, kept, edges = outputs
    _forward(vertices.contiguous(), image, edges, *vertices.shape[:2], width, height, tau, mode)
    kept.copy_(image)


def backward(grad: Tensor, stash: Tensors, needs: Needs, vertices: Tensor, *settings: float) -> Grads:
    _, _, tau, mode, upstream = settings
    if mode == HARD_MASK and not upstream:
        return (vertices.new_zeros(vertices.shape),)
    (polygons, height, width), count = stash[0].shape, vertices.shape[1]
    inputs = [t.contiguous() for t in (grad, *stash, vertices)]
    bands = -(-height // _BAND_ROWS)
    sums = vertices.new_zeros((polygons, bands, count, 2), dtype=torch.float64)
    result = vertices.new_empty(vertices.shape)
    _backward(*inputs, sums, result, polygons, bands, count, width, height, tau, upstream or mode == MASK)
    return (result,)
