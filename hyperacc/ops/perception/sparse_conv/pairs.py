"""Finds which active site feeds which, through each position of a filter. No grid is ever allocated."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hyperacc.hardware.backends import backend_for
from hyperacc.hardware.devices import CPU
from hyperacc.hardware.native import Kernel, struct
from hyperacc.ops.core.arguments import PerAxis, described, per_axis
from hyperacc.ops.perception.keys import from_keys, to_keys

#: A site's key is its index in the dense tensor, and this stands for none. Three of them still fit in int64.
_NOWHERE = -(2**61)
_LAST = torch.iinfo(torch.int64).max


class SitePairs(NamedTuple):
    #: The result's active sites [M, 4], as int32.
    indices: Tensor
    #: [K, 2, N]: for each position of the filter, rows of the input and the result's rows that they feed.
    pairs: Tensor
    #: [K]: how many pairs each position has. The rest of its row in `pairs` is -1.
    counts: Tensor
    spatial_shape: tuple[int, ...]


@dataclass(frozen=True)
class Geometry:
    """A convolution's settings along three axes."""

    shape: tuple[int, ...]
    out_shape: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    submanifold: bool
    transposed: bool

    @classmethod
    def of(
        cls,
        spatial_shape: Sequence[int],
        kernel_size: PerAxis,
        stride: PerAxis,
        padding: PerAxis,
        dilation: PerAxis,
        submanifold: bool,
        transposed: bool,
        out_shape: Sequence[int] | None = None,
    ) -> Geometry:
        shape = per_axis("spatial_shape", spatial_shape, 3, 1)
        kernel = per_axis("kernel_size", kernel_size, 3, 1)
        strides, pads = per_axis("stride", stride, 3, 1), per_axis("padding", padding, 3, 0)
        dilations = per_axis("dilation", dilation, 3, 1)
        if submanifold:
            centred = tuple(k // 2 * d for k, d in zip(kernel, dilations, strict=True))
            return cls(shape, shape, kernel, (1, 1, 1), centred, dilations, True, False)
        if out_shape is None:
            reaches = [d * (k - 1) + 1 - 2 * p for k, p, d in zip(kernel, pads, dilations, strict=True)]
            axes = zip(shape, strides, reaches, strict=True)
            out_shape = [(n - 1) * s + reach if transposed else (n - reach) // s + 1 for n, s, reach in axes]
        out_shape = per_axis("the result's shape", out_shape, 3, 1)
        return cls(shape, out_shape, kernel, strides, pads, dilations, False, transposed)


def check_sites(indices: Tensor, geometry: Geometry, batch_size: int | None = None) -> None:
    if indices.dim() != 2 or indices.shape[1] != 4 or indices.is_floating_point():
        raise ValueError(f"indices must be integers [N, 4] with the batch first, got {described(indices)}")
    if not len(indices):
        return
    lows, highs = torch.stack([indices.amin(0), indices.amax(0)]).tolist()
    limits = [highs[0] + 1 if batch_size is None else batch_size, *geometry.shape]
    if min(lows) < 0 or any(high >= limit for high, limit in zip(highs, limits, strict=True)):
        row = int(((indices < 0) | (indices >= indices.new_tensor(limits))).any(1).nonzero()[0])
        raise IndexError(
            f"site {row} is {indices[row].tolist()}, outside a batch of {limits[0]} with shape {limits[1:]}"
        )
    shapes = geometry.shape, geometry.out_shape
    if any(max(shape) >= 2**31 or limits[0] * math.prod(shape) >= 2**60 for shape in shapes):
        raise ValueError(f"a batch of {limits[0]} with shape {list(max(shapes))} has too many sites")


def _terms(sites: Tensor, geometry: Geometry) -> Tensor:
    """For each axis in turn and each tap along it, its share [N] of the key that each site reaches."""
    shares = []
    for axis, size in enumerate(geometry.out_shape):
        stride, places = geometry.stride[axis], sites[:, axis + 1].long()
        taps = torch.arange(geometry.kernel[axis], device=sites.device)[:, None]
        shifts = taps * geometry.dilation[axis] - geometry.padding[axis]
        if geometry.transposed:
            reached = places * stride + shifts
        elif stride == 1:
            reached = places - shifts
        else:
            reached = (places - shifts) // stride
            reached.masked_fill_(reached * stride + shifts != places, -1)
        outside = (reached < 0) | (reached >= size)
        if axis == 0:
            reached += sites[:, 0].long() * size
        shares.append(reached.mul_(math.prod(geometry.out_shape[axis + 1 :])).masked_fill_(outside, _NOWHERE))
    return torch.cat(shares)


def _each_position(terms: Tensor, kernel: Sequence[int]) -> Tensor:
    """The keys [K, N] that the sites reach, which are negative where there is none."""
    return torch.stack([a + b + c for a, b, c in itertools.product(*terms.split(list(kernel)))])


_reached_kernel = Kernel("ha_sparse_reached")
_pairs_kernel = Kernel("ha_sparse_pairs")


def _reached(terms: Tensor, kernel: Sequence[int], native: bool) -> Tensor:
    if not native:
        keys = _each_position(terms, kernel)
        return keys[keys >= 0]
    keys, found = terms.new_empty(math.prod(kernel) * terms.shape[1]), struct(0)
    _reached_kernel(struct(terms.shape[1], *kernel), terms, keys, found)
    return keys[: found[0]]


def _match(
    terms: Tensor, kernel: Sequence[int], rows: Tensor, targets: Tensor, target_rows: Tensor, native: bool
) -> tuple[Tensor, Tensor]:
    """`targets` are the result's sorted keys. `rows` and `target_rows` lead back from sorted order."""
    targets = torch.cat([targets, targets.new_full((1,), _LAST)])
    target_rows = torch.cat([target_rows, targets.new_full((1,), -1)])
    if native:
        pairs = rows.new_empty((math.prod(kernel), 2, len(rows)), dtype=torch.int32)
        counts = pairs.new_empty(len(pairs))
        _pairs_kernel(struct(len(rows), *kernel), terms, rows, targets, target_rows, pairs, counts)
        return pairs, counts
    keys = _each_position(terms, kernel)
    places = torch.searchsorted(targets, keys)
    found = targets[places] == keys
    # Each position's pairs move to its front, and all others to one more column.
    columns = torch.where(found, found.cumsum(1) - 1, len(rows))
    pairs = rows.new_full((len(keys), 2, len(rows) + 1), -1, dtype=torch.int32)
    pairs[:, 0].scatter_(1, columns, rows.int().expand_as(columns))
    pairs[:, 1].scatter_(1, columns, target_rows.int()[places])
    return pairs[..., :-1].contiguous(), found.sum(1, dtype=torch.int32)


def find_pairs(
    indices: Tensor, geometry: Geometry, batch_size: int | None = None, *, by_reference: bool = False
) -> SitePairs:
    check_sites(indices, geometry, batch_size)
    native = not by_reference and backend_for(indices) == CPU
    keys, rows = to_keys(indices, geometry.shape).sort(stable=True)
    terms = _terms(indices.index_select(0, rows), geometry)
    if geometry.submanifold:
        sites, targets, target_rows = indices.int(), keys, rows
    else:
        targets = _reached(terms, geometry.kernel, native).sort().values.unique_consecutive()
        sites = from_keys(targets, geometry.out_shape).int()
        target_rows = torch.arange(len(targets), device=keys.device)
    pairs, counts = _match(terms, geometry.kernel, rows, targets, target_rows, native)
    return SitePairs(sites, pairs, counts, geometry.out_shape)


def sparse_conv_pairs(
    indices: Tensor,
    spatial_shape: Sequence[int],
    kernel_size: PerAxis = 3,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    *,
    submanifold: bool = False,
    transposed: bool = False,
) -> SitePairs:
    """Finds which input site feeds which output site in a `sparse_conv`, for each tap of the filter.

    - `indices`: integers `[N, 4]`, each active site's batch index and three coordinates.
    - `spatial_shape`: the grid's three sizes. A site outside it raises IndexError.
    - `kernel_size`, `stride`, `padding`, `dilation`: one number, or one for each axis.
    - `submanifold`: the output has the input's own sites. The filter is centred, and `stride` and `padding`
      are ignored. Otherwise the output has a site wherever the filter reaches an active one, in ascending
      order.
    - `transposed`: find the pairs of a transposed convolution.

    Returns a named tuple: the output's `indices` `[M, 4]`, the `pairs` `[taps, 2, N]` of input and output
    rows, their `counts` `[taps]`, and the output's `spatial_shape`.
    """
    geometry = Geometry.of(spatial_shape, kernel_size, stride, padding, dilation, submanifold, transposed)
    return find_pairs(indices, geometry)
