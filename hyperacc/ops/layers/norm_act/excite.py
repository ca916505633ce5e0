"""Binds the squeeze-and-excite scale of csrc/layers/norm_act.cpp."""

from typing import Any

import torch
from torch import Tensor

from hyperacc.hardware import native
from hyperacc.ops.layers.norm_act.kernels import can_serve_backward, shape_of
from hyperacc.ops.layers.transpose import in_layout

_forward = native.Kernel("ha_excite_forward")
_backward = native.Kernel("ha_excite_backward")


class Excite(torch.autograd.Function):
    """`x * scale` in float32, for x in channels_last and a dense scale of shape [N, C, 1, 1]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(x, scale)
        _forward(x, scale, y := torch.empty_like(x), shape_of(x.shape, 1))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        x, scale = ctx.saved_tensors
        if not can_serve_backward(grad, x, scale):
            return grad * scale, (grad * x).sum((2, 3), keepdim=True)
        grad, x = in_layout(grad, channels_last=True), in_layout(x, channels_last=True)
        dx, dscale = torch.empty_like(x), scale.new_empty(scale.shape)
        _backward(grad, x, scale.contiguous(), dx, dscale, shape_of(x.shape, 1))
        return dx, dscale
