"""Dropout in Triton, with the hash of the reference."""

import triton
import triton.language as tl
from torch import Tensor

from hyperacc.ops.core import launch
from hyperacc.ops.core.operator import Grads, Needs, Tensors
from hyperacc.ops.transformer.dropout import threshold


@triton.jit
def _dropout(X, Residual, Y, Seed, count, least, scale, ADD: tl.constexpr, SPAN: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * SPAN
    index = start + tl.arange(0, SPAN)
    mask = index < count
    seed = tl.load(Seed)
    high_key = ((seed >> 32) + (start >> 32)).to(tl.uint32)
    h = (index.to(tl.uint32) ^ seed.to(tl.uint32)) * tl.full((), 0xED5AD4BB, tl.uint32)
    h = ((h ^ (h >> 16)) + high_key) * tl.full((), 0xAC4C1B51, tl.uint32)
    hashed = (h ^ (h >> 15)) * tl.full((), 0x31848BAB, tl.uint32)
    y = tl.load(X + index, mask, other=0.0).to(tl.float32)
    y *= tl.where((hashed >> 1).to(tl.int32) >= least, scale, 0.0)
    if ADD:
        y += tl.load(Residual + index, mask, other=0.0).to(tl.float32)
    tl.store(Y + index, y, mask)


def forward(outputs: Tensors, x: Tensor, residual: Tensor | None, seed: Tensor, p: float) -> None:
    tensors = x.contiguous(), x if residual is None else residual.contiguous(), outputs[0], seed
    scalars = x.numel(), threshold(p), 1 / (1 - p)
    grid = launch.spans(1, x.numel())
    launch.run(_dropout, grid, *tensors, *scalars, ADD=residual is not None, SPAN=launch.SPAN)


def backward(
    grad: Tensor, stash: Tensors, needs: Needs, x: Tensor, residual: None, seed: Tensor, p: float
) -> Grads:
    results = [grad.new_empty(grad.shape)]
    forward(results, grad, None, seed, p)
    return results
