"""Cross-entropy that keeps only two numbers a row for backward, beside the logits."""

import torch
from torch import Tensor

from hyperacc.compat.torch.tensors import read_address
from hyperacc.hardware.native import Kernel
from hyperacc.ops.core.arguments import described, sent_to, widened
from hyperacc.ops.core.operator import Grads, Kernels, Needs, Operator, Tensors

__all__ = ["cross_entropy"]


def reference(logits: Tensor, target: Tensor, ignore_index: int, smoothing: float) -> Tensor:
    logs = widened(logits).log_softmax(-1)
    losses = torch.nn.functional.nll_loss(logs, target, ignore_index=ignore_index, reduction="none")
    if not smoothing:
        return losses
    return (1 - smoothing) * losses - smoothing * logs.mean(-1).masked_fill(target == ignore_index, 0)


def allocate(logits: Tensor, target: Tensor, ignore_index: int, smoothing: float) -> tuple[Tensor, Tensor]:
    rows = logits.shape[0]
    return logits.new_empty(rows, dtype=torch.float32), logits.new_empty((rows, 2), dtype=torch.float32)


_forward_kernel = Kernel("ha_cross_entropy_forward")
_backward_kernel = Kernel("ha_cross_entropy_backward")


def _cpu_forward(
    outputs: Tensors, logits: Tensor, target: Tensor, ignore_index: int, smoothing: float
) -> None:
    logits, target = logits.contiguous(), target.contiguous()
    settings = ignore_index, smoothing, logits.dtype
    _forward_kernel(read_address(logits), target, *outputs, *logits.shape, *settings)


def _cpu_backward(
    grad: Tensor,
    stash: Tensors,
    needs: Needs,
    logits: Tensor,
    target: Tensor,
    *settings: float,
    reuse: bool = False,
) -> Grads:
    """With `reuse`, the logits are the caller's own contiguous scratch, and become their gradient."""
    result = logits if reuse else logits.new_empty(logits.shape)
    grad, logits, target, stats = (t.contiguous() for t in (grad, logits, target, stash[0]))
    inputs = grad, read_address(logits), target, stats
    _backward_kernel(*inputs, result, *logits.shape, *settings, logits.dtype)
    return (result,)


#: Binds csrc/transformer/cross_entropy.cpp.
cpu = Kernels(_cpu_forward, _cpu_backward)


REDUCTIONS = ("mean", "sum", "none")

_operator = Operator("cross_entropy", reference, allocate, cpu, stash=1)


def into_gradient(
    logits: Tensor, target: Tensor, grad: Tensor, ignore_index: int, smoothing: float
) -> Tensor:
    """The rows' losses. Contiguous logits, for which there is a kernel, become their own gradient."""
    kernels, settings = _operator.kernels(logits.device), (ignore_index, smoothing)
    losses, stats = allocate(logits, target, *settings)
    kernels.forward((losses, stats), logits, target, *settings)
    kernels.backward(grad, (stats,), None, logits, target, *settings, reuse=True)
    return losses


def check(rows: torch.Size, target: Tensor, reduction: str, label_smoothing: float) -> None:
    if target.dtype != torch.int64 or target.shape != rows:
        raise ValueError(f"target must be int64 of shape {list(rows)}, got {described(target)}")
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {REDUCTIONS}, got {reduction!r}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {label_smoothing}")


def normalize(
    total: Tensor, target: Tensor, ignore_index: int, reduction: str, items: Tensor | int | None
) -> Tensor:
    if items is not None:
        return total / (sent_to(items, total.device) if isinstance(items, Tensor) else items)
    if reduction == "sum":
        return total
    # With every target ignored the mean is NaN and the gradients are zero, as in torch.
    count = (target != ignore_index).sum()
    return total / count.clamp(min=1) + torch.where(count > 0, 0.0, torch.nan)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    num_items_in_batch: Tensor | int | None = None,
) -> Tensor:
    """A fused `F.cross_entropy`, with the classes on the last axis.

    - `logits`: `[..., classes]`.
    - `target`: int64 class indices `[...]`. One out of range raises IndexError on CPU, and fails a
      device-side assertion on a GPU.
    - `ignore_index`, `reduction`, `label_smoothing`: as in torch.
    - `num_items_in_batch`: if given, "mean" and "sum" both return the sum divided by this number, as
      transformers does for gradient accumulation.

    Returns a scalar, or `[...]` for `reduction="none"`, in at least float32.
    """
    if not logits.is_floating_point() or logits.dim() == 0:
        raise ValueError(f"logits must be floating-point with a class axis, got {described(logits)}")
    check(logits.shape[:-1], target, reduction, label_smoothing)
    rows = logits.reshape(target.numel(), logits.shape[-1])
    losses = _operator(rows, target.flatten(), ignore_index, float(label_smoothing))
    if reduction == "none":
        return losses.view(target.shape)
    return normalize(losses.sum(), target, ignore_index, reduction, num_items_in_batch)
