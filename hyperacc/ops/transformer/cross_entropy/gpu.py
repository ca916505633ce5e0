"""Cross-entropy in Triton. The formulas are those of csrc/transformer/cross_entropy.cpp."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hyperacc.ops.core import launch
from hyperacc.ops.core.operator import Grads, Needs, Tensors

_NO_REDUCTION = 0


@triton.jit
def _forward(
    X, Target, Loss, Stats, classes, ignore_index, smoothing, SMOOTH: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    X += row * classes
    target = tl.load(Target + row)
    # One pass, rescaling the sum whenever the maximum rises. The maximum starts finite, because a
    # row may begin with -inf.
    row_max = tl.full((), -3.0e38, tl.float32)
    total = tl.full((), 0.0, tl.float32)
    logit_sum = tl.full((), 0.0, tl.float32)
    for start in range(0, classes, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(X + columns, columns < classes, other=float("-inf")).to(tl.float32)
        new_max = tl.maximum(row_max, tl.max(x, 0))
        total = total * tl.exp(row_max - new_max) + tl.sum(tl.exp(x - new_max), 0)
        row_max = new_max
        if SMOOTH:
            logit_sum += tl.sum(tl.where(columns < classes, x, 0.0), 0)
    chosen = tl.load(X + target, (target >= 0) & (target < classes), other=float("nan")).to(tl.float32)
    loss = tl.log(total) + (1.0 - smoothing) * (row_max - chosen)
    if SMOOTH:
        loss += smoothing * (row_max - logit_sum / classes)
    tl.store(Loss + row, tl.where(target == ignore_index, 0.0, loss))
    tl.store(Stats + 2 * row, row_max)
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
    block = min(4096, launch.next_power_of_2(classes))
    return {"BLOCK": block, "num_warps": launch.warps(block)}


def forward(outputs: Tensors, logits: Tensor, target: Tensor, ignore_index: int, smoothing: float) -> None:
    rows, classes = logits.shape
    logits, target = logits.contiguous(), target.contiguous()
    # torch's own kernel rejects a label out of range as it does in stock, with one launch and no wait. It
    # reads one logit a row. Autocast does not know it by this name, and so does not copy the logits.
    torch.ops.aten.nll_loss_forward.default(logits.detach(), target, None, _NO_REDUCTION, ignore_index)
    arguments = logits, target, *outputs, classes, ignore_index, smoothing
    launch.run(_forward, (rows,), *arguments, SMOOTH=smoothing > 0, **_constants(classes))


def backward(
    grad: Tensor,
    stash: Tensors,
    needs: Needs,
    logits: Tensor,
    target: Tensor,
    *settings: float,
    reuse: bool = False,
) -> Grads:
    rows, classes = logits.shape
    result, constants = logits if reuse else logits.new_empty(logits.shape), _constants(classes)
    inputs = (t.contiguous() for t in (grad, logits, target, stash[0]))
    grid = rows, launch.cdiv(classes, constants["BLOCK"])
    launch.run(_backward, grid, *inputs, result, classes, *settings, **constants)
    return (result,)
