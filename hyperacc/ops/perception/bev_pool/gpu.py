"""BEV pooling in Triton. A program takes one interval, so nothing is added atomically."""

import triton
import triton.language as tl
from torch import Tensor

from hyperacc.ops.core import launch
from hyperacc.ops.core.operator import Grads, Needs, Tensors
from hyperacc.ops.perception.bev_pool import empty_gradient, locate


@triton.jit
def _pool(
    Rows, Coords, Intervals, Grid, channels, depth, height, width,
    BACKWARD: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    interval = tl.program_id(0).to(tl.int64)
    start, length = tl.load(Intervals + 2 * interval).to(tl.int64), tl.load(Intervals + 2 * interval + 1)
    if length > 0:
        x, y = tl.load(Coords + 4 * start), tl.load(Coords + 4 * start + 1)
        z, item = tl.load(Coords + 4 * start + 2), tl.load(Coords + 4 * start + 3).to(tl.int64)
        channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
        Cell = Grid + (((item * depth + z) * height + x) * width + y) * channels + channel
        values = tl.zeros((ROWS, CHANNELS), tl.float32)
        if BACKWARD:
            values += tl.load(Cell, channel < channels)[None, :]
        for done in range(0, length, ROWS):
            row = (done + tl.arange(0, ROWS))[:, None]
            at, inside = (
                (start + row) * channels + channel[None, :],
                (row < length) & (channel[None, :] < channels),
            )
            if BACKWARD:
                tl.store(Rows + at, values, inside)
            else:
                values += tl.load(Rows + at, inside, other=0.0)
        if not BACKWARD:
            tl.store(Cell, tl.sum(values, 0), channel < channels)


def _run(rows: Tensor, coords: Tensor, intervals: Tensor, grid: Tensor, backward: bool) -> None:
    *shape, channels = grid.shape
    locate(coords, intervals, shape)  # raises where the kernel would reach out of bounds
    wide = min(128, launch.next_power_of_2(channels))
    launch.run(
        _pool,
        (len(intervals), launch.cdiv(channels, wide)),
        *(t.contiguous() for t in (rows, coords, intervals, grid)),
        *(channels, *shape[1:]),
        BACKWARD=backward,
        ROWS=1024 // wide,
        CHANNELS=wide,
    )


def forward(outputs: Tensors, x: Tensor, coords: Tensor, intervals: Tensor, shape: list[int]) -> None:
    _run(x, coords, intervals, outputs[0].zero_(), backward=False)


def backward(
    grad: Tensor, stash: Tensors, needs: Needs, x: Tensor, coords: Tensor, intervals: Tensor, shape: list[int]
) -> Grads:
    d_x = empty_gradient(x, intervals)
    _run(d_x, coords, intervals, grad, backward=True)
    return d_x, None, None
