"""The cells of points, in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from hyperacc.ops.core import launch
from hyperacc.ops.core.operator import Tensors

_POINTS = 256


@triton.jit
def _along(axis, x, y, z):
    return tl.where(axis == 0, x, tl.where(axis == 1, y, z)).to(tl.float32)


@triton.jit
def _cells(Points, Cells, count, features, x0, y0, z0, dx, dy, dz, nx, ny, nz, POINTS: tl.constexpr):
    point = (tl.program_id(0).to(tl.int64) * POINTS + tl.arange(0, POINTS))[:, None]
    axis = tl.arange(0, 4)[None, :]
    mask = (point < count) & (axis < 3)
    offset = tl.load(Points + point * features + axis, mask, other=0.0).to(tl.float32) - _along(
        axis, x0, y0, z0
    )
    # The default division is approximate, and would move points to the next cell.
    cell = tl.floor(tl.math.div_rn(offset, tl.broadcast_to(_along(axis, dx, dy, dz), (POINTS, 4))))
    inside = (cell >= 0) & (cell < _along(axis, nx, ny, nz))
    tl.store(Cells + point * 3 + axis, tl.where(inside, cell, -1.0).to(tl.int32), mask)


def forward(outputs: Tensors, points: Tensor, low: list[float], size: list[float], counts: list[int]) -> None:
    grid = (launch.cdiv(len(points), _POINTS),)
    geometry = map(float, (*low, *size, *counts))
    launch.run(_cells, grid, points.contiguous(), outputs[0], *points.shape, *geometry, POINTS=_POINTS)
