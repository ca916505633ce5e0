"""Deformable attention in Triton. A program takes a block of queries of one head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hyperacc.ops.core import launch
from hyperacc.ops.core.operator import Grads, Needs, Tensors
from hyperacc.ops.perception.bilinear_gpu import assert_levels_fit, cell, corner, load_level


@triton.jit
def _attend(
    Value, Shapes, Starts, Locations, Weights, Out, DValue, DLocations, DWeights,
    rows, heads, channels, queries, levels, points,
    BACKWARD: tl.constexpr, QUERIES: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """`Out` is the result, or in backward its gradient."""
    blocks = tl.cdiv(queries, QUERIES)
    pair = (tl.program_id(0) // blocks).to(tl.int64)
    batch, head = pair // heads, pair % heads
    query = tl.program_id(0) % blocks * QUERIES + tl.arange(0, QUERIES)
    channel = tl.arange(0, CHANNELS)[None, :]
    live = query < queries
    mask = live[:, None] & (channel < channels)
    item = (batch * queries + query) * heads + head
    total = tl.zeros((QUERIES, CHANNELS), tl.float32)
    if BACKWARD:
        total = tl.load(Out + item[:, None] * channels + channel, mask, other=0.0).to(tl.float32)
    for level in range(levels):
        height, width, start = load_level(Shapes, Starts, level, rows)
        for point in range(points):
            at = (item * levels + level) * points + point
            left, across = cell(tl.load(Locations + 2 * at, live, other=0.0).to(tl.float32), width)
            top, down = cell(tl.load(Locations + 2 * at + 1, live, other=0.0).to(tl.float32), height)
            weight = tl.load(Weights + at, live, other=0.0).to(tl.float32)
            d_weight = tl.zeros((QUERIES,), tl.float32)
            d_x = tl.zeros((QUERIES,), tl.float32)
            d_y = tl.zeros((QUERIES,), tl.float32)
            for k in tl.static_range(4):
                row, inside, share_x, share_y = corner(left, top, across, down, height, width, k)
                offset = (((batch * rows + start + row) * heads + head) * channels)[:, None] + channel
                value = tl.load(Value + offset, mask & inside[:, None], other=0.0).to(tl.float32)
                share = (weight * share_x * share_y)[:, None]
                if BACKWARD:
                    tl.atomic_add(DValue + offset, share * total, mask & inside[:, None], sem="relaxed")
                    dot = tl.sum(value * total, 1)
                    d_weight += dot * share_x * share_y
                    d_x += dot * share_y * (k % 2 * 2 - 1)
                    d_y += dot * share_x * (k // 2 * 2 - 1)
                else:
                    total += share * value
            if BACKWARD:
                tl.store(DWeights + at, d_weight, live)
                tl.store(DLocations + 2 * at, d_x * weight * width, live)
                tl.store(DLocations + 2 * at + 1, d_y * weight * height, live)
    if not BACKWARD:
        tl.store(Out + item[:, None] * channels + channel, total, mask)


def _run(inputs: Tensors, outputs: Tensors, backward: bool) -> None:
    value, shapes, starts, _, weights = inputs
    (batch, rows, heads, channels), (_, queries, _, levels, points) = value.shape, weights.shape
    wide = launch.next_power_of_2(channels)
    block = max(1, min(32, 1024 // wide))
    assert_levels_fit(shapes, starts, rows)
    launch.run(
        _attend,
        (batch * heads * launch.cdiv(queries, block),),
        *(t.contiguous() for t in inputs),
        *outputs,
        *(rows, heads, channels, queries, levels, points),
        BACKWARD=backward,
        QUERIES=block,
        CHANNELS=wide,
        num_warps=4,
    )


def forward(outputs: Tensors, *inputs: Tensor) -> None:
    _run(inputs, [outputs[0]] * 4, backward=False)


def backward(grad: Tensor, stash: Tensors, needs: Needs, *inputs: Tensor) -> Grads:
    value, _, _, locations, weights = inputs
    d_value = value.new_zeros(value.shape, dtype=torch.float32)
    d_locations, d_weights = (t.new_empty(t.shape) for t in (locations, weights))
    _run(inputs, [grad.contiguous(), d_value, d_locations, d_weights], backward=True)
    return d_value.to(value.dtype), None, None, d_locations, d_weights
