"""RMSNorm in Triton. The formulas are those of csrc/transformer/rmsnorm.cpp."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hyperacc.ops.core import launch
from hyperacc.ops.core.operator import Grads, Needs, Tensors
from hyperacc.ops.transformer.rmsnorm import dtypes

#: A row up to this width stays in registers. A wider one is read twice, in pieces.
_WIDEST = 8192
#: A program takes as many narrow rows at a time as make up so many values.
_TILE = 2048


@triton.jit
def _scale(W, columns, mask, offset, HAS_WEIGHT: tl.constexpr):
    if HAS_WEIGHT:
        return tl.load(W + columns, mask, other=0.0).to(tl.float32) + offset
    else:
        return tl.full(columns.shape, 1.0, tl.float32)


@triton.jit
def _forward(
    X, W, Y, Rstd, rows, width, eps, offset,
    HAS_WEIGHT: tl.constexpr, ROUND: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    X += row * width
    Y += row * width
    columns = tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (columns < width)
    first = tl.load(X + columns, mask, other=0.0).to(tl.float32)
    squares = first * first
    if WIDE:
        for start in range(BLOCK, width, BLOCK):
            x = tl.load(X + start + columns, start + columns < width, other=0.0).to(tl.float32)
            squares += x * x
    rstd = 1.0 / tl.sqrt(tl.sum(squares, 1)[:, None] / width + eps)
    tl.store(Rstd + row, rstd, row < rows)
    scale = _scale(W, columns, columns < width, offset, HAS_WEIGHT)
    tl.store(Y + columns, scale * (first * rstd).to(ROUND).to(tl.float32), mask)
    if WIDE:
        for start in range(BLOCK, width, BLOCK):
            inside = start + columns < width
            x = tl.load(X + start + columns, inside, other=0.0).to(tl.float32)
            scale = _scale(W, start + columns, inside, offset, HAS_WEIGHT)
            tl.store(Y + start + columns, scale * (x * rstd).to(ROUND).to(tl.float32), inside)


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
    ROWS: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    # Each program sums the weight's gradient over its own rows, so no atomics are needed.
    program = tl.program_id(0)
    columns = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    scale = _scale(W, columns, columns < width, offset, HAS_WEIGHT)
    dscale = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(program * ROWS, rows, tl.num_programs(0) * ROWS):
        row = (tl.cast(first, tl.int64) + tl.arange(0, ROWS))[:, None]
        mask, at = (row < rows) & (columns < width), row * width + columns
        rstd = tl.load(Rstd + row, row < rows, other=0.0)
        g = tl.load(G + at, mask, other=0.0).to(tl.float32)
        normed = tl.load(X + at, mask, other=0.0).to(tl.float32) * rstd
        if WEIGHT_GRAD:
            dscale += g * normed.to(ROUND).to(tl.float32)
        h = g * scale
        if WIDE:
            mean = tl.load(Mean + row)
        else:
            mean = tl.sum(h * normed, 1)[:, None] / width
        tl.store(DX + at, (h - normed * mean) * rstd, mask)
    if WEIGHT_GRAD:
        tl.store(
            Partial + program.to(tl.int64) * width + columns, tl.sum(dscale, 0)[None, :], columns < width
        )


@functools.cache
def _constants(width: int, has_weight: bool, rounded: torch.dtype) -> dict[str, Any]:
    block = _WIDEST // 2 if width > _WIDEST else launch.next_power_of_2(width)
    rows = max(1, _TILE // block)
    return {
        "HAS_WEIGHT": has_weight,
        "ROUND": launch.DTYPES[rounded],
        "ROWS": rows,
        "BLOCK": block,
        "WIDE": width > _WIDEST,
        "num_warps": launch.warps(rows * block, per_thread=8),
    }


def forward(outputs: Tensors, x: Tensor, weight: Tensor | None, eps: float, offset: float, cast: str) -> None:
    y, rstd = outputs
    inputs = x.contiguous(), (x if weight is None else weight.contiguous())
    rows, width = rstd.numel(), x.shape[-1]
    constants = _constants(width, weight is not None, dtypes(x, weight, cast)[0])
    grid = (launch.cdiv(rows, constants["ROWS"]),)
    launch.run(_forward, grid, *inputs, y, rstd, rows, width, eps, offset, **constants)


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
    constants = _constants(width, weight is not None, dtypes(x, weight, cast)[0])
    means = rstd
    if constants["WIDE"]:
        means = torch.empty_like(rstd)
        shared = {key: constants[key] for key in ("HAS_WEIGHT", "BLOCK", "num_warps")}
        launch.run(_row_means, (rows,), *inputs, means, width, offset, **shared)
    tiles = launch.cdiv(rows, constants["ROWS"])
    grid = min(tiles, 4 * launch.processors(x.device)), launch.cdiv(width, constants["BLOCK"])
    dx = torch.empty_like(inputs[1])
    partial = rstd.new_empty(grid[0], width) if needs[1] else rstd
    sizes = rows, width, offset
    launch.run(_backward, grid, *inputs, means, dx, partial, *sizes, WEIGHT_GRAD=needs[1], **constants)
    return dx, torch.sum(partial, 0).to(dtype=weight.dtype) if needs[1] and weight is not None else None
