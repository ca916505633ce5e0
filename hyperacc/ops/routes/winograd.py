"""Binds csrc/winograd.cpp and csrc/winograd_products.cpp."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from hyperacc.ops import native
from hyperacc.ops.routes.route import Route, empty_image

_transform = native.Kernel("ha_winograd_transform", "ppiip")
_multiply = native.Kernel("ha_winograd_multiply", "pppip")
_weight_grad = native.Kernel("ha_winograd_weight_grad", "pppp")


class Winograd(Route):
    """A 3x3 convolution with a quarter of the multiplications."""

    def tiles(self, image: Tensor, y: Tensor) -> Tensor:
        """Empty [36, tiles, channels]. The padding keeps the planes out of one another's cache sets."""
        rows, channels = len(y) * math.prod(self.counts(y)), image.shape[1]
        return image.new_empty_strided((36, rows, channels), (rows * channels + 48, channels, 1))

    def counts(self, y: Tensor) -> list[int]:
        return [(size + 3) // 4 for size in y.shape[2:]]

    def transform(self, image: Tensor, y: Tensor, side: int, tiles: Tensor, back: bool = False) -> Tensor:
        """Turn the image into tiles or, going `back`, write them into the image."""
        padding = self.padding if side == 6 else (0, 0)
        geometry = native.struct(*image.shape, *self.counts(y), *padding, tiles.stride(0))
        _transform(image, tiles, side, back, geometry)
        return tiles

    def sizes(self, inputs: Tensor, outputs: Tensor) -> Any:
        planes = inputs.stride(0), outputs.stride(0)
        return native.struct(*inputs.shape[1:], outputs.shape[2], *planes, torch.get_num_threads())

    def forward(self, x: Tensor, weight: Tensor, y: Tensor) -> None:
        inputs, outputs = self.transform(x, y, 6, self.tiles(x, y)), self.tiles(y, y)
        _multiply(inputs, weight.contiguous(), outputs, False, self.sizes(inputs, outputs))
        self.transform(y, y, 4, outputs, back=True)

    def backward(self, grad: Tensor, x: Tensor, weight: Tensor, needs_x: bool, needs_weight: bool) -> Any:
        inputs, outputs = self.tiles(x, grad), self.transform(grad, grad, 4, self.tiles(grad, grad))
        sizes, dx, dweight = self.sizes(inputs, outputs), None, None
        if needs_x:
            _multiply(outputs, weight.contiguous(), inputs, True, sizes)
            self.transform(dx := empty_image(*x.shape), grad, 6, inputs, back=True)
        if needs_weight:
            self.transform(x, grad, 6, inputs)
            _weight_grad(outputs, inputs, dweight := x.new_empty(weight.shape), sizes)
        return dx, dweight
