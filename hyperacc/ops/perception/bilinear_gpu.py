"""Bilinear sampling for the Triton kernels of the deformable operators. Importing this needs Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hyperacc.compat.torch.assertions import assert_on_device
from hyperacc.ops.core import launch


@triton.jit
def load_level(Shapes, Starts, index, rows):
    """Height, width and first row of a level, which is empty if it does not fit in `rows`."""
    height, width, start = (
        tl.load(Shapes + 2 * index),
        tl.load(Shapes + 2 * index + 1),
        tl.load(Starts + index),
    )
    fits = (height > 0) & (width > 0) & (height <= rows) & (width <= rows) & (start >= 0) & (start <= rows)
    fits = fits & (start + height * width <= rows)
    height, width = tl.where(fits, height, 0).to(tl.int32), tl.where(fits, width, 0).to(tl.int32)
    return height, width, start


@triton.jit
def _flag_misfit(Shapes, Starts, Fit, rows):
    height, _, _ = load_level(Shapes, Starts, tl.program_id(0), rows)
    if height == 0:  # Triton 3.0's interpreter ignores a scalar mask that is false
        tl.store(Fit, 0)


def assert_levels_fit(shapes: Tensor, starts: Tensor, rows: int) -> None:
    """One kernel makes the comparisons, which would take a dozen of torch's launches."""
    fit = starts.new_ones((), dtype=torch.int32)
    launch.run(_flag_misfit, (starts.numel(),), shapes.contiguous(), starts.contiguous(), fit, rows)
    assert_on_device(fit, "a level's shape and start do not fit in the rows of the features")


@triton.jit
def cell(x, size):
    """The pixel before a normalised coordinate and the distance from it, as grid_sample rounds them."""
    position = ((x - 0.5) + 0.5) * size - 0.5
    position = tl.where((position >= -1.0) & (position < size), position, -2.0)
    left = tl.floor(position)
    return left.to(tl.int32), position - left


@triton.jit
def corner(left, top, across, down, height, width, CORNER: tl.constexpr):
    """One of four neighbours: its row in the level, if it is on the map, and its weights along x and y."""
    column, line = left + CORNER % 2, top + CORNER // 2
    inside = (column >= 0) & (column < width) & (line >= 0) & (line < height)
    share_x = across if CORNER % 2 else 1.0 - across
    share_y = down if CORNER // 2 else 1.0 - down
    return line.to(tl.int64) * width + column, inside, share_x, share_y
