"""The reductions of dynamic scatter in Triton. A program takes a block of points."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hyperacc.compat.torch.assertions import assert_on_device
from hyperacc.ops.core import launch
from hyperacc.ops.core.operator import Grads, Needs, Tensors
from hyperacc.ops.perception.voxel.scatter import MAX, MEAN


@triton.jit
def _block(Voxel, points, channels, voxels, POINTS: tl.constexpr, CHANNELS: tl.constexpr):
    """The points, their voxels, offsets among the points' and the voxels' values, and the masks of both."""
    point = (tl.program_id(0).to(tl.int64) * POINTS + tl.arange(0, POINTS))[:, None]
    channel = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    voxel = tl.load(Voxel + point, point < points, other=-1).to(tl.int64)
    exists = (point < points) & (channel < channels)
    kept = exists & (voxel >= 0) & (voxel < voxels)
    return point, voxel, point * channels + channel, voxel * channels + channel, exists, kept


@triton.jit
def _reduce(
    Feats, Voxel, Out, points, channels, voxels,
    IS_MAX: tl.constexpr, POINTS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    _, _, source, target, _, kept = _block(Voxel, points, channels, voxels, POINTS, CHANNELS)
    values = tl.load(Feats + source, kept, other=0.0)
    if IS_MAX:
        # Triton compares the bits, and its versions differ on NaN. So NaN is written as a large integer.
        tl.atomic_max(Out + target, values, kept & (values == values), sem="relaxed")
        nan = tl.full((POINTS, CHANNELS), 0x7FC00000, tl.int32)
        tl.atomic_max(
            (Out + target).to(tl.pointer_type(tl.int32)), nan, kept & (values != values), sem="relaxed"
        )
    else:
        tl.atomic_add(Out + target, values, kept, sem="relaxed")


@triton.jit
def _find_first(
    Feats, Voxel, Top, First, points, channels, voxels, POINTS: tl.constexpr, CHANNELS: tl.constexpr
):
    point, _, source, target, _, kept = _block(Voxel, points, channels, voxels, POINTS, CHANNELS)
    values = tl.load(Feats + source, kept, other=0.0)
    holds = (values == tl.load(Top + target, kept, other=0.0)) | (values != values)
    tl.atomic_min(First + target, tl.broadcast_to(point, (POINTS, CHANNELS)), kept & holds, sem="relaxed")


@triton.jit
def _spread(
    Grad, Voxel, First, Out, points, channels, voxels,
    IS_MAX: tl.constexpr, POINTS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    point, _, source, target, exists, kept = _block(Voxel, points, channels, voxels, POINTS, CHANNELS)
    grad = tl.load(Grad + target, kept, other=0.0)
    if IS_MAX:
        grad = tl.where(tl.load(First + target, kept, other=-1) == point, grad, 0.0)
    tl.store(Out + source, grad, exists)


def _run(
    kernel: triton.JITFunction, feats: Tensor, counts: Tensor, *tensors: Tensor, **constants: bool
) -> None:
    wide = min(128, launch.next_power_of_2(feats.shape[1]))
    grid = launch.cdiv(len(feats), 1024 // wide), launch.cdiv(feats.shape[1], wide)
    tensors = tuple(t.contiguous() for t in tensors)
    blocks = {"POINTS": 1024 // wide, "CHANNELS": wide}
    launch.run(kernel, grid, *tensors, *feats.shape, len(counts), **constants, **blocks)


def forward(outputs: Tensors, feats: Tensor, voxel: Tensor, counts: Tensor, mode: int) -> None:
    result = outputs[0].fill_(-torch.inf if mode == MAX else 0)
    _run(_reduce, feats, counts, feats, voxel, result, IS_MAX=mode == MAX)
    if mode == MEAN:
        result.div_(counts[:, None])


def backward(
    grad: Tensor, stash: Tensors, needs: Needs, feats: Tensor, voxel: Tensor, counts: Tensor, mode: int
) -> Grads:
    # Forward's map is always our own, but mmcv's interface takes this one from the caller.
    assert_on_device(voxel.max() < len(counts), "a point is mapped to a voxel that does not exist")
    result, first = feats.new_empty(feats.shape), voxel
    if mode == MAX:
        top, first = grad.new_empty(grad.shape), grad.new_full(grad.shape, len(feats), dtype=torch.int64)
        forward([top], feats, voxel, counts, mode)
        _run(_find_first, feats, counts, feats, voxel, top, first)
    shares = grad / counts[:, None] if mode == MEAN else grad
    _run(_spread, feats, counts, shares, voxel, first, result, IS_MAX=mode == MAX)
    return result, None, None
