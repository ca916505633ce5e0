"""Convolution as matrix products: torch's own, or those of csrc/convolution.cpp."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hyperacc.ops import native
from hyperacc.ops.routes.route import Route, empty_image, pixels

_forward = native.Kernel("ha_convolution_forward", "pppp")
_input_grad = native.Kernel("ha_convolution_input_grad", "pppp")
_weight_grad = native.Kernel("ha_convolution_weight_grad", "pppiip")
_collect = native.Kernel("ha_convolution_collect", "ppip")


class Pointwise(Route):
    """A 1x1 convolution is a matrix product over the pixels."""

    def _sampled(self, image: Tensor) -> Tensor:
        return image[:, :, :: self.stride[0], :: self.stride[1]]

    def forward(self, x: Tensor, weight: Tensor, y: Tensor) -> None:
        torch.mm(pixels(self._sampled(x)), weight.flatten(1).t(), out=pixels(y))

    def backward(self, grad: Tensor, x: Tensor, weight: Tensor, needs_x: bool, needs_weight: bool) -> Any:
        rows, dx = pixels(grad), None
        if needs_x:
            dx = empty_image(*self._sampled(x).shape)
            torch.mm(rows, weight.flatten(1), out=pixels(dx))
            if dx.shape != x.shape:
                sampled, dx = dx, empty_image(*x.shape).zero_()
                self._sampled(dx).copy_(sampled)
        return dx, (rows.t() @ pixels(self._sampled(x))).view(weight.shape) if needs_weight else None


class Direct(Route):
    """A matrix product for each tap of the kernel, over the pixels that it links."""

    def geometry(self, x: Tensor, y: Tensor) -> Any:
        settings = *self.weight_shape[2:], *self.stride, *self.padding
        return native.struct(*x.shape, *y.shape[1:], *settings, torch.get_num_threads())

    def forward(self, x: Tensor, weight: Tensor, y: Tensor) -> None:
        _forward(x, weight.contiguous(), y, self.geometry(x, y))

    def backward(self, grad: Tensor, x: Tensor, weight: Tensor, needs_x: bool, needs_weight: bool) -> Any:
        geometry, dx, dweight = self.geometry(x, grad), None, None
        if needs_x:
            _input_grad(grad, weight.contiguous(), dx := empty_image(*x.shape), geometry)
        if needs_weight:
            # A small weight gives the threads too little to share, so they share the pixels.
            most = min(64, grad.numel() // len(weight) // 1024, (1 << 19) // weight.numel())
            shares = 1 << max(1, most).bit_length() - 1
            dweight = partial = x.new_empty(weight.shape)
            if shares > 1 or weight.shape[2:] != (1, 1):
                partial = x.new_empty((shares, weight.numel()))
            _weight_grad(grad, x, partial, shares, False, geometry)
            if partial is not dweight:
                _collect(partial, dweight, shares, geometry)
        return dx, dweight

    def add_weight_grad(self, grad: Tensor, x: Tensor, total: Tensor) -> None:
        """For a 1x1 kernel, without a second tensor of the weight's size."""
        _weight_grad(grad, x, total, 1, True, self.geometry(x, grad))
