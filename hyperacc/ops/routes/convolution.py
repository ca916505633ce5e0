"""Three routes for a float32 `nn.Conv2d` on channels_last input: 1x1, depthwise and 3x3."""

from __future__ import annotations

import functools
import math
from abc import abstractmethod
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperacc import compat
from hyperacc.ops import native
from hyperacc.ops.operator import CPU
from hyperacc.ops.replacement import Replacement, Site, with_weight_and_bias
from hyperacc.swapping import interceptor, stock_class

_LAST = torch.channels_last
#: Below this many input values, the Python around a call costs more than a route saves.
_SMALLEST = 1 << 14

_depthwise_forward = native.Kernel("ha_depthwise_forward", "pppp")
_depthwise_input_grad = native.Kernel("ha_depthwise_input_grad", "pppp")
_depthwise_weight_grad = native.Kernel("ha_depthwise_weight_grad", "pppip")
_winograd_transform = native.Kernel("ha_winograd_transform", "ppiip")


def _image(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu", memory_format=_LAST)


def _pixels(image: Tensor) -> Tensor:
    """[N, C, H, W] as [N·H·W, C]: a view, if the image is channels_last."""
    return image.permute(0, 2, 3, 1).reshape(-1, image.shape[1])


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, route: Route) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.route = route
        y = _image(len(x), len(weight), *route.output_size(x, weight))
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
        return dx, dweight, _pixels(grad).sum(0) if needs[2] else None, None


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
            and x.numel() >= _SMALLEST
            and min(self.output_size(x, weight)) > 0
        )

    def backend(self, *tensors: Any) -> str | None:
        x, weight, _ = tensors
        exact = all(t is None or t.dtype == torch.float32 for t in tensors) and not torch.is_autocast_enabled(
            "cpu"
        )
        return CPU if exact and x.device.type == "cpu" and self._fits(x, weight) else None

    def excerpt(self, *tensors: Any) -> Any:
        x, weight, bias = tensors
        return x[:2, :, :33, :33].contiguous(memory_format=_LAST), weight, bias


class _Pointwise(Route):
    """A 1x1 convolution is a matrix product over the pixels."""

    def _sampled(self, image: Tensor) -> Tensor:
        return image[:, :, :: self.stride[0], :: self.stride[1]]

    def forward(self, x: Tensor, weight: Tensor, y: Tensor) -> None:
        torch.mm(_pixels(self._sampled(x)), weight.flatten(1).t(), out=_pixels(y))

    def backward(self, grad: Tensor, x: Tensor, weight: Tensor, needs_x: bool, needs_weight: bool) -> Any:
        rows, dx = _pixels(grad), None
        if needs_x:
            dx = _image(*self._sampled(x).shape)
            torch.mm(rows, weight.flatten(1), out=_pixels(dx))
            if dx.shape != x.shape:
                sampled, dx = dx, _image(*x.shape).zero_()
                self._sampled(dx).copy_(sampled)
        return dx, (rows.t() @ _pixels(self._sampled(x))).view(weight.shape) if needs_weight else None


class _Depthwise(Route):
    def geometry(self, x: Tensor, y: Tensor) -> Any:
        return native.struct(*x.shape, *y.shape[2:], *self.weight_shape[2:], *self.stride, *self.padding)

    def forward(self, x: Tensor, weight: Tensor, y: Tensor) -> None:
        _depthwise_forward(x, weight.flatten(1).t().contiguous(), y, self.geometry(x, y))

    def backward(self, grad: Tensor, x: Tensor, weight: Tensor, needs_x: bool, needs_weight: bool) -> Any:
        geometry, dx, dweight = self.geometry(x, grad), None, None
        if needs_x:
            _depthwise_input_grad(grad, weight.flatten(1).t().contiguous(), dx := _image(*x.shape), geometry)
        if needs_weight:
            blocks = max(1, min(64, grad.numel() // (64 * len(weight))))
            partial = x.new_zeros((blocks, math.prod(weight.shape[1:]), len(weight)))
            _depthwise_weight_grad(grad, x, partial, blocks, geometry)
            dweight = partial.sum(0).t().contiguous().view(weight.shape)
        return dx, dweight


@functools.cache
def _filter_transform() -> Tensor:
    """G ⊗ G as [36, 9], for the interpolation points of csrc/winograd.cpp."""
    points = (0, 1, -1, 0.5, -2)
    rows = [[p**power / math.prod(p - q for q in points if q != p) for power in range(3)] for p in points]
    with torch.inference_mode(False):
        g = torch.tensor([*rows, [0, 0, 1]], dtype=torch.float64, device="cpu")
        return torch.kron(g, g).float()


class _Winograd(Route):
    """A 3x3 convolution with a quarter of the multiplications."""

    def transform(self, image: Tensor, y: Tensor, side: int, tiles: Tensor | None = None) -> Tensor:
        """Turn the image into tiles or, given `tiles`, write them back into the image."""
        counts = [(size + 3) // 4 for size in y.shape[2:]]
        back, channels = tiles is not None, image.shape[1]
        if tiles is None:
            rows = len(y) * math.prod(counts)
            # The padding keeps the 36 planes out of one another's cache sets.
            tiles = image.new_empty_strided((36, rows, channels), (rows * channels + 48, channels, 1))
        padding = self.padding if side == 6 else (0, 0)
        _winograd_transform(
            image, tiles, side, back, native.struct(*image.shape, *counts, *padding, tiles.stride(0))
        )
        return tiles

    def _filters(self, weight: Tensor) -> Tensor:
        return (_filter_transform() @ weight.reshape(-1, 9).t()).view(36, *weight.shape[:2])

    def forward(self, x: Tensor, weight: Tensor, y: Tensor) -> None:
        self.transform(y, y, 4, torch.bmm(self.transform(x, y, 6), self._filters(weight).mT))

    def backward(self, grad: Tensor, x: Tensor, weight: Tensor, needs_x: bool, needs_weight: bool) -> Any:
        tiles, dx, dweight = self.transform(grad, grad, 4), None, None
        if needs_x:
            self.transform(dx := _image(*x.shape), grad, 6, torch.bmm(tiles, self._filters(weight)))
        if needs_weight:
            products = torch.bmm(tiles.mT, self.transform(x, grad, 6))
            dweight = (products.view(36, -1).t() @ _filter_transform()).view(weight.shape)
        return dx, dweight


_routed = interceptor("conv")(with_weight_and_bias)


def _route_class(layer: nn.Conv2d) -> type[Route] | None:
    if isinstance(layer.padding, str) or layer.padding_mode != "zeros" or layer.dilation != (1, 1):
        return None
    if layer.groups == 1 and layer.kernel_size == (1, 1) and layer.padding == (0, 0):
        return _Pointwise
    if not native.available():
        return None
    if 1 < layer.groups == layer.in_channels == layer.out_channels and math.prod(layer.kernel_size) <= 121:
        return _Depthwise
    wide = min(layer.in_channels, layer.out_channels) >= 16
    return (
        _Winograd if wide and (layer.groups, layer.kernel_size, layer.stride) == (1, (3, 3), (1, 1)) else None
    )


def find(model: nn.Module) -> Iterator[Site]:
    for layer in model.modules():
        if (
            isinstance(layer, nn.Conv2d)
            and compat.is_plain_conv(stock_class(layer))
            and (cls := _route_class(layer))
        ):
            shape = (layer.out_channels, layer.in_channels // layer.groups, *layer.kernel_size)
            route = cls(layer.stride, tuple(map(int, layer.padding)), layer.groups, shape)
            yield Site(layer, _routed, route, route)
