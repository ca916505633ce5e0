"""Binds csrc/depthwise.cpp."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from hyperacc.ops import native
from hyperacc.ops.routes.route import Route, empty_image

_forward = native.Kernel("ha_depthwise_forward", "pppp")
_input_grad = native.Kernel("ha_depthwise_input_grad", "pppp")
_weight_grad = native.Kernel("ha_depthwise_weight_grad", "pppip")


class Depthwise(Route):
    def geometry(self, x: Tensor, y: Tensor) -> Any:
        return native.struct(*x.shape, *y.shape[2:], *self.weight_shape[2:], *self.stride, *self.padding)

    def forward(self, x: Tensor, weight: Tensor, y: Tensor) -> None:
        _forward(x, weight.flatten(1).t().contiguous(), y, self.geometry(x, y))

    def backward(self, grad: Tensor, x: Tensor, weight: Tensor, needs_x: bool, needs_weight: bool) -> Any:
        geometry, dx, dweight = self.geometry(x, grad), None, None
        if needs_x:
            _input_grad(grad, weight.flatten(1).t().contiguous(), dx := empty_image(*x.shape), geometry)
        if needs_weight:
            blocks = max(1, min(64, grad.numel() // (64 * len(weight))))
            partial = x.new_zeros((blocks, math.prod(weight.shape[1:]), len(weight)))
            _weight_grad(grad, x, partial, blocks, geometry)
            dweight = partial.sum(0).t().contiguous().view(weight.shape)
        return dx, dweight
