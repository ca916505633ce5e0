"""RMSNorm in Triton. The formulas are those of csrc/transformer/rmsnorm.cpp."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hyperacc.ops.core import launch
from hyperacc.ops.core.operator import Grads, Needs, Tensors
from hyperacc.ops.transformer.rmsnorm import dtypes

#: A row up to this width stays in registers. A wider one is read twice, in pieces.
_WIDEST = 8192


@triton.jit
def _scale(W, columns, mask, offset, HAS_WEIGHT: tl.constexpr):
    if HAS_WEIGHT:
        return tl.load(W + columns, mask, other=0.0).to(tl.float32) + offset
    else:
        return tl.full(columns.shape, 1.0, tl.float32)


@triton.jit
def _forward(
    X, W, Y, Rstd, width, eps, offset,
    HAS_WEIGHT: tl.constexpr, ROUND: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    X += row * width
    Y += row * width
    columns = tl.arange(0, BLOCK)
    first = tl.load(X + columns, columns < width, other=0.0).to(tl.float32)
    squares = first * first
    if WIDE:
        for start in range(BLOCK, width, BLOCK):
            x = tl.load(X + start + columns, start + columns < width, other=0.0).to(tl.float32)
            squares += x * x
    rstd = 1.0 / tl.sqrt(tl.sum(squares, 0) / width + eps)
    tl.store(Rstd + row, rstd)
    scale = _scale(W, columns, columns < width, offset, HAS_WEIGHT)
    tl.store(Y + columns, scale * (first * rstd).to(ROUND).to(tl.float32), columns < width)
    if WIDE:
        for start in range(BLOCK, width, BLOCK):
            mask = start + columns < width
            x = tl.load(X + start + columns, mask, other=0.0).to(tl.float32)
            scale = _scale(W, start + columns, mask, offset, HAS_WEIGHT)
            tl.store(Y + start + columns, scale * (x * rstd).to(ROUND).to(tl.float32), mask)


@triton.jit
def _row_means(G, X, W, Rstd, Mean, width, offset, HAS_WEIGHT: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        mask = columns < width
        g = tl.load(G + row * width + columns, mask, other=0.0).to(tl.float32)
        x = tl.load(X + row * width + columns, mask, other=0.0).to(tl.float32)
        total += g * _scale(W, columns, mask, offset, HAS_WEIGHT) * x
    tl.store(Mean + row, tl.sum(total, 0) * tl.load(Rstd + row) / width)


@triton.jit
def _backward(
    G, X, W, Rstd, Mean, DX, Partial, rows, width, offset,
    HAS_WEIGHT: tl.constexpr, WEIGHT_GRAD: tl.constexpr, ROUND: tl.constexpr,
    BLOCK: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    # Each program sums the weight's gradient over its own rows, so no atomics are needed.
    program = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < width
    scale = _scale(W, columns, mask, offset, HAS_WEIGHT)
    dscale = tl.zeros((BLOCK,), tl.float32)
    for row in range(program, rows, tl.num_programs(0)):
        start = tl.cast(row, tl.int64) * width
        rstd = tl.load(Rstd + row)
        g = tl.load(G + start + columns, mask, other=0.0).to(tl.float32)
        normed = tl.load(X + start + columns, mask, other=0.0).to(tl.float32) * rstd
        if WEIGHT_GRAD:
            dscale += g * normed.to(ROUND).to(tl.float32)
        h = g * scale
        if WIDE:
            mean = tl.load(Mean + row)
        else:
            mean = tl.sum(h * normed, 0) / width
        tl.store(DX + start + columns, (h - normed * mean) * rstd, mask)
    if WEIGHT_GRAD:
        tl.store(Partial + program.to(tl.int64) * width + columns, dscale, mask)


def _constants(x: Tensor, weight: Tensor | None, cast: str) -> dict[str, object]:
    wide = x.shape[-1] > _WIDEST
    block = _WIDEST // 2 if wide else triton.next_power_of_2(x.shape[-1])
    return {
        "HAS_WEIGHT": weight is not None,
        "ROUND": launch.DTYPES[dtypes(x, weight, cast)[0]],
        "BLOCK": block,
        "WIDE": wide,
        "num_warps": launch.warps(block, per_thread=8),
    }


def forward(outputs: Tensors, x: Tensor, weight: Tensor | None, eps: float, offset: float, cast: str) -> None:
    y, rstd = outputs
    inputs = x.contiguous(), (x if weight is None else weight.contiguous())
    constants = _constants(x, weight, cast)
    launch.run(_forward, (rstd.numel(),), *inputs, y, rstd, x.shape[-1], eps, offset, **constants)


def backward(
    grad: Tensor,
    stash: Tensors,
    needs: Needs,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float,
    cast: str,
) -> Grads:
    rstd = stash[0].contiguous()
    rows, width = rstd.numel(), x.shape[-1]
    inputs = grad.contiguous(), x.contiguous(), (x if weight is None else weight.contiguous()), rstd
    constants = _constants(x, weight, cast)
    means = rstd
    if constants["WIDE"]:
        means = torch.empty_like(rstd)
        shared = {key: constants[key] for key in ("HAS_WEIGHT", "BLOCK", "num_warps")}
        launch.run(_row_means, (rows,), *inputs, means, width, offset, **shared)
    grid = min(rows, 4 * launch.processors(x.device)), triton.cdiv(width, constants["BLOCK"])
    dx = x.new_empty(x.shape)
    partial = rstd.new_empty((grid[0], width)) if needs[1] else rstd
    sizes = rows, width, offset
    launch.run(_backward, grid, *inputs, means, dx, partial, *sizes, WEIGHT_GRAD=needs[1], **constants)
    return dx, partial.sum(0).to(weight.dtype) if needs[1] and weight is not None else None
