"""The experts' activation in Triton. The formulas are those of csrc/transformer/experts.cpp."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from hyperacc.ops.core import launch
from hyperacc.ops.core.operator import Grads, Needs, Tensors
from hyperacc.ops.core.span_gpu import own_span


@triton.jit
def _load_pair(Row, start, width, INTERLEAVED: tl.constexpr, SPAN: tl.constexpr):
    if INTERLEAVED:
        columns = 2 * start + tl.arange(0, 2 * SPAN)
        both = tl.load(Row + columns, columns < 2 * width, other=0.0).to(tl.float32)
        gate, up = tl.split(tl.reshape(both, (SPAN, 2)))
    else:
        columns = start + tl.arange(0, SPAN)
        gate = tl.load(Row + columns, columns < width, other=0.0).to(tl.float32)
        up = tl.load(Row + width + columns, columns < width, other=0.0).to(tl.float32)
    return gate, up


@triton.jit
def _clamped(gate, up, limit):
    """Comparisons keep a NaN, which `tl.minimum` would not."""
    return tl.where(gate > limit, limit, gate), tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))


@triton.jit
def _forward(X, Y, width, linear, cubic, limit, offset, INTERLEAVED: tl.constexpr, SPAN: tl.constexpr):
    row, start = own_span(width, SPAN)
    gate, up = _load_pair(X + 2 * row * width, start, width, INTERLEAVED, SPAN)
    g, u = _clamped(gate, up, limit)
    columns = start + tl.arange(0, SPAN)
    y = g * tl.sigmoid(g * (linear + cubic * g * g)) * (u + offset)
    tl.store(Y + row * width + columns, y, columns < width)


@triton.jit
def _backward(G, X, DX, width, linear, cubic, limit, offset, INTERLEAVED: tl.constexpr, SPAN: tl.constexpr):
    row, start = own_span(width, SPAN)
    gate, up = _load_pair(X + 2 * row * width, start, width, INTERLEAVED, SPAN)
    g, u = _clamped(gate, up, limit)
    columns = start + tl.arange(0, SPAN)
    dy = tl.load(G + row * width + columns, columns < width, other=0.0).to(tl.float32)
    s = tl.sigmoid(g * (linear + cubic * g * g))
    slope = s + g * s * (1.0 - s) * (linear + 3.0 * cubic * g * g)
    dgate = tl.where(gate > limit, 0.0, dy * (u + offset) * slope)
    dup = tl.where(tl.abs(up) > limit, 0.0, dy * g * s)
    DX += 2 * row * width
    if INTERLEAVED:
        pairs = 2 * start + tl.arange(0, 2 * SPAN)
        tl.store(DX + pairs, tl.reshape(tl.join(dgate, dup), (2 * SPAN,)), pairs < 2 * width)
    else:
        tl.store(DX + columns, dgate, columns < width)
        tl.store(DX + width + columns, dup, columns < width)


def _run(kernel: triton.JITFunction, tensors: Tensors, y: Tensor, interleaved: bool, *form: Any) -> None:
    rows, width = y.shape
    launch.run(
        kernel, launch.spans(rows, width), *tensors, width, *form, INTERLEAVED=interleaved, SPAN=launch.SPAN
    )


def forward(outputs: Tensors, x: Tensor, *form: Any) -> None:
    _run(_forward, (x.contiguous(), outputs[0]), outputs[0], *form)


def backward(grad: Tensor, stash: Tensors, needs: Needs, x: Tensor, *form: Any) -> Grads:
    dx = x.new_empty(x.shape)
    _run(_backward, (grad.contiguous(), x.contiguous(), dx), grad, *form)
    return (dx,)
