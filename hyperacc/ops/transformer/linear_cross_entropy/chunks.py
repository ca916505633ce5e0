"""The loop over chunks of rows: matrix products around a backend's cross-entropy kernels."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hyperacc.compat.torch.onednn import cpu_multiplies
from hyperacc.ops.layers.matmul import gemm
from hyperacc.ops.transformer.cross_entropy import reference as cross_entropy
from hyperacc.ops.transformer.linear_cross_entropy import reference


def rows_at_a_time(x: Tensor, weight: Tensor) -> int:
    """An eighth of the logits or less, but enough rows to repay each pass over the weight."""
    return max(256, min(len(x) // 8, (1 << 28) // len(weight)))


def forward(
    kernels: ModuleType,
    outputs: Sequence[Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    smoothing: float,
    own_gemm: bool,
    wanted: Sequence[bool],
) -> None:
    """`wanted` says which of the gradients of x, weight and bias to compute on the way."""
    (total, dx, dweight, dbias), settings = outputs, (ignore_index, smoothing)
    if x.is_cpu and not cpu_multiplies(x.dtype):
        x, weight, bias = x.float(), weight.float(), None if bias is None else bias.float()
    own = own_gemm and x.is_cpu and x.dtype == torch.float32 and x.numel() > 0 and gemm.is_ahead_of_torch()
    step = rows_at_a_time(x, weight) // (1 if any(wanted) else 2)
    for accumulator in (total, dweight, dbias):
        accumulator.zero_()
    with torch.autocast(x.device.type, enabled=False):
        for start in range(0, len(x), step):
            rows, labels = x[start : start + step].contiguous(), target[start : start + step]
            logits = (
                gemm.multiply(rows, weight.t(), bias)
                if own
                else torch.nn.functional.linear(rows, weight, bias)
            )
            losses, stats = cross_entropy.allocate(logits, labels, *settings)
            kernels.forward((losses, stats), logits, labels, *settings)
            total += losses.sum()
            if not any(wanted):
                continue
            # The gradient of the sum, not of the mean, which would underflow in float16.
            (grad,) = kernels.backward(losses.fill_(1), (stats,), None, logits, labels, *settings, reuse=True)
            if wanted[0]:
                part = gemm.multiply(grad, weight) if own else grad @ weight
                dx[start : start + step] = part
            if wanted[1] and own:
                gemm.multiply(grad.t(), rows, add_to=dweight)
            elif wanted[1] and grad.dtype == dweight.dtype:
                dweight.addmm_(grad.t(), rows)
            elif wanted[1]:
                dweight += grad.t() @ rows
            if wanted[2]:
                dbias += grad.sum(0, dtype=torch.float32)
            del logits, grad  # before the next chunk's are made


def backward(
    kernels: ModuleType, grad: Tensor, stash: Sequence[Tensor], needs: Sequence[bool], *arguments: Any
) -> list[Tensor | None]:
    *given, wanted = arguments
    dtype, needs = given[0].dtype, needs[:3]
    if any(wanted):
        return [
            (part * grad).to(dtype) if needed else None for part, needed in zip(stash, needs, strict=True)
        ]
    again: list[Any] = [*given, needs]
    forward(kernels, outputs := reference.allocate(*again), *again)
    return [part.mul_(grad).to(dtype) for part in outputs[1:]]
