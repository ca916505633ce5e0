"""The summed loss of an output layer in plain PyTorch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from hyperacc.ops.transformer.cross_entropy import reference as cross_entropy


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    smoothing: float,
    own_gemm: bool,
    wanted: Sequence[bool],
) -> Tensor:
    return cross_entropy.forward(
        torch.nn.functional.linear(x, weight, bias), target, ignore_index, smoothing
    ).sum()


def allocate(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    smoothing: float,
    own_gemm: bool,
    wanted: Sequence[bool],
) -> tuple[Tensor, ...]:
    """The loss, and its gradients in float32 where they are wanted."""
    shapes = (x.shape, weight.shape, weight.shape[:1])
    grads = (
        x.new_empty(shape if want else 0, dtype=torch.float32)
        for shape, want in zip(shapes, wanted, strict=True)
    )
    return x.new_empty((), dtype=torch.float32), *grads
