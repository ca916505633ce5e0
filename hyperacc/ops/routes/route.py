"""What the routes of a float32 `nn.Conv2d` on channels_last input share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperacc import compat
from hyperacc.ops.operator import CPU, autocast_dtype
from hyperacc.ops.replacement import Replacement

_LAST = torch.channels_last
#: With fewer values in both the input and the weight, a call's Python costs more than a route saves.
_SMALLEST = 1 << 14


def empty_image(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu", memory_format=_LAST)


def pixels(image: Tensor) -> Tensor:
    """[N, C, H, W] as [N·H·W, C]: a view, if the image is channels_last."""
    return image.permute(0, 2, 3, 1).reshape(-1, image.shape[1])


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, route: Route) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.route = route
        y = empty_image(len(x), len(weight), *route.output_size(x, weight))
        route.forward(x.contiguous(memory_format=_LAST), weight, y)
        return y if bias is None else y.add_(bias[:, None, None])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), route, needs = ctx.saved_tensors, ctx.route, ctx.needs_input_grad
        if torch.is_grad_enabled() or compat.is_batched(grad):
            settings = route.stride, route.padding, (1, 1), False, (0, 0), route.groups
            return *torch.ops.aten.convolution_backward(
                grad, x, weight, [len(weight)], *settings, needs[:3]
            ), None
        grad, x = grad.contiguous(memory_format=_LAST), x.contiguous(memory_format=_LAST)
        with torch.autocast("cpu", enabled=False):
            dx, dweight = route.backward(grad, x, weight, *needs[:2])
        return dx, dweight, pixels(grad).sum(0) if needs[2] else None, None


@dataclass(frozen=True)
class Route(Replacement):
    slowest = 0.95

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    groups: int
    weight_shape: tuple[int, ...]

    @abstractmethod
    def forward(self, x: Tensor, weight: Tensor, y: Tensor) -> None: ...

    @abstractmethod
    def backward(self, grad: Tensor, x: Tensor, weight: Tensor, needs_x: bool, needs_weight: bool) -> Any: ...

    def output_size(self, x: Tensor, weight: Tensor) -> list[int]:
        axes = zip(x.shape[2:], weight.shape[2:], self.stride, self.padding, strict=True)
        return [(size + 2 * pad - kernel) // stride + 1 for size, kernel, stride, pad in axes]

    def original(self, owner: Any, *tensors: Any) -> Any:
        x, weight, bias = tensors
        return F.conv2d(x, weight, bias, self.stride, self.padding, 1, self.groups)

    def fused(self, owner: Any, *tensors: Any) -> Any:
        settings = owner.stride, owner.padding, owner.dilation, owner.padding_mode
        if settings != (self.stride, self.padding, (1, 1), "zeros"):
            return None  # edited since the swap, as segmentation code does to a backbone
        return _Convolution.apply(*tensors, self)

    def form(self, *tensors: Any) -> Hashable:
        # The kernels trust their sizes, so everything that `backend` checks is part of the form.
        x, weight, bias = tensors
        types = x.dtype, weight.dtype, weight.shape, None if bias is None else (bias.dtype, bias.shape)
        return types, self._fits(x, weight)

    def _fits(self, x: Tensor, weight: Tensor) -> bool:
        return (
            x.dim() == 4
            and weight.shape == self.weight_shape
            and x.shape[1] == weight.shape[1] * self.groups
            and x.is_contiguous(memory_format=_LAST)
            and max(x.numel(), weight.numel()) >= _SMALLEST
            and min(self.output_size(x, weight)) > 0
        )

    def backend(self, *tensors: Any) -> str | None:
        x, weight, _ = tensors
        exact = all(t is None or t.dtype == torch.float32 for t in tensors) and autocast_dtype(x) is None
        return CPU if exact and x.device.type == "cpu" and self._fits(x, weight) else None

    def excerpt(self, *tensors: Any) -> Any:
        x, weight, bias = tensors
        return x[:2, :, :33, :33].contiguous(memory_format=_LAST), weight, bias
