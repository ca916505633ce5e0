"""Soft polygons in Triton, without atomics. The formulas are those of csrc/perception/polygon.cpp."""

import triton
import triton.language as tl
from torch import Tensor

from hyperacc.ops.core import launch
from hyperacc.ops.core.operator import Grads, Needs, Tensors
from hyperacc.ops.perception.rasterizer.polygon import HARD_MASK, MASK

_BLOCK = 512


@triton.jit
def _pixels(width, height, BLOCK: tl.constexpr):
    blocks = tl.cdiv(width * height, BLOCK)
    polygon = (tl.program_id(0) // blocks).to(tl.int64)
    pixel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    x, y = (pixel % width).to(tl.float32), (pixel // width).to(tl.float32)
    return polygon, polygon * width * height + pixel, pixel < width * height, x, y


@triton.jit
def _ends(V, count, edge):
    after = (edge + 1) % count
    return (
        tl.load(V + 2 * edge),
        tl.load(V + 2 * edge + 1),
        tl.load(V + 2 * after),
        tl.load(V + 2 * after + 1),
    )


@triton.jit
def _offset(x, y, ax, ay, bx, by):
    """r, and t before it is clamped."""
    ex, ey = bx - ax, by - ay
    along = ((x - ax) * ex + (y - ay) * ey) / (ex * ex + ey * ey + 1e-5)
    t = tl.where(along < 0, 0.0, along)
    return tl.where(t > 1, x - bx, x - ax - t * ex), tl.where(t > 1, y - by, y - ay - t * ey), along


@triton.jit
def _forward(V, Image, Edges, count, width, height, tau, MODE: tl.constexpr, BLOCK: tl.constexpr):
    polygon, at, mask, x, y = _pixels(width, height, BLOCK)
    least = tl.full((BLOCK,), 2147483648.0, tl.float32)
    nearest = tl.full((BLOCK,), 0 if MODE == 2 else -1, tl.int32)
    sign = tl.full((BLOCK,), -1.0, tl.float32)
    for edge in range(count):
        ax, ay, bx, by = _ends(V + polygon * count * 2, count, edge)
        if MODE != 2:
            rx, ry, _ = _offset(x, y, ax, ay, bx, by)
            squared = rx * rx + ry * ry
            nearest = tl.where(squared < least, edge, nearest)
            least = tl.where(squared < least, squared, least)
        if MODE != 0:
            # Rounded exactly, since whole-number vertices put pixels right on the edge.
            crossing = tl.div_rn((ax - bx) * (y - by), ay - by) + bx
            sign = tl.where(((ay > y) != (by > y)) & (x < crossing), -sign, sign)
    fade = tl.exp(-least / tau)
    if MODE == 0:
        tl.store(Image + at, fade, mask)
    elif MODE == 1:
        tl.store(Image + at, tl.where(sign > 0, 1.0, fade) / (1 + fade), mask)
    else:
        tl.store(Image + at, sign, mask)
    tl.store(Edges + at, nearest, mask)


@triton.jit
def _backward(
    G, Image, Edges, V, Sums, count, width, height, tau, LOGISTIC: tl.constexpr, BLOCK: tl.constexpr
):
    polygon, at, mask, x, y = _pixels(width, height, BLOCK)
    value = tl.load(Image + at, mask, other=0.0)
    if LOGISTIC:
        factor = tl.where(value >= 0.5, value, -value) * (1 - value)
    else:
        factor = -value
    slope = tl.load(G + at, mask, other=0.0) * factor * (-2 / tau)
    edges = tl.load(Edges + at, mask, other=-1)
    live = (edges >= 0) & (edges < count) & (slope != 0)
    ax, ay, bx, by = _ends(V + polygon * count * 2, count, tl.where(live, edges, 0))
    rx, ry, along = _offset(x, y, ax, ay, bx, by)
    ex, ey, t = bx - ax, by - ay, tl.minimum(tl.maximum(along, 0.0), 1.0)
    k = tl.where(t == along, t * 1e-5 / (ex * ex + ey * ey + 1e-5), 0.0)
    d_bx, d_by = slope * (t * rx + k * (x - ax - 2 * t * ex)), slope * (t * ry + k * (y - ay - 2 * t * ey))
    d_ax, d_ay = slope * (rx - k * ex) - d_bx, slope * (ry - k * ey) - d_by
    Sums += tl.program_id(0).to(tl.int64) * count * 4
    # Visits only the edges that some pixel of this block has a gradient for.
    edge = tl.min(tl.where(live, edges, count), 0)
    while edge < count:
        own = live & (edges == edge)
        tl.store(Sums + 4 * edge, tl.sum(tl.where(own, d_ax, 0.0), 0))
        tl.store(Sums + 4 * edge + 1, tl.sum(tl.where(own, d_ay, 0.0), 0))
        tl.store(Sums + 4 * edge + 2, tl.sum(tl.where(own, d_bx, 0.0), 0))
        tl.store(Sums + 4 * edge + 3, tl.sum(tl.where(own, d_by, 0.0), 0))
        edge = tl.min(tl.where(live & (edges > edge), edges, count), 0)


def forward(
    outputs: Tensors, vertices: Tensor, width: int, height: int, tau: float, mode: int, _: bool
) -> None:
    image, kept, edges = outputs
    grid = (len(vertices) * launch.cdiv(width * height, _BLOCK),)
    sizes = vertices.shape[1], width, height
    launch.run(_forward, grid, vertices.contiguous(), image, edges, *sizes, tau, MODE=mode, BLOCK=_BLOCK)
    kept.copy_(image)


def backward(grad: Tensor, stash: Tensors, needs: Needs, vertices: Tensor, *settings: float) -> Grads:
    _, _, tau, mode, upstream = settings
    if mode == HARD_MASK and not upstream:
        return (vertices.new_zeros(vertices.shape),)
    (polygons, height, width), count = stash[0].shape, vertices.shape[1]
    inputs = [t.contiguous() for t in (grad, *stash, vertices)]
    blocks = launch.cdiv(width * height, _BLOCK)
    sums = vertices.new_zeros((polygons, blocks, count, 2, 2))
    arguments = *inputs, sums, count, width, height, tau
    launch.run(_backward, (polygons * blocks,), *arguments, LOGISTIC=upstream or mode == MASK, BLOCK=_BLOCK)
    d_a, d_b = sums.sum(1).unbind(2)
    return (d_a + d_b.roll(1, 1),)
