"""Binds csrc/layers/depthwise.cpp."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from hyperacc.hardware import native
from hyperacc.ops.layers.conv.kernel import Convolution, ConvolutionKernel

_forward = native.Kernel("ha_depthwise_forward", "pppp")
_input_grad = native.Kernel("ha_depthwise_input_grad", "pppp")
_weight_grad = native.Kernel("ha_depthwise_weight_grad", "pppip")
_MOST_TAPS = 121


def _geometry(problem: Convolution, x: Tensor, y: Tensor) -> Any:
    return native.struct(*x.shape, *y.shape[2:], *problem.kernel, *problem.stride, *problem.padding)


class Depthwise(ConvolutionKernel):
    @staticmethod
    def fits(problem: Convolution) -> bool:
        is_depthwise = 1 < problem.groups == problem.inputs == problem.outputs
        return is_depthwise and math.prod(problem.kernel) <= _MOST_TAPS and native.available()

    def forward(self, x: Tensor, weight: Tensor, y: Tensor) -> None:
        _forward(x, weight.flatten(1).t().contiguous(), y, _geometry(self.problem, x, y))

    def backward(self, grad: Tensor, x: Tensor, weight: Tensor, dx: Tensor | None) -> Tensor | None:
        problem = self.problem
        geometry = _geometry(problem, x, grad)
        if dx is not None:
            _input_grad(grad, weight.flatten(1).t().contiguous(), dx, geometry)
        if not problem.needs[1]:
            return None
        blocks = max(1, min(64, grad.numel() // (64 * problem.outputs)))
        partial = x.new_zeros((blocks, math.prod(problem.kernel), problem.outputs))
        _weight_grad(grad, x, partial, blocks, geometry)
        return partial.sum(0).t().contiguous().view(weight.shape)
