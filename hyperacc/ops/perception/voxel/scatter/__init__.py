"""Dynamic scatter: reduces the features of the points that share a cell."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from hyperacc.ops.core.operator import Operator

#: Their positions are the `mode` of the operator.
REDUCTIONS = ("sum", "mean", "max")

operator = Operator(
    "dynamic_scatter",
    __name__,
    "Tensor feats, Tensor voxel, Tensor counts, int mode",
    dtypes=(torch.float32,),
    atomic=True,
)


def group(coors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct rows in ascending order, each row's place among them or -1, and their counts."""
    extents = [max(0, top) + 1 for top in coors.amax(0).tolist()] if len(coors) else []
    valid = coors.amin(1) >= 0
    if not extents or math.prod(extents) >= 2**63:
        distinct, inverse, counts = coors[valid].unique(dim=0, return_inverse=True, return_counts=True)
        voxel = torch.full_like(valid, -1, dtype=torch.int64).masked_scatter(valid, inverse)
        return distinct, voxel.int(), counts.int()
    # As one integer a row, which sorts many times faster than rows do.
    keys = coors[:, 0].long()
    for column, extent in zip(coors.unbind(1)[1:], extents[1:], strict=True):
        keys = torch.add(column, keys, alpha=extent)
    keys, voxel, counts = torch.where(valid, keys, -1).unique(return_inverse=True, return_counts=True)
    dropped = int(keys[0] < 0)
    keys, columns = keys[dropped:], []
    for extent in extents[::-1]:
        columns.append(keys % extent)
        keys = keys // extent
    return torch.stack(columns[::-1], 1).to(coors.dtype), (voxel - dropped).int(), counts[dropped:].int()


def mode_of(reduce_type: str) -> int:
    if reduce_type not in REDUCTIONS:
        raise ValueError(f"reduce_type must be one of {REDUCTIONS}, got {reduce_type!r}")
    return REDUCTIONS.index(reduce_type)


def widened(feats: Tensor) -> Tensor:
    return feats.to(torch.promote_types(feats.dtype, torch.float32))


def scatter(
    feats: Tensor, coors: Tensor, reduce_type: str, reduce: Callable[..., Tensor]
) -> tuple[Tensor, ...]:
    """The reduced features, and then what `group` returns."""
    if feats.dim() != 2 or not feats.is_floating_point():
        raise ValueError(f"feats must be floating-point [N, C], got {feats.dtype}{list(feats.shape)}")
    if coors.dim() != 2 or len(coors) != len(feats) or not coors.shape[1] or coors.is_floating_point():
        raise ValueError(f"coors must be integers [{len(feats)}, 3], got {coors.dtype}{list(coors.shape)}")
    mode, (distinct, voxel, counts) = mode_of(reduce_type), group(coors)
    return reduce(widened(feats), voxel, counts, mode).to(feats.dtype), distinct, voxel, counts


def dynamic_scatter(
    feats: Tensor, coors: Tensor, reduce_type: str = "max", return_map: bool = False
) -> tuple[Tensor, ...]:
    """The "max", "mean" or "sum" of feats [N, C] for each distinct row of coors [N, 3], and those rows.

    Rows come in ascending order, and those with a negative entry are dropped. A leading column of batch
    numbers works too. Where several points hold a maximum, the first gets its gradient. `return_map` adds
    each point's row in the result, or -1.
    """
    return scatter(feats, coors, reduce_type, operator)[: 3 if return_map else 2]
