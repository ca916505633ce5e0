"""Convolution as matrix products: torch's own, or those of csrc/layers/conv.cpp."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hyperacc.hardware import native
from hyperacc.ops.layers.conv.kernel import Convolution, ConvolutionKernel, pixels

_forward = native.Kernel("ha_convolution_forward", "pppp")
_input_grad = native.Kernel("ha_convolution_input_grad", "pppp")
_weight_grad = native.Kernel("ha_convolution_weight_grad", "pppip")
_collect = native.Kernel("ha_convolution_collect", "ppip")


def _sampled(problem: Convolution, image: Tensor) -> Tensor:
    return image[:, :, :: problem.stride[0], :: problem.stride[1]]


class Pointwise(ConvolutionKernel):
    """A 1x1 convolution as torch's matrix product over the pixels, where ours is not tuned."""

    @staticmethod
    def fits(problem: Convolution) -> bool:
        return problem.is_pointwise and not native.is_tuned()

    def forward(self, x: Tensor, weight: Tensor, y: Tensor) -> None:
        torch.mm(pixels(_sampled(self.problem, x)), weight.flatten(1).t(), out=pixels(y))

    def backward(self, grad: Tensor, x: Tensor, weight: Tensor, dx: Tensor | None) -> Tensor | None:
        problem = self.problem
        if dx is not None and problem.stride == (1, 1):
            torch.mm(pixels(grad), weight.flatten(1), out=pixels(dx))
        elif dx is not None:
            sampled = x.new_empty((len(x), *problem.output_size, problem.inputs))
            torch.mm(pixels(grad), weight.flatten(1), out=sampled.flatten(0, 2))
            _sampled(problem, dx.zero_()).copy_(sampled.permute(0, 3, 1, 2))
        if not problem.needs[1]:
            return None
        dweight = torch.empty_like(weight)
        torch.mm(pixels(grad).t(), pixels(_sampled(problem, x)), out=dweight.flatten(1))
        return dweight


def _geometry(problem: Convolution, x: Tensor, y: Tensor) -> Any:
    settings = *problem.kernel, *problem.stride, *problem.padding
    return native.struct(*x.shape, *y.shape[1:], *settings, torch.get_num_threads())


class Direct(ConvolutionKernel):
    """A matrix product for each tap of the kernel, over the pixels that it links."""

    @staticmethod
    def fits(problem: Convolution) -> bool:
        if problem.is_pointwise:
            return native.is_tuned()
        return native.available() and problem.groups == 1 and min(problem.inputs, problem.outputs) >= 16

    def forward(self, x: Tensor, weight: Tensor, y: Tensor) -> None:
        _forward(x, weight, y, _geometry(self.problem, x, y))

    def backward(self, grad: Tensor, x: Tensor, weight: Tensor, dx: Tensor | None) -> Tensor | None:
        problem = self.problem
        geometry = _geometry(problem, x, grad)
        if dx is not None:
            _input_grad(grad, weight, dx, geometry)
        if not problem.needs[1]:
            return None
        # A small weight gives the threads too little to share, so they share the pixels.
        most = min(64, grad.numel() // problem.outputs // 1024, (1 << 19) // weight.numel())
        shares = 1 << (max(1, most).bit_length() - 1)
        dweight = partial = x.new_empty(weight.shape)
        if shares > 1 or problem.kernel != (1, 1):
            partial = x.new_empty((shares, weight.numel()))
        _weight_grad(grad, x, partial, shares, geometry)
        if partial is not dweight:
            _collect(partial, dweight, shares, geometry)
        return dweight
