"""Dynamic scatter: reduces the features of the points that share a cell."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from hyperacc.hardware.native import Kernel
from hyperacc.ops.core.arguments import described, widened
from hyperacc.ops.core.operator import Grads, Kernels, Needs, Operator, Tensors
from hyperacc.ops.perception.keys import from_keys, to_keys

SUM, MEAN, MAX = range(3)


def reference(feats: Tensor, voxel: Tensor, counts: Tensor, mode: int) -> Tensor:
    """`voxel` is each point's row in the result, or -1."""
    points, voxels = feats.shape[0], counts.shape[0]
    if not (points and voxels):
        return feats[:0]
    # Dropped points go to one more row.
    rows = torch.where(voxel < 0, voxels, voxel).long()[:, None].expand_as(feats)
    zeros = feats.new_zeros((voxels + 1, feats.shape[1]))
    if mode != MAX:
        total = zeros.scatter_add(0, rows, feats)[:-1]
        return total / counts[:, None] if mode == MEAN else total
    top = zeros.scatter_reduce(0, rows, feats.detach(), "amax", include_self=False)
    holds = (feats == top.gather(0, rows)) | feats.isnan()
    candidates = torch.where(holds, torch.arange(points, device=feats.device)[:, None], points - 1)
    first = torch.full_like(top, points - 1, dtype=torch.int64).scatter_reduce(0, rows, candidates, "amin")
    return feats.gather(0, first[:-1])


def allocate(feats: Tensor, voxel: Tensor, counts: Tensor, mode: int) -> tuple[Tensor]:
    return (feats.new_empty((counts.shape[0], feats.shape[1])),)


_BAD_INDEX = "a point is mapped to a voxel that does not exist"
_forward_kernel = Kernel("ha_scatter_forward", _BAD_INDEX)
_backward_kernel = Kernel("ha_scatter_backward", _BAD_INDEX)


def _sizes(feats: Tensor, counts: Tensor, mode: int) -> tuple[int, ...]:
    return *feats.shape, len(counts), mode, torch.get_num_threads()


def _cpu_forward(outputs: Tensors, feats: Tensor, voxel: Tensor, counts: Tensor, mode: int) -> None:
    inputs = [t.contiguous() for t in (feats, voxel, counts)]
    _forward_kernel(*inputs, outputs[0], *_sizes(feats, counts, mode))


def _cpu_backward(
    grad: Tensor, stash: Tensors, needs: Needs, feats: Tensor, voxel: Tensor, counts: Tensor, mode: int
) -> Grads:
    inputs, sizes = [t.contiguous() for t in (feats, voxel, counts)], _sizes(feats, counts, mode)
    result, maxima, grad = feats.new_empty(feats.shape), None, grad.contiguous()
    if mode == MAX:
        maxima = torch.empty_like(grad)
        _forward_kernel(*inputs, maxima, *sizes)
        grad = grad.clone()  # the kernel zeroes each gradient once a point has taken it
    _backward_kernel(*inputs, maxima, grad, result, *sizes)
    return result, None, None


#: Binds csrc/perception/scatter.cpp.
cpu = Kernels(_cpu_forward, _cpu_backward)


#: Their positions are the `mode` of the operator.
REDUCTIONS = ("sum", "mean", "max")

operator = Operator("dynamic_scatter", reference, allocate, cpu, dtypes=(torch.float32,), atomic=True)


def group(coors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct rows in ascending order, each row's place among them or -1, and their counts."""
    extents = [max(0, top) + 1 for top in coors.amax(0).tolist()] if len(coors) else []
    valid = coors.amin(1) >= 0
    if not extents or math.prod(extents) >= 2**63:
        distinct, inverse, counts = coors[valid].unique(dim=0, return_inverse=True, return_counts=True)
        voxel = torch.full_like(valid, -1, dtype=torch.int64).masked_scatter(valid, inverse)
        return distinct, voxel.int(), counts.int()
    keys = torch.where(valid, to_keys(coors, extents[1:]), -1)
    keys, voxel, counts = keys.unique(return_inverse=True, return_counts=True)
    dropped = int(keys[0] < 0)
    distinct = from_keys(keys[dropped:], extents[1:]).to(coors.dtype)
    return distinct, (voxel - dropped).int(), counts[dropped:].int()


def mode_of(reduce_type: str) -> int:
    if reduce_type not in REDUCTIONS:
        raise ValueError(f"reduce_type must be one of {REDUCTIONS}, got {reduce_type!r}")
    return REDUCTIONS.index(reduce_type)


def scatter(
    feats: Tensor, coors: Tensor, reduce_type: str, reduce: Callable[..., Tensor]
) -> tuple[Tensor, ...]:
    """The reduced features, and then what `group` returns."""
    if feats.dim() != 2 or not feats.is_floating_point():
        raise ValueError(f"feats must be floating-point [N, C], got {described(feats)}")
    if coors.dim() != 2 or len(coors) != len(feats) or not coors.shape[1] or coors.is_floating_point():
        raise ValueError(f"coors must be integers [{len(feats)}, 3], got {described(coors)}")
    mode, (distinct, voxel, counts) = mode_of(reduce_type), group(coors)
    return reduce(widened(feats), voxel, counts, mode).to(feats.dtype), distinct, voxel, counts


def dynamic_scatter(
    feats: Tensor, coors: Tensor, reduce_type: str = "max", return_map: bool = False
) -> tuple[Tensor, ...]:
    """Reduces the features of all points that lie in the same voxel, as mmcv's `DynamicScatter` does.

    - `feats`: `[N, C]`, the points' features.
    - `coors`: integers `[N, 3]`, each point's voxel, or `[N, 4]` with the batch index first. A point with a
      negative entry is dropped.
    - `reduce_type`: "max", "mean" or "sum". If several points hold a maximum, the first gets the gradient.
    - `return_map`: also return `[N]`, each point's row in the result, or -1 for a dropped point.

    Returns the features `[M, C]` and the coordinates of the M occupied voxels, in ascending order.
    """
    return scatter(feats, coors, reduce_type, operator)[: 3 if return_map else 2]
