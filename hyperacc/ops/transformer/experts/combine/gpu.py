"""The experts' weighted sum in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hyperacc.ops.core import launch
from hyperacc.ops.core.operator import Grads, Needs, Tensors
from hyperacc.ops.core.span_gpu import own_span


@triton.jit
def _forward(Rows, Weights, Positions, Count, Y, choices, width, WEIGHTED: tl.constexpr, SPAN: tl.constexpr):
    token, start = own_span(width, SPAN)
    columns = start + tl.arange(0, SPAN)
    count = tl.load(Count)
    total = tl.zeros((SPAN,), tl.float32)
    for choice in range(choices):
        row = tl.load(Positions + token * choices + choice)
        end = tl.where(row < count, width, 0)  # a row that went to no expert is not read
        values = tl.load(Rows + row * width + columns, columns < end, other=0.0).to(tl.float32)
        if WEIGHTED:
            values *= tl.load(Weights + token * choices + choice).to(tl.float32)
        total += values
    tl.store(Y + token * width + columns, total, columns < width)


@triton.jit
def _backward(
    G, Rows, Weights, Positions, Count, DRows, DWeights, choices, width,
    WEIGHTED: tl.constexpr, WEIGHT_GRAD: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    slot = tl.program_id(0).to(tl.int64)
    row = tl.load(Positions + slot)
    end = tl.where(row < tl.load(Count), width, 0)
    products = tl.zeros((SPAN,), tl.float32)
    for start in range(0, width, SPAN):
        columns = start + tl.arange(0, SPAN)
        mask = columns < end
        dy = tl.load(G + slot // choices * width + columns, mask, other=0.0).to(tl.float32)
        if WEIGHT_GRAD:
            products += dy * tl.load(Rows + row * width + columns, mask, other=0.0).to(tl.float32)
        if WEIGHTED:
            dy *= tl.load(Weights + slot).to(tl.float32)
        tl.store(DRows + row * width + columns, dy, columns < width)
    if WEIGHT_GRAD:
        tl.store(DWeights + slot, tl.sum(products, 0))


def _inputs(rows: Tensor, weights: Tensor | None, positions: Tensor, count: Tensor) -> Tensors:
    return rows.contiguous(), rows if weights is None else weights.contiguous(), positions.contiguous(), count


def forward(outputs: Tensors, rows: Tensor, weights: Tensor | None, positions: Tensor, count: Tensor) -> None:
    (tokens, choices), width = positions.shape, rows.shape[1]
    arguments = *_inputs(rows, weights, positions, count), outputs[0], choices, width
    launch.run(
        _forward, launch.spans(tokens, width), *arguments, WEIGHTED=weights is not None, SPAN=launch.SPAN
    )


def backward(
    grad: Tensor,
    stash: Tensors,
    needs: Needs,
    rows: Tensor,
    weights: Tensor | None,
    positions: Tensor,
    count: Tensor,
) -> Grads:
    drows = rows.new_empty(rows.shape)
    dweights = drows if weights is None else torch.empty_like(weights, memory_format=torch.contiguous_format)
    arguments = grad.contiguous(), *_inputs(rows, weights, positions, count), drows, dweights
    constants = {"WEIGHTED": weights is not None, "WEIGHT_GRAD": needs[1], "SPAN": launch.SPAN}
    launch.run(_backward, (len(rows),), *arguments, positions.shape[1], rows.shape[1], **constants)
    return drows, dweights
