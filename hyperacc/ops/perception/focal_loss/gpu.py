"""The focal losses in Triton. The formulas are those of csrc/perception/focal_loss.cpp."""

import triton
import triton.language as tl
from torch import Tensor

from hyperacc.ops.core import launch
from hyperacc.ops.perception.focal_loss import both_passes, check_classes


@triton.jit
def _power(base, gamma):
    return tl.exp(gamma * tl.log(tl.maximum(base, 1.1754944e-38)))


@triton.jit
def _scale(Weight, target, live, classes, WEIGHTED: tl.constexpr):
    scale = tl.full(target.shape, 1.0, tl.float32)
    if WEIGHTED:
        scale = tl.load(Weight + target, live & (target >= 0) & (target < classes), other=1.0).to(tl.float32)
    return scale


@triton.jit
def _softmax(
    X, Target, Weight, Grad, Out, rows, classes, gamma, alpha,
    BACKWARD: tl.constexpr, WEIGHTED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    target = tl.load(Target + row, live, other=-1)
    chosen = tl.load(X + row * classes + target, (target >= 0) & (target < classes), other=0.0).to(tl.float32)
    top, rest = tl.maximum(chosen, -3.0e38), tl.zeros((ROWS,), tl.float32)
    for start in range(0, classes, BLOCK):
        column = (start + tl.arange(0, BLOCK))[None, :]
        x = tl.load(
            X + row[:, None] * classes + column, live[:, None] & (column < classes), other=float("-inf")
        )
        x = tl.where(column == target[:, None], float("-inf"), x.to(tl.float32))
        raised = tl.maximum(top, tl.max(x, 1))
        rest = rest * tl.exp(top - raised) + tl.sum(tl.exp(x - raised[:, None]), 1)
        top = raised
    total = rest + tl.exp(chosen - top)
    q = rest / total
    ratio = tl.where(q < 0.01, -1.0 - q * (0.5 + q / 3), (chosen - top - tl.log(total)) / tl.maximum(q, 0.01))
    scale = alpha * _scale(Weight, target, live, classes, WEIGHTED) * _power(q, gamma)
    if BACKWARD:
        p = tl.exp(chosen - top) / total
        slope = (tl.load(Grad + row, live, other=0.0) * scale * (gamma * p * ratio - 1.0))[:, None]
        for start in range(0, classes, BLOCK):
            column = (start + tl.arange(0, BLOCK))[None, :]
            at, mask = row[:, None] * classes + column, live[:, None] & (column < classes)
            share = tl.exp(tl.load(X + at, mask, other=0.0).to(tl.float32) - top[:, None]) / total[:, None]
            found = slope * tl.where(column == target[:, None], q[:, None], -share)
            tl.store(Out + at, tl.where(target[:, None] < 0, 0.0, found), mask)
    else:
        tl.store(Out + row, tl.where(target < 0, 0.0, -scale * ratio * q), live)


@triton.jit
def _sigmoid(
    X, Target, Weight, Grad, Out, rows, classes, gamma, alpha,
    BACKWARD: tl.constexpr, WEIGHTED: tl.constexpr, SOFT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = at < tl.cast(rows, tl.int64) * classes
    x = tl.load(X + at, live, other=0.0).to(tl.float32)
    if SOFT:
        y, scale = tl.load(Target + at, live, other=0.0).to(tl.float32), 1.0
    else:
        target = tl.load(Target + at // classes, live, other=-1)
        y, scale = (target == at % classes).to(tl.float32), _scale(Weight, target, live, classes, WEIGHTED)
    small = tl.exp(-tl.abs(x))
    p, q = tl.where(x >= 0, 1.0, small) / (1 + small), tl.where(x >= 0, small, 1.0) / (1 + small)
    tail = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    entropy = tl.where(x >= 0, x * (1 - y), -x * y) + tail
    miss = p * (1 - y) + q * y
    found = scale * tl.where(alpha < 0, 1.0, alpha * y + (1 - alpha) * (1 - y)) * _power(miss, gamma)
    if BACKWARD:
        slope = (
            p * (1 - y) - q * y + gamma * entropy * (1 - 2 * y) * (p * q / tl.maximum(miss, 1.1754944e-38))
        )
        tl.store(Out + at, tl.load(Grad + at, live, other=0.0) * found * slope, live)
    else:
        tl.store(Out + at, found * entropy, live)


def _run(
    grad: Tensor | None,
    result: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    gamma: float,
    alpha: float,
    softmax: bool,
) -> None:
    if not target.is_floating_point():
        check_classes(target, logits.shape[1], softmax)
    inputs = [(logits if t is None else t).contiguous() for t in (logits, target, weight, grad)]
    constants: dict[str, int] = {"BACKWARD": grad is not None, "WEIGHTED": weight is not None}
    if softmax:
        block = min(1024, launch.next_power_of_2(logits.shape[1]))
        constants |= {"ROWS": 1024 // block, "BLOCK": block}
        kernel, programs = _softmax, launch.cdiv(len(logits), constants["ROWS"])
    else:
        constants |= {"SOFT": target.is_floating_point(), "BLOCK": launch.SPAN}
        kernel, programs = _sigmoid, launch.cdiv(logits.numel(), launch.SPAN)
    launch.run(kernel, (programs,), *inputs, result, *logits.shape, gamma, alpha, **constants)


forward, backward = both_passes(_run)
