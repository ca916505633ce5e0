"""Blending in Triton, a program for each tile. The formulas are those of csrc/perception/gaussian_blend.cpp.

Backward writes a gradient for each entry of the lists, and `index_add_` sums them for each Gaussian, in a
fixed order under deterministic algorithms.
"""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hyperacc.ops.core import launch
from hyperacc.ops.core.operator import Grads, Needs, Tensors
from hyperacc.ops.perception.rasterizer.gaussians.splats import RADIUS


@triton.jit
def _tile(Offsets, width, height):
    tile, pixel, across = tl.program_id(0), tl.arange(0, 256), (width + 15) // 16
    x, y = tile % across * 16 + pixel % 16, tile // across * 16 + pixel // 16
    first = tl.load(Offsets + tile)
    length = (tl.load(Offsets + tile + 1) - first).to(tl.int32)
    at = y.to(tl.int64) * width + x
    return x.to(tl.float32), y.to(tl.float32), at, (x < width) & (y < height), first, length


@triton.jit
def _cover(Splat, x, y):
    dx, dy = tl.load(Splat) - x, tl.load(Splat + 1) - y
    power = (-0.5 * tl.load(Splat + 2) * dx - tl.load(Splat + 3) * dy) * dx - 0.5 * tl.load(
        Splat + 4
    ) * dy * dy
    falloff = tl.exp(tl.minimum(power, 0.0))
    alpha = tl.minimum(tl.load(Splat + 5) * falloff, 0.99)
    return dx, dy, falloff, tl.where((alpha >= 1 / 255) & (power <= 0), alpha, 0.0)


@triton.jit
def _forward(Planes, Transmittance, Stops, Splats, Colors, Offsets, Ids, width, height):
    x, y, at, inside, first, length = _tile(Offsets, width, height)
    red, green, blue, inv_z = tl.zeros_like(x), tl.zeros_like(x), tl.zeros_like(x), tl.zeros_like(x)
    transmittance, stop, active = tl.full((256,), 1.0, tl.float32), tl.zeros((256,), tl.int32), inside
    start = tl.zeros_like(length)
    while start < length:
        for i in range(start, tl.minimum(start + 32, length)):
            index = tl.load(Ids + first + i).to(tl.int64)
            _, _, _, alpha = _cover(Splats + 8 * index, x, y)
            after = transmittance * (1 - alpha)
            active &= after >= 1e-4
            weight = tl.where(active, alpha * transmittance, 0.0)
            red += weight * tl.load(Colors + 3 * index)
            green += weight * tl.load(Colors + 3 * index + 1)
            blue += weight * tl.load(Colors + 3 * index + 2)
            inv_z += weight * (1 / tl.load(Splats + 8 * index + 6))
            transmittance, stop = tl.where(active, after, transmittance), tl.where(weight > 0, i + 1, stop)
        start = tl.where(tl.max(active.to(tl.int32), 0) > 0, start + 32, length)
    plane = (tl.zeros_like(first) + width) * height
    tl.store(Planes + at, red, inside)
    tl.store(Planes + plane + at, green, inside)
    tl.store(Planes + 2 * plane + at, blue, inside)
    tl.store(Planes + 3 * plane + at, inv_z, inside)
    tl.store(Planes + 4 * plane + at, transmittance, inside)
    tl.store(Transmittance + at, transmittance, inside)
    tl.store(Stops + at, stop, inside)


@triton.jit
def _backward(G, Transmittance, Stops, Sums, Splats, Colors, Offsets, Ids, width, height):
    x, y, at, inside, first, length = _tile(Offsets, width, height)
    plane = (tl.zeros_like(first) + width) * height
    red, green = tl.load(G + at, inside, other=0.0), tl.load(G + plane + at, inside, other=0.0)
    blue = tl.load(G + 2 * plane + at, inside, other=0.0)
    inv_z = tl.load(G + 3 * plane + at, inside, other=0.0)
    transmittance, stop = tl.load(Transmittance + at, inside, other=0.0), tl.load(Stops + at, inside, other=0)
    behind = transmittance * tl.load(G + 4 * plane + at, inside, other=0.0)
    taken = tl.minimum(tl.max(stop, 0), length)
    for back in range(taken):
        i = taken - 1 - back
        index = tl.load(Ids + first + i).to(tl.int64)
        Splat, Color, To = Splats + 8 * index, Colors + 3 * index, Sums + 10 * (first + i)
        dx, dy, falloff, alpha = _cover(Splat, x, y)
        alpha, inverse = tl.where(stop > i, alpha, 0.0), 1 / tl.load(Splat + 6)
        transmittance /= 1 - alpha
        weight = alpha * transmittance
        worth = (
            red * tl.load(Color) + green * tl.load(Color + 1) + blue * tl.load(Color + 2) + inv_z * inverse
        )
        d_opacity = tl.where(
            (alpha > 0) & (alpha < 0.99), falloff * (transmittance * worth - behind / (1 - alpha)), 0.0
        )
        behind += weight * worth
        along_x, along_y = -tl.load(Splat + 5) * d_opacity * dx, -tl.load(Splat + 5) * d_opacity * dy
        by_x, by_y = tl.sum(along_x, 0), tl.sum(along_y, 0)
        tl.store(To, tl.load(Splat + 2) * by_x + tl.load(Splat + 3) * by_y)
        tl.store(To + 1, tl.load(Splat + 3) * by_x + tl.load(Splat + 4) * by_y)
        tl.store(To + 2, 0.5 * tl.sum(along_x * dx, 0))
        tl.store(To + 3, tl.sum(along_x * dy, 0))
        tl.store(To + 4, 0.5 * tl.sum(along_y * dy, 0))
        tl.store(To + 5, tl.sum(d_opacity, 0))
        tl.store(To + 6, -inverse * inverse * tl.sum(weight * inv_z, 0))
        tl.store(To + 7, tl.sum(weight * red, 0))
        tl.store(To + 8, tl.sum(weight * green, 0))
        tl.store(To + 9, tl.sum(weight * blue, 0))


def _run(kernel: triton.JITFunction, tensors: Tensors, arguments: Sequence[Any]) -> None:
    splats, colors, offsets, ids, width, height = arguments
    inputs = [t.contiguous() for t in (splats, colors, offsets, ids)]
    # With one warp, the sums over a tile need no barriers.
    launch.run(kernel, (len(offsets) - 1,), *tensors, *inputs, width, height, num_warps=1)


def forward(outputs: Tensors, *arguments: Any) -> None:
    _run(_forward, outputs, arguments)


def backward(grad: Tensor, stash: Tensors, needs: Needs, *arguments: Any) -> Grads:
    splats, _, _, ids, _, _ = arguments
    sums = grad.new_zeros((len(ids), 10))
    _run(_backward, [*(t.contiguous() for t in (grad, *stash)), sums], arguments)
    totals = grad.new_zeros((len(splats), 10)).index_add_(0, ids, sums)
    return F.pad(totals[:, :RADIUS], (0, 1)), totals[:, RADIUS:].contiguous()
