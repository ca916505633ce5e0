"""Activations in Triton, alone or gated. The formulas are those of csrc/transformer/gated_mlp.cpp."""

import triton
import triton.language as tl
from torch import Tensor

from hyperacc.ops.core import launch
from hyperacc.ops.core.operator import Grads, Needs, Tensors
from hyperacc.ops.core.span_gpu import own_span
from hyperacc.ops.transformer.gated_mlp import operands

_LINEAR = tl.constexpr(1.5957691216)
_CUBIC = tl.constexpr(1.5957691216 * 0.044715)


@triton.jit
def _sigmoid_factor(x, GELU: tl.constexpr):
    if GELU:
        return tl.sigmoid(x * (_LINEAR + _CUBIC * x * x))
    else:
        return tl.sigmoid(x)


@triton.jit
def _forward(
    X, Up, Y, width, x_stride, up_stride, GELU: tl.constexpr, GATED: tl.constexpr, SPAN: tl.constexpr
):
    row, start = own_span(width, SPAN)
    columns = start + tl.arange(0, SPAN)
    mask = columns < width
    x = tl.load(X + row * x_stride + columns, mask, other=0.0).to(tl.float32)
    y = x * _sigmoid_factor(x, GELU)
    if GATED:
        y *= tl.load(Up + row * up_stride + columns, mask, other=0.0).to(tl.float32)
    tl.store(Y + row * width + columns, y, mask)


@triton.jit
def _backward(
    G, X, Up, DX, DUp, width, x_stride, up_stride,
    GELU: tl.constexpr, GATED: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    row, start = own_span(width, SPAN)
    columns = start + tl.arange(0, SPAN)
    mask = columns < width
    g = tl.load(G + row * width + columns, mask, other=0.0).to(tl.float32)
    x = tl.load(X + row * x_stride + columns, mask, other=0.0).to(tl.float32)
    s = _sigmoid_factor(x, GELU)
    if GATED:
        tl.store(DUp + row * width + columns, g * x * s, mask)
        g *= tl.load(Up + row * up_stride + columns, mask, other=0.0).to(tl.float32)
    spread = x * s * (1.0 - s)
    if GELU:
        spread *= _LINEAR + 3.0 * _CUBIC * x * x
    tl.store(DX + row * width + columns, g * (s + spread), mask)


def _run(
    kernel: triton.JITFunction, grad: Tensors, gate: Tensor, up: Tensor | None, out: Tensors, gelu: bool
) -> None:
    (x, other), (rows, *sizes) = operands(gate, up)
    tensors = *grad, x, x if other is None else other, *out
    constants = {"GELU": gelu, "GATED": up is not None, "SPAN": launch.SPAN}
    launch.run(kernel, launch.spans(rows, sizes[0]), *tensors, *sizes, **constants)


def forward(outputs: Tensors, gate: Tensor, up: Tensor | None = None, gelu: bool = True) -> None:
    _run(_forward, (), gate, up, outputs, gelu)


def backward(
    grad: Tensor, stash: Tensors, needs: Needs, gate: Tensor, up: Tensor | None = None, gelu: bool = True
) -> Grads:
    dgate = gate.new_empty(gate.shape)
    results = dgate, dgate if up is None else up.new_empty(up.shape)
    _run(_backward, (grad.contiguous(),), gate, up, results, gelu)
    return results
