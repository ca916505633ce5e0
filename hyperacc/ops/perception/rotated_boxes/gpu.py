"""The overlap of rotated boxes in Triton, in float32. A program takes a block of pairs."""

import triton
import triton.language as tl
from torch import Tensor

from hyperacc.ops.core import launch
from hyperacc.ops.core.operator import Tensors
from hyperacc.ops.perception.rotated_boxes import frames

_BLOCK = 256


@triton.jit
def _load_frame(Frames, box, count, live):
    return (
        tl.load(Frames + box, live, other=0.0),
        tl.load(Frames + box + count, live, other=0.0),
        tl.load(Frames + box + 2 * count, live, other=0.0),
        tl.load(Frames + box + 3 * count, live, other=0.0),
        tl.load(Frames + box + 4 * count, live, other=0.0),
        tl.load(Frames + box + 5 * count, live, other=0.0),
    )


@triton.jit
def _clamp(value, low, high):
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def _edge_integral(half_w, half_h, x, y, dx, dy):
    y0, y1 = _clamp(y, -half_h, half_h), _clamp(y + dy, -half_h, half_h)
    rise = tl.where(y0 == y1, 1.0, dy)
    x0, x1 = x + dx * _clamp((y0 - y) / rise, 0.0, 1.0), x + dx * _clamp((y1 - y) / rise, 0.0, 1.0)
    c0, c1 = _clamp(x0, -half_w, half_w), _clamp(x1, -half_w, half_w)
    mean = (c0 * (c0 - x0) + (c0 + c1) / 2 * (c1 - c0) + c1 * (x1 - c1)) / tl.where(c0 == c1, 1.0, x1 - x0)
    return tl.where(c0 == c1, c0, mean) * (y1 - y0)


@triton.jit
def _overlap(
    First, Second, Out, rows, columns, pairs,
    OVER_FIRST: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    pair = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = pair if ALIGNED else pair // columns
    a_x, a_y, a_w, a_h, a_cos, a_sin = _load_frame(First, row, rows, pair < pairs)
    b_x, b_y, b_w, b_h, b_cos, b_sin = _load_frame(Second, pair % columns, columns, pair < pairs)
    cos, sin = a_cos * b_cos + a_sin * b_sin, a_cos * b_sin - a_sin * b_cos
    x, y = (b_x - a_x) * a_cos + (b_y - a_y) * a_sin, (b_y - a_y) * a_cos - (b_x - a_x) * a_sin
    c, s = tl.abs(cos), tl.abs(sin)
    meet = (tl.abs(x) < a_w + b_w * c + b_h * s) & (tl.abs(x * cos + y * sin) < b_w + a_w * c + a_h * s)
    meet &= (tl.abs(y) < a_h + b_w * s + b_h * c) & (tl.abs(y * cos - x * sin) < b_h + a_w * s + a_h * c)
    ux, uy, vx, vy = b_w * cos, b_w * sin, -b_h * sin, b_h * cos
    shared = _edge_integral(a_w, a_h, x - ux - vx, y - uy - vy, 2 * ux, 2 * uy)
    shared += _edge_integral(a_w, a_h, x + ux - vx, y + uy - vy, 2 * vx, 2 * vy)
    shared += _edge_integral(a_w, a_h, x + ux + vx, y + uy + vy, -2 * ux, -2 * uy)
    shared += _edge_integral(a_w, a_h, x - ux + vx, y - uy + vy, -2 * vx, -2 * vy)
    a_area, b_area = 4 * a_w * a_h, 4 * b_w * b_h
    shared = tl.where(meet, _clamp(shared, 0.0, tl.minimum(a_area, b_area)), 0.0)
    whole = a_area if OVER_FIRST else a_area + b_area - shared
    tl.store(Out + pair, shared / tl.where(shared > 0, whole, 1.0), pair < pairs)


def forward(outputs: Tensors, first: Tensor, second: Tensor, over_first: bool, aligned: bool) -> None:
    pairs = outputs[0].numel()
    launch.run(
        _overlap,
        (launch.cdiv(pairs, _BLOCK),),
        *(frames(first).contiguous(), frames(second).contiguous(), outputs[0]),
        *(len(first), len(second), pairs),
        OVER_FIRST=over_first,
        ALIGNED=aligned,
        BLOCK=_BLOCK,
    )
