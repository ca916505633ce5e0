"""BEVFusion's pooling of camera features into a bird's-eye view."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hyperacc.hardware.native import Argument, Kernel, struct
from hyperacc.ops.core.arguments import constant, described, explained, widened
from hyperacc.ops.core.operator import Grads, Kernels, Needs, Operator, Tensors

__all__ = ["bev_pool"]


def _first(condition: Tensor) -> int:
    return int(condition.nonzero()[0])


def locate(coords: Tensor, intervals: Tensor, shape: list[int]) -> tuple[Tensor, Tensor]:
    """The rows that lie in an interval, and their cells in the flat grid. Raises for bad intervals."""
    (batch, depth, height, width), (starts, lengths) = shape, intervals.long().unbind(1)
    if (outside := (starts < 0) | (lengths < 0) | (starts + lengths > len(coords))).any():
        i = _first(outside)
        raise IndexError(
            f"interval {i} has start {int(starts[i])} and length {int(lengths[i])}, but there are "
            f"{len(coords)} rows"
        )
    interval = torch.repeat_interleave(lengths)
    rows = (
        torch.arange(len(interval), device=coords.device) + (starts + lengths - lengths.cumsum(0))[interval]
    )
    named, limits = coords[rows], [height, width, depth, batch]
    if (outside := ((named < 0) | (named >= constant(limits, named.device))).any(1)).any():
        row = int(rows[_first(outside)])
        raise IndexError(f"row {row} has (x, y, z, batch) {coords[row].tolist()}, outside a grid of {limits}")
    x, y, z, item = named.long().unbind(1)
    cells, begins = ((item * depth + z) * height + x) * width + y, rows == starts[interval]
    if (mixed := (cells != cells.roll(1)) & ~begins).any():
        raise IndexError(
            f"interval {int(interval[_first(mixed)])} holds rows of several cells. Rows must be sorted by "
            "cell, and the lengths come before the starts"
        )
    if len(cells[begins].unique()) < int(begins.sum()):
        raise IndexError("several intervals have the same cell. Rows must be sorted by cell")
    return rows, cells


def reference(x: Tensor, coords: Tensor, intervals: Tensor, shape: list[int]) -> Tensor:
    """`intervals` [I, 2] has starts and lengths, and `shape` is B, D, H, W."""
    rows, cells = locate(coords, intervals, shape)
    return x.new_zeros(math.prod(shape), x.shape[1]).index_add(0, cells, x[rows]).unflatten(0, shape)


def allocate(x: Tensor, coords: Tensor, intervals: Tensor, shape: list[int]) -> Tensors:
    return (x.new_empty((*shape, x.shape[1])),)


_forward_kernel = Kernel("ha_bev_pool_forward")
_backward_kernel = Kernel("ha_bev_pool_backward")


def _operands(x: Tensor, coords: Tensor, intervals: Tensor, shape: list[int]) -> list[Argument]:
    return [struct(*x.shape, len(intervals), *shape), coords.contiguous(), intervals.contiguous()]


def _cpu_forward(outputs: Tensors, x: Tensor, coords: Tensor, intervals: Tensor, shape: list[int]) -> None:
    with explained(locate, coords, intervals, shape):
        _forward_kernel(*_operands(x, coords, intervals, shape), x.contiguous(), outputs[0])


def empty_gradient(x: Tensor, intervals: Tensor) -> Tensor:
    """Zeroed only if some rows lie in no interval."""
    return x.new_empty(x.shape) if intervals[:, 1].sum() == len(x) else x.new_zeros(x.shape)


def _cpu_backward(
    grad: Tensor, stash: Tensors, needs: Needs, x: Tensor, coords: Tensor, intervals: Tensor, shape: list[int]
) -> Grads:
    d_x = empty_gradient(x, intervals)
    with explained(locate, coords, intervals, shape):
        _backward_kernel(*_operands(x, coords, intervals, shape), grad.contiguous(), d_x)
    return d_x, None, None


#: Binds csrc/perception/bev_pool.cpp.
cpu = Kernels(_cpu_forward, _cpu_backward)
operator = Operator(
    "bev_pool", reference, allocate, cpu, linear=True, dtypes=(torch.float32,), gathers=True, opaque=True
)


def _as_int32(values: Tensor) -> Tensor:
    """A value that does not fit stays out of range."""
    return values if values.dtype == torch.int32 else values.long().clamp(-1, 2**31 - 1).int()


def prepare(
    x: Tensor, coords: Tensor, lengths: Tensor, starts: Tensor, shape: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor, list[int]]:
    """The operator's arguments, with their shapes checked."""
    if x.dim() != 2 or not x.is_floating_point():
        raise ValueError(f"x must be floating-point [N, C], got {described(x)}")
    if coords.shape != (len(x), 4) or coords.is_floating_point():
        raise ValueError(f"coords must be integers [{len(x)}, 4], got {described(coords)}")
    if (
        lengths.dim() != 1
        or lengths.shape != starts.shape
        or any(map(torch.is_floating_point, (lengths, starts)))
    ):
        raise ValueError(
            f"lengths and starts must both be integers [I], got {described(lengths)} and {described(starts)}"
        )
    if len(sizes := [int(size) for size in shape]) != 4 or min(sizes) < 0:
        raise ValueError(f"the grid must be four sizes B, D, H and W, got {sizes}")
    return widened(x), _as_int32(coords), _as_int32(torch.stack([starts, lengths], 1)), sizes


def bev_pool(x: Tensor, coords: Tensor, lengths: Tensor, starts: Tensor, shape: Sequence[int]) -> Tensor:
    """BEVFusion's pooling: sums the features of the points in each cell of a bird's-eye-view grid.

    - `x`: `[N, C]`, the points' features. The points of one cell must be adjacent rows.
    - `coords`: integers `[N, 4]`, each point's cell as x, y, z and batch, which index H, W, D and B.
    - `lengths`, `starts`: integers `[I]`, one interval of rows for each occupied cell. Rows that are in no
      interval are left out.
    - `shape`: the grid's sizes B, D, H and W.

    Returns `[B, D, H, W, C]`. Raises IndexError for an interval beyond the rows, a cell outside the grid, an
    interval that holds several cells, or a cell that has several intervals.
    """
    return operator(*prepare(x, coords, lengths, starts, shape)).to(x.dtype)
