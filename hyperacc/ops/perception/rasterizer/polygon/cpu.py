"""Binds csrc/perception/polygon.cpp."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from hyperacc.hardware.native import Kernel
from hyperacc.ops.perception.rasterizer.polygon import binding

_forward = Kernel("ha_polygon_forward", "pppiiiifi")
_backward = Kernel("ha_polygon_backward", "ppppppiiiiifi")

_BAND_ROWS = 32


def draw(vertices: Tensor, image: Tensor, edges: Tensor, tau: float, mode: int) -> None:
    _, height, width = image.shape
    _forward(vertices, image, edges, *vertices.shape[:2], width, height, tau, mode)


def pull(grad: Tensor, image: Tensor, edges: Tensor, vertices: Tensor, tau: float, logistic: bool) -> Tensor:
    (polygons, height, width), count = image.shape, vertices.shape[1]
    bands = -(-height // _BAND_ROWS)
    sums = vertices.new_zeros((polygons, bands, count, 2), dtype=torch.float64)
    result = vertices.new_empty(vertices.shape)
    _backward(
        grad, image, edges, vertices, sums, result, polygons, bands, count, width, height, tau, logistic
    )
    return result


forward = functools.partial(binding.forward, draw)
backward = functools.partial(binding.backward, pull)
