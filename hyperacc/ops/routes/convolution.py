"""Chooses the route that each `nn.Conv2d` is offered."""

from __future__ import annotations

import math
from collections.abc import Iterator

from torch import nn

from hyperacc import compat
from hyperacc.ops import native
from hyperacc.ops.replacement import Site, with_weight_and_bias
from hyperacc.ops.routes.depthwise import Depthwise
from hyperacc.ops.routes.direct import Direct, Pointwise
from hyperacc.ops.routes.route import Route
from hyperacc.ops.routes.winograd import Winograd
from hyperacc.swapping import interceptor, stock_class

_routed = interceptor("conv")(with_weight_and_bias)


def _route_class(layer: nn.Conv2d) -> type[Route] | None:
    if isinstance(layer.padding, str) or layer.padding_mode != "zeros" or layer.dilation != (1, 1):
        return None
    pointwise = layer.groups == 1 and layer.kernel_size == (1, 1) and layer.padding == (0, 0)
    if pointwise and not native.is_tuned():
        return Pointwise
    if not native.available():
        return None
    if 1 < layer.groups == layer.in_channels == layer.out_channels and math.prod(layer.kernel_size) <= 121:
        return Depthwise
    if layer.groups > 1 or not (pointwise or min(layer.in_channels, layer.out_channels) >= 16):
        return None
    return Winograd if (layer.kernel_size, layer.stride) == ((3, 3), (1, 1)) else Direct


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
