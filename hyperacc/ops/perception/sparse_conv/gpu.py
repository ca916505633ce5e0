"""Sparse convolution in Triton. A program multiplies some pairs of one position, and adds atomically."""

import triton
import triton.language as tl
from torch import Tensor

from hyperacc.ops.core import launch
from hyperacc.ops.core.operator import Grads, Needs, Tensors
from hyperacc.ops.perception.sparse_conv import check_pairs

#: The pairs in one product, and those whose products a program sums for the filters' gradient.
_PAIRS, _SLAB = 32, 1024


@triton.jit
def _load_pairs(Pairs, position, first, count, room, side, PAIRS: tl.constexpr):
    """The source's and the target's rows, and which of them count."""
    pair = first + tl.arange(0, PAIRS)
    source = tl.load(Pairs + (2 * position + side) * room + pair, pair < count, other=0)
    target = tl.load(Pairs + (2 * position + 1 - side) * room + pair, pair < count, other=0)
    return source.to(tl.int64), target.to(tl.int64), pair < count


@triton.jit
def _convolve(
    Source, Filters, Pairs, Counts, Target, room, side, depth, width,
    PAIRS: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    first, position = tl.program_id(0) * PAIRS, tl.program_id(1).to(tl.int64)
    count = tl.load(Counts + position)
    if first < count:
        source, target, live = _load_pairs(Pairs, position, first, count, room, side, PAIRS)
        column = (tl.program_id(2) * WIDTH + tl.arange(0, WIDTH))[None, :]
        total = tl.zeros((PAIRS, WIDTH), tl.float32)
        for start in range(0, depth, DEPTH):
            k = start + tl.arange(0, DEPTH)
            x = tl.load(
                Source + source[:, None] * depth + k[None, :], live[:, None] & (k[None, :] < depth), 0.0
            )
            at = (position * depth + k[:, None]) * width + column
            weight = tl.load(Filters + at, (k[:, None] < depth) & (column < width), 0.0)
            total = tl.dot(x, weight, total, input_precision="ieee")
        inside = live[:, None] & (column < width)
        tl.atomic_add(Target + target[:, None] * width + column, total, inside, sem="relaxed")


@triton.jit
def _correlate(
    Source, Target, Pairs, Counts, DFilters, room, side, depth, width,
    SLAB: tl.constexpr, PAIRS: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    begin, position = tl.program_id(0) * SLAB, tl.program_id(1).to(tl.int64)
    end = tl.minimum(begin + SLAB, tl.load(Counts + position))
    if begin < end:
        k = (tl.program_id(2) // tl.cdiv(width, WIDTH) * DEPTH + tl.arange(0, DEPTH))[:, None]
        column = (tl.program_id(2) % tl.cdiv(width, WIDTH) * WIDTH + tl.arange(0, WIDTH))[None, :]
        total = tl.zeros((DEPTH, WIDTH), tl.float32)
        for first in range(begin, end, PAIRS):
            source, target, live = _load_pairs(Pairs, position, first, end, room, side, PAIRS)
            x = tl.load(Source + source[None, :] * depth + k, live[None, :] & (k < depth), 0.0)
            grad = tl.load(Target + target[:, None] * width + column, live[:, None] & (column < width), 0.0)
            total = tl.dot(x, grad, total, input_precision="ieee")
        inside = (k < depth) & (column < width)
        tl.atomic_add(DFilters + (position * depth + k) * width + column, total, inside, sem="relaxed")


def _blocks(depth: int, width: int) -> dict[str, int]:
    """`tl.dot` needs at least 16 along each axis."""
    return {"PAIRS": _PAIRS, "DEPTH": 16 if depth <= 16 else 32, "WIDTH": 16 if width <= 16 else 32}


def _add_products(
    source: Tensor, filters: Tensor, pairs: Tensor, counts: Tensor, target: Tensor, side: int
) -> None:
    (positions, depth, width), room = filters.shape, pairs.shape[2]
    blocks = _blocks(depth, width)
    grid = launch.cdiv(room, _PAIRS), positions, launch.cdiv(width, blocks["WIDTH"])
    tensors = (t.contiguous() for t in (source, filters, pairs, counts))
    launch.run(_convolve, grid, *tensors, target, room, side, depth, width, **blocks)


def forward(
    outputs: Tensors,
    features: Tensor,
    filters: Tensor,
    pairs: Tensor,
    counts: Tensor,
    rows: int,
    inverse: bool,
) -> None:
    check_pairs(features, pairs, counts, rows, inverse)
    _add_products(features, filters, pairs, counts, outputs[0].zero_(), int(inverse))


def backward(
    grad: Tensor,
    stash: Tensors,
    needs: Needs,
    features: Tensor,
    filters: Tensor,
    pairs: Tensor,
    counts: Tensor,
    rows: int,
    inverse: bool,
) -> Grads:
    check_pairs(features, pairs, counts, rows, inverse)
    d_features = d_filters = None
    if needs[0]:
        d_features = features.new_zeros(features.shape)
        _add_products(grad, filters.mT, pairs, counts, d_features, int(not inverse))
    if needs[1]:
        (positions, depth, width), room = filters.shape, pairs.shape[2]
        d_filters, blocks = filters.new_zeros(filters.shape), _blocks(depth, width)
        tiles = launch.cdiv(depth, blocks["DEPTH"]) * launch.cdiv(width, blocks["WIDTH"])
        tensors = (t.contiguous() for t in (features, grad, pairs, counts))
        grid, sizes = (launch.cdiv(room, _SLAB), positions, tiles), (room, int(inverse), depth, width)
        launch.run(_correlate, grid, *tensors, d_filters, *sizes, SLAB=_SLAB, **blocks)
    return d_features, d_filters, None, None
