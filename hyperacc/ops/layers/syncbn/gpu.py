"""BatchNorm in Triton. A program takes blocks of [values, channels], and no sum needs atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hyperacc.ops.core import launch
from hyperacc.ops.layers.syncbn.reference import Steps, extents


@triton.jit
def _block(block, count, channels, inner, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr):
    """The offsets and the mask of a block of this program's channels, in [outer, channels, inner]."""
    v = tl.cast(block, tl.int64) * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
    c = tl.program_id(1).to(tl.int64) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    return (v // inner * channels + c) * inner + v % inner, (v < count) & (c < channels)


@triton.jit
def _row(Table, row, channels, BLOCK_C: tl.constexpr):
    c = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    return tl.load(Table + row * channels + c, c < channels, other=1.0).to(tl.float32)


@triton.jit
def _put_row(Table, row, values, channels, BLOCK_C: tl.constexpr):
    c = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    tl.store(Table + row * channels + c, values, c < channels)


@triton.jit
def _moments(X, Partial, Counts, count, channels, inner, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr):
    # Sums are taken around the mean of the first block, which avoids catastrophic cancellation.
    part = tl.program_id(0)
    at, mask = _block(part, count, channels, inner, BLOCK_V, BLOCK_C)
    first = tl.load(X + at, mask, other=0.0).to(tl.float32)
    seen = tl.minimum(count - part.to(tl.int64) * BLOCK_V, BLOCK_V)
    centre = tl.sum(first, 0) / seen.to(tl.float32)
    sums = tl.where(mask, first - centre[None, :], 0.0)
    squares = sums * sums
    for block in range(part + tl.num_programs(0), tl.cdiv(count, BLOCK_V), tl.num_programs(0)):
        at, mask = _block(block, count, channels, inner, BLOCK_V, BLOCK_C)
        d = tl.where(mask, tl.load(X + at, mask, other=0.0).to(tl.float32) - centre[None, :], 0.0)
        sums += d
        squares += d * d
        seen += tl.minimum(count - tl.cast(block, tl.int64) * BLOCK_V, BLOCK_V)
    size = seen.to(tl.float32)
    shift = tl.sum(sums, 0) / size
    _put_row(Partial, 2 * part, centre + shift, channels, BLOCK_C)
    _put_row(Partial, 2 * part + 1, tl.sum(squares, 0) / size - shift * shift, channels, BLOCK_C)
    tl.store(Counts + part, size, tl.program_id(1) == 0)


@triton.jit
def _merge(
    Partial, Counts, Stats, parts, channels, stride, count_stride, eps,
    FROM_RSTD: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    # A row of Partial has the means, and then the biased variances or the rstds.
    p = tl.arange(0, BLOCK_P)[:, None]
    c = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    counts = tl.load(Counts + p * count_stride, p < parts, other=0.0)
    mask = (counts > 0) & (c < channels)
    means = tl.load(Partial + p * stride + c, mask, other=0.0)
    variances = tl.load(Partial + p * stride + channels + c, mask, other=1.0)
    if FROM_RSTD:
        variances = 1.0 / (variances * variances) - eps
    count = tl.sum(counts)
    mean = tl.sum(means * (counts / tl.maximum(count, 1.0)), 0)
    gaps = means - mean[None, :]
    spread = tl.sum((tl.where(variances < 0, 0.0, variances) + gaps * gaps) * counts, 0)
    _put_row(Stats, 0, spread / tl.maximum(count - 1, 1.0), channels, BLOCK_C)
    _put_row(Stats, 1, mean, channels, BLOCK_C)
    _put_row(Stats, 2, 1.0 / tl.sqrt(spread / tl.maximum(count, 1.0) + eps), channels, BLOCK_C)
    _put_row(Stats, 3, tl.zeros_like(mean) + count, channels, BLOCK_C)


@triton.jit
def _normalize(
    X, Stats, W, B, Y, count, channels, inner,
    HAS_WEIGHT: tl.constexpr, HAS_BIAS: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    at, mask = _block(tl.program_id(0), count, channels, inner, BLOCK_V, BLOCK_C)
    scale = _row(Stats, 2, channels, BLOCK_C)
    if HAS_WEIGHT:
        scale *= _row(W, 0, channels, BLOCK_C)
    y = (tl.load(X + at, mask, other=0.0).to(tl.float32) - _row(Stats, 1, channels, BLOCK_C)) * scale
    if HAS_BIAS:
        y += _row(B, 0, channels, BLOCK_C)
    tl.store(Y + at, y, mask)


@triton.jit
def _sums(G, X, Stats, Partial, count, channels, inner, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr):
    part = tl.program_id(0)
    mean = _row(Stats, 1, channels, BLOCK_C)
    sums = tl.zeros((BLOCK_V, BLOCK_C), tl.float32)
    products = tl.zeros((BLOCK_V, BLOCK_C), tl.float32)
    for block in range(part, tl.cdiv(count, BLOCK_V), tl.num_programs(0)):
        at, mask = _block(block, count, channels, inner, BLOCK_V, BLOCK_C)
        g = tl.load(G + at, mask, other=0.0).to(tl.float32)
        sums += g
        products += g * (tl.load(X + at, mask, other=0.0).to(tl.float32) - mean)
    _put_row(Partial, 2 * part, tl.sum(sums, 0), channels, BLOCK_C)
    _put_row(Partial, 2 * part + 1, tl.sum(products, 0), channels, BLOCK_C)


@triton.jit
def _input_grad(
    G, X, Stats, W, Sums, DX, count, channels, inner,
    HAS_WEIGHT: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    at, mask = _block(tl.program_id(0), count, channels, inner, BLOCK_V, BLOCK_C)
    scale, total = _row(Stats, 2, channels, BLOCK_C), _row(Stats, 3, channels, BLOCK_C)
    slope = _row(Sums, 1, channels, BLOCK_C) / total * scale * scale
    if HAS_WEIGHT:
        scale *= _row(W, 0, channels, BLOCK_C)
    g = tl.load(G + at, mask, other=0.0).to(tl.float32) - _row(Sums, 0, channels, BLOCK_C) / total
    centred = tl.load(X + at, mask, other=0.0).to(tl.float32) - _row(Stats, 1, channels, BLOCK_C)
    tl.store(DX + at, (g - centred * slope) * scale, mask)


def _run(kernel: triton.JITFunction, x: Tensor, *tensors: Tensor, parts: int = 0, **constants: bool) -> None:
    """Launch with a program for each block of `x`, or with `parts` that share a channel's blocks."""
    grid, sizes, blocks = _plan(x)
    launch.run(kernel, (parts or grid[0], grid[1]), *tensors, *sizes, **constants, **blocks)


def _plan(x: Tensor) -> tuple[tuple[int, int], tuple[int, int, int], dict[str, int]]:
    outer, channels, inner = extents(x)
    block_c = min(64, launch.next_power_of_2(channels)) if inner == 1 else 4
    block_v = 2048 // block_c
    grid = launch.cdiv(outer * inner, block_v), launch.cdiv(channels, block_c)
    return grid, (outer * inner, channels, inner), {"BLOCK_V": block_v, "BLOCK_C": block_c}


def _partial(x: Tensor) -> Tensor:
    """[parts, 2, channels], with enough parts to fill the device."""
    blocks, groups = _plan(x)[0]
    parts = min(blocks, 256, launch.cdiv(4 * launch.processors(x.device), groups))
    return x.new_empty((parts, 2, x.shape[1]), dtype=torch.float32)


def _merged(partial: Tensor, counts: Tensor, channels: int, eps: float, from_rstd: bool) -> Tensor:
    stats = partial.new_empty((4, channels))
    block_p = max(32, launch.next_power_of_2(len(partial)))
    blocks = {"BLOCK_P": block_p, "BLOCK_C": max(1, min(16, 2048 // block_p))}
    sizes = len(partial), channels, partial.stride(0), counts.stride(0)
    grid = 1, launch.cdiv(channels, blocks["BLOCK_C"])
    launch.run(_merge, grid, partial, counts, stats, *sizes, float(eps), FROM_RSTD=from_rstd, **blocks)
    return stats


class _Kernels(Steps):
    def moments(self, x: Tensor, eps: float) -> Tensor:
        partial = _partial(x)
        counts = partial.new_empty(len(partial))
        _run(_moments, x, x, partial, counts, parts=len(partial))
        return _merged(partial, counts, x.shape[1], eps, from_rstd=False)

    def merge(self, messages: Tensor, eps: float) -> Tensor:
        return _merged(messages, messages[:, -1], messages.shape[1] // 2, eps, from_rstd=True)

    def normalize(self, x: Tensor, stats: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        y, parameters = torch.empty_like(x), [stats if p is None else p.contiguous() for p in (weight, bias)]
        constants = {"HAS_WEIGHT": weight is not None, "HAS_BIAS": bias is not None}
        _run(_normalize, x, x, stats, *parameters, y, **constants)
        return y

    def sums(self, grad: Tensor, x: Tensor, stats: Tensor) -> Tensor:
        partial = _partial(x)
        _run(_sums, x, grad, x, stats, partial, parts=len(partial))
        return partial.sum(0)

    def input_grad(
        self, grad: Tensor, x: Tensor, stats: Tensor, weight: Tensor | None, sums: Tensor
    ) -> Tensor:
        dx, scale = torch.empty_like(x), stats if weight is None else weight.contiguous()
        _run(_input_grad, x, grad, x, stats, scale, sums, dx, HAS_WEIGHT=weight is not None)
        return dx


STEPS = _Kernels()
forward, backward = STEPS.forward, STEPS.backward
