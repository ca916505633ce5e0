"""An output layer and its cross-entropy, a few rows at a time, so that the logits never exist whole."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hyperacc.compat.torch.modes import is_transformed
from hyperacc.hardware.backends import autocast_dtype, backend_for
from hyperacc.hardware.devices import REFERENCE
from hyperacc.ops.core.operator import OPERATORS, Grads, Kernels, Needs, Operator, Tensors
from hyperacc.ops.transformer.cross_entropy import allocate as allocate_row_losses
from hyperacc.ops.transformer.cross_entropy import check, cross_entropy, normalize
from hyperacc.ops.transformer.cross_entropy import reference as row_losses
from hyperacc.ops.transformer.linear_cross_entropy.chunks import Scoring, in_chunks
from hyperacc.ops.transformer.linear_cross_entropy.projection import Projection, Term, chunks_of, scaled

__all__ = ["linear_cross_entropy"]


def reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    smoothing: float,
    own_gemm: bool,
    wanted: list[bool],
) -> Tensor:
    return row_losses(torch.nn.functional.linear(x, weight, bias), target, ignore_index, smoothing).sum()


def allocate(x: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, ...]:
    """The loss, and its gradients in float32 where they are wanted."""
    shapes, wanted = (x.shape, weight.shape, weight.shape[:1]), others[-1]
    grads = (
        x.new_empty(shape if want else 0, dtype=torch.float32)
        for shape, want in zip(shapes, wanted, strict=True)
    )
    return x.new_empty((), dtype=torch.float32), *grads


def forward(
    outputs: Tensors,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    smoothing: float,
    own_gemm: bool,
    wanted: Sequence[bool],
) -> None:
    """The loop over chunks of rows: matrix products around the device's cross-entropy kernels.

    `wanted` says which of the gradients of x, weight and bias to compute on the way.
    """
    kernels = OPERATORS["cross_entropy"].kernels(x.device)
    (total, *grads), settings = outputs, (ignore_index, smoothing)
    totals = [grad if want else None for grad, want in zip(grads, wanted, strict=True)]
    projection = Projection(Term(x, weight, bias), totals, own_gemm)
    total.zero_()
    with torch.autocast(x.device.type, enabled=False):
        for part in chunks_of(x, weight):
            logits, labels = projection.logits(part), target[part]
            losses, stats = allocate_row_losses(logits, labels, *settings)
            kernels.forward((losses, stats), logits, labels, *settings)
            total += losses.sum()
            if any(wanted):
                # The gradient of the sum, not of the mean, which would underflow in float16.
                kernels.backward(losses.fill_(1), (stats,), None, logits, labels, *settings, reuse=True)
                projection.add_gradient(part, logits)
            del logits  # before the next chunk's are made
    projection.finish()


def backward(grad: Tensor, stash: Tensors, needs: Needs, *arguments: Any) -> Grads:
    *given, wanted = arguments
    dtype, needs = given[0].dtype, needs[:3]
    if any(wanted):
        return [
            scaled(part, grad, dtype) if needed else None for part, needed in zip(stash, needs, strict=True)
        ]
    again: list[Any] = [*given, needs]
    forward(outputs := allocate(*again), *again)
    return [part.mul_(grad) if part.dtype == dtype else scaled(part, grad, dtype) for part in outputs[1:]]


_operator = Operator("linear_cross_entropy", reference, allocate, Kernels(forward, backward), stash=3)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    num_items_in_batch: Tensor | int | None = None,
    recompute: bool = False,
    own_gemm: bool = True,
) -> Tensor:
    """`cross_entropy(F.linear(x, weight, bias), target)` in chunks, which never holds all the logits.

    - `x`: `[..., D]`, the hidden states.
    - `weight`, `bias`: `[classes, D]` and `[classes]`, the output layer.
    - `target`, `ignore_index`, `reduction`, `label_smoothing`, `num_items_in_batch`: as in `cross_entropy`.
    - `recompute`: compute the logits again in backward, as `reduction="none"` always does. That takes a third
      more arithmetic. Otherwise the gradients are computed during forward, and one of the weight's size is
      held until backward.
    - `own_gemm`: False uses torch's matmul, even on a CPU where hyperacc's is faster.

    Returns a scalar, or `[...]` for `reduction="none"`.
    """
    if (
        weight.dim() != 2
        or x.shape[-1:] != weight.shape[1:]
        or (bias is not None and bias.shape != weight.shape[:1])
    ):
        got = ", ".join(str(list(t.shape)) for t in (x, weight, bias) if t is not None)
        raise ValueError(f"expected x [..., D], weight [classes, D] and bias [classes], got {got}")
    check(x.shape[:-1], target, reduction, label_smoothing)
    if (dtype := autocast_dtype(x)) and x.dtype != torch.float64:
        x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    if not x.is_floating_point() or any(t is not None and t.dtype != x.dtype for t in (weight, bias)):
        raise ValueError(
            f"x, weight and bias must have one floating-point dtype, got {x.dtype} and {weight.dtype}"
        )
    rows, labels = x.reshape(target.numel(), x.shape[-1]), target.flatten()
    is_summed, now = reduction != "none", torch.is_grad_enabled() and not recompute
    # Without a kernel the operator would hold all the logits. The compiler and torch.func need it so.
    has_kernel = backend_for(rows, weight, bias) != REFERENCE
    can_chunk = not (torch.compiler.is_compiling() or is_transformed()) and type(rows) is Tensor
    if is_summed and (has_kernel or not can_chunk):
        wanted = [now and t is not None and t.requires_grad for t in (x, weight, bias)]
        total = _operator(rows, weight, bias, labels, ignore_index, float(label_smoothing), own_gemm, wanted)
        return normalize(total, target, ignore_index, reduction, num_items_in_batch)

    def losses(logits: Sequence[Tensor], wanted: Tensor) -> Tensor:
        return cross_entropy(
            logits[0], wanted, ignore_index=ignore_index, reduction="none", label_smoothing=label_smoothing
        )

    if not can_chunk:
        return losses([torch.nn.functional.linear(x, weight, bias)], target)
    scoring = Scoring(
        losses, is_summed=is_summed, is_eager=is_summed and now, own_gemm=own_gemm, is_wasteful=not has_kernel
    )
    result = in_chunks(scoring, [Term(rows, weight, bias)], labels)
    if is_summed:
        return normalize(result, target, ignore_index, reduction, num_items_in_batch)
    return result.view(target.shape)
