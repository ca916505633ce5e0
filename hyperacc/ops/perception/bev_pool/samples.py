"""Sample calls of BEV pooling."""

import math
from typing import Any

import torch
from torch import Tensor

from hyperacc import ops
from hyperacc.ops.core.samples import Case, Maker, Sample


def sort_by_cell(coords: Tensor, shape: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The coords in BEVFusion's order, and their intervals' lengths and starts."""
    (batch, depth, _, width), (x, y, z, item) = shape, coords.unbind(1)
    ranks, order = (((x * width + y) * depth + z) * batch + item).sort()
    lengths = ranks.unique_consecutive(return_counts=True)[1]
    return coords[order].int(), lengths.int(), (lengths.cumsum(0) - lengths).int()


def arguments(make: Maker, rows: int, channels: int, shape: list[int]) -> tuple[Tensor, ...]:
    """Those of `ops.bev_pool`, without the shape."""
    coords = torch.stack([make.integers(shape[axis], rows) for axis in (2, 3, 1, 0)], 1)
    return make(rows, channels), *sort_by_cell(coords, shape)


def _sample(make: Maker, rows: int, channels: int, shape: list[int], skipped: int = 0) -> tuple[Any, ...]:
    x, coords, lengths, starts = arguments(make, rows, channels, shape)
    return x, coords, torch.stack([starts, lengths], 1)[skipped:], shape


SAMPLES = (
    Sample("cameras", lambda make: _sample(make, 90, 80, [2, 1, 2, 3])),
    Sample("odd", lambda make: _sample(make, 7, 3, [1, 2, 3, 2], skipped=1)),
    Sample("empty", lambda make: _sample(make, 0, 4, [1, 1, 2, 2])),
)


def bev_pool(make: Maker, scale: int = 1) -> Case:
    """BEVFusion: 6 cameras of 70 degrees, 118 depths of 32 x 88 pixels, 80 channels, 360 x 360 cells."""
    shape = [scale, 1, 360, 360]
    counts = (scale, 6, 118, 32, 88)
    item, camera, step, _, column = torch.meshgrid(
        *(torch.arange(count, device=make.device) for count in counts), indexing="ij"
    )
    heading, ahead = camera * math.pi / 3, 1 + 0.5 * step
    aside = ahead * (column / 87 - 0.5) * 2 * math.tan(math.radians(35))
    x, y = ahead * heading.cos() - aside * heading.sin(), ahead * heading.sin() + aside * heading.cos()
    coords = torch.stack([((x + 54) / 0.3).floor(), ((y + 54) / 0.3).floor(), 0 * item, item], -1).long()
    coords = coords[((coords[..., :2] >= 0) & (coords[..., :2] < 360)).all(-1)]
    coords, lengths, starts = sort_by_cell(coords, shape)
    cells = (coords[:, 3].long() * 360 + coords[:, 0]) * 360 + coords[:, 1]
    features = make(len(coords), 80)
    return Case(
        [features],
        lambda x: x.new_zeros(math.prod(shape), 80).index_add_(0, cells, x).unflatten(0, shape),
        lambda x: ops.bev_pool(x, coords, lengths, starts, shape),
        2 * features.nbytes + (math.prod(shape) + len(starts)) * features[0].nbytes,
    )


BENCHMARKS = {"bev_pool": bev_pool}
