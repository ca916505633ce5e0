"""Cross-entropy in Triton. The formulas are those of csrc/transformer/cross_entropy.cpp."""

# mypy: disable-error-code="no-untyped-def"
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from hyperacc.ops.core import launch


@triton.jit
def _forward(
    X, Target, Loss, Stats, classes, ignore_index, smoothing, SMOOTH: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    X += row * classes
    target = tl.load(Target + row)
    # One pass, rescaling the sum whenever the maximum rises. The maximum starts finite, because a
    # row may begin with -inf.
    top = tl.full((), -3.0e38, tl.float32)
    total = tl.full((), 0.0, tl.float32)
    plain = tl.full((), 0.0, tl.float32)
    for start in range(0, classes, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(X + columns, columns < classes, other=float("-inf")).to(tl.float32)
        raised = tl.maximum(top, tl.max(x, 0))
        total = total * tl.exp(top - raised) + tl.sum(tl.exp(x - raised), 0)
        top = raised
        if SMOOTH:
            plain += tl.sum(tl.where(columns < classes, x, 0.0), 0)
    chosen = tl.load(X + target, (target >= 0) & (target < classes), other=float("nan")).to(tl.float32)
    loss = tl.log(total) + (1.0 - smoothing) * (top - chosen)
    if SMOOTH:
        loss += smoothing * (top - plain / classes)
    tl.store(Loss + row, tl.where(target == ignore_index, 0.0, loss))
    tl.store(Stats + 2 * row, top)
    tl.store(Stats + 2 * row + 1, total)


@triton.jit
def _backward(G, X, Target, Stats, DX, classes, ignore_index, smoothing, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < classes
    target = tl.load(Target + row)
    if target == ignore_index:
        # NaN where the softmax is, as in torch.
        tl.store(DX + row * classes + columns, 0.0 / tl.load(Stats + 2 * row + 1), mask)
    else:
        x = tl.load(X + row * classes + columns, mask, other=float("-inf")).to(tl.float32)
        softmax = tl.exp(x - tl.load(Stats + 2 * row)) / tl.load(Stats + 2 * row + 1)
        wanted = tl.where(columns == target, 1.0 - smoothing, 0.0) + smoothing / classes
        grad = tl.where((target >= 0) & (target < classes), tl.load(G + row), float("nan"))
        tl.store(DX + row * classes + columns, grad * (softmax - wanted), mask)


def _constants(classes: int) -> dict[str, int]:
    block = min(4096, triton.next_power_of_2(classes))
    return {"BLOCK": block, "num_warps": launch.warps(block)}


def forward(outputs: Sequence[Tensor], logits: Tensor, target: Tensor, *settings: Any) -> None:
    rows, classes = logits.shape
    tensors = logits.contiguous(), target.contiguous(), *outputs
    launch.run(_forward, (rows,), *tensors, classes, *settings, SMOOTH=settings[1] > 0, **_constants(classes))


def backward(
    grad: Tensor, stash: Any, needs: Any, logits: Tensor, target: Tensor, *settings: Any, reuse: bool = False
) -> Any:
    rows, classes = logits.shape
    result, constants = logits if reuse else logits.new_empty(logits.shape), _constants(classes)
    inputs = (t.contiguous() for t in (grad, logits, target, stash[0]))
    grid = rows, triton.cdiv(classes, constants["BLOCK"])
    launch.run(_backward, grid, *inputs, result, classes, *settings, **constants)
    return (result,)
