"""The softmax and sigmoid focal losses."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperacc.compat.torch.assertions import assert_on_device
from hyperacc.hardware.native import Kernel
from hyperacc.ops.core.arguments import described, widened
from hyperacc.ops.core.operator import Grads, Kernels, Needs, Operator, Tensors
from hyperacc.ops.transformer.cross_entropy import REDUCTIONS

__all__ = ["sigmoid_focal_loss", "softmax_focal_loss"]


def _power(base: Tensor, gamma: float) -> Tensor:
    """With a finite gradient at zero, which `pow` lacks for gamma below 1."""
    return base.clamp(min=torch.finfo(base.dtype).tiny) ** gamma


def check_classes(target: Tensor, classes: int, softmax: bool) -> None:
    """The sigmoid form has one more class, the background."""
    beyond = (target >= classes + (not softmax)).any()
    if not target.is_cpu or torch.compiler.is_compiling():
        assert_on_device(~beyond, "focal_loss: a class in target is out of range")
    elif beyond:
        raise IndexError(f"focal_loss: class {int(target.max())} is out of range for {classes} classes")


def reference(
    logits: Tensor, target: Tensor, weight: Tensor | None, gamma: float, alpha: float, softmax: bool
) -> Tensor:
    x, classes = widened(logits), logits.shape[1]
    if target.is_floating_point():
        return _binary(x, target.to(x.dtype), gamma, alpha)
    check_classes(target, classes, softmax)
    is_class = (target >= 0) & (target < classes)
    chosen = target.clamp(0, classes - 1)
    ones = torch.ones_like(x[:, 0])
    scale = ones if weight is None else torch.where(is_class, weight.to(x.dtype)[chosen], 1)
    if not softmax:
        wanted = (target[:, None] == torch.arange(classes, device=x.device)) & is_class[:, None]
        return _binary(x, wanted.to(x.dtype), gamma, alpha) * scale[:, None]
    log_p = x.masked_fill(target[:, None] < 0, 0).log_softmax(1).gather(1, chosen[:, None])[:, 0]
    return (-alpha * scale * _power(-log_p.expm1(), gamma) * log_p).masked_fill(target < 0, 0)


def _binary(x: Tensor, y: Tensor, gamma: float, alpha: float) -> Tensor:
    entropy = -y * F.logsigmoid(x) - (1 - y) * F.logsigmoid(-x)
    losses = entropy * _power((1 - y) * x.sigmoid() + y * (-x).sigmoid(), gamma)
    return losses if alpha < 0 else losses * (alpha * y + (1 - alpha) * (1 - y))


def allocate(
    logits: Tensor, target: Tensor, weight: Tensor | None, gamma: float, alpha: float, softmax: bool
) -> tuple[Tensor]:
    return (logits.new_empty(logits.shape[: 1 if softmax else 2], dtype=torch.float32),)


_BAD_INDEX = "a class in target is out of range"
_softmax = Kernel("ha_softmax_focal_loss", _BAD_INDEX)
_sigmoid = Kernel("ha_sigmoid_focal_loss", _BAD_INDEX)


def _run_on_cpu(
    grad: Tensor | None,
    result: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    gamma: float,
    alpha: float,
    softmax: bool,
) -> None:
    labels = (None, target.float()) if target.is_floating_point() else (target, None)
    inputs = (logits, *labels, None if weight is None else weight.float(), grad)
    tensors = (None if t is None else t.contiguous() for t in inputs)
    kernel = _softmax if softmax else _sigmoid
    kernel(*tensors, result, *logits.shape, gamma, alpha, logits.dtype)


def both_passes(run: Callable[..., None]) -> tuple[Callable[..., None], Callable[..., Grads]]:
    """Forward and backward from `run(grad, result, *arguments)`, which gives the losses if `grad` is None."""

    def forward(outputs: Tensors, *arguments: Any) -> None:
        run(None, outputs[0], *arguments)

    def backward(grad: Tensor, stash: Tensors, needs: Needs, logits: Tensor, *rest: Any) -> Grads:
        result = logits.new_empty(logits.shape)
        run(grad, result, logits, *rest)
        return result, None, None

    return forward, backward


#: Binds csrc/perception/focal_loss.cpp.
cpu = Kernels(*both_passes(_run_on_cpu))


#: The losses, at least float32: [N] with `softmax`, and otherwise [N, C]. For the sigmoid form the target may
#: also be probabilities [N, C], and a negative alpha means no balancing.
operator = Operator("focal_loss", reference, allocate, cpu)


def check(logits: Tensor, target: Tensor, gamma: float, weight: Tensor | None, reduction: str) -> None:
    if logits.dim() != 2 or not logits.shape[1] or not logits.is_floating_point():
        raise ValueError(f"input must be floating-point [N, C], got {described(logits)}")
    if target.dtype != torch.int64 or target.shape != logits.shape[:1]:
        raise ValueError(f"target must be int64 of shape [{len(logits)}], got {described(target)}")
    if weight is not None and weight.shape != logits.shape[1:]:
        raise ValueError(f"weight must have shape [{logits.shape[1]}], got {list(weight.shape)}")
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {REDUCTIONS}, got {reduction!r}")
    if not gamma >= 0:
        raise ValueError(f"gamma must not be negative, got {gamma}")


def reduced(losses: Tensor, reduction: str) -> Tensor:
    """The mean is over rows, and is zero where there are none."""
    divisor = max(1, len(losses)) if reduction == "mean" else 1
    return losses if reduction == "none" else losses.sum() / divisor


def _loss(
    softmax: bool,
    logits: Tensor,
    target: Tensor,
    gamma: float,
    alpha: float,
    weight: Tensor | None,
    reduction: str,
) -> Tensor:
    check(logits, target, gamma, weight, reduction)
    weight = None if weight is None else weight.detach().to(torch.promote_types(logits.dtype, torch.float32))
    losses = operator(logits, target, weight, float(gamma), float(alpha), softmax)
    return reduced(losses, reduction).to(logits.dtype)


def softmax_focal_loss(
    input: Tensor,
    target: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The focal loss `-alpha * weight[t] * (1 - p)**gamma * log(p)`, where `p = softmax(input)[t]`.

    - `input`: `[N, C]`, the logits.
    - `target`: int64 `[N]`, each row's class t. A negative class gives a loss of zero. One of C or more
      raises IndexError on CPU, and fails a device-side assertion on a GPU.
    - `weight`: `[C]`, a factor for each class.
    - `reduction`: "mean" divides the sum by N, "sum" returns the sum, and "none" returns `[N]`.
    """
    return _loss(True, input, target, gamma, alpha, weight, reduction)


def sigmoid_focal_loss(
    input: Tensor,
    target: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """RetinaNet's focal loss, with one sigmoid for each class.

    - `input`: `[N, C]`, the logits.
    - `target`: int64 `[N]`, class indices. Class C or a negative class means background. One above C raises
      IndexError on CPU, and fails a device-side assertion on a GPU.
    - `gamma`: the exponent that lowers the loss of easy examples.
    - `alpha`: the factor for the target class. The other classes get `1 - alpha`. Negative: no such factor.
    - `weight`: `[C]`. Each row is scaled by the weight of its target class, and background by 1.
    - `reduction`: "mean" divides the sum by N, "sum" returns the sum, and "none" returns `[N, C]`.
    """
    return _loss(False, input, target, gamma, alpha, weight, reduction)
