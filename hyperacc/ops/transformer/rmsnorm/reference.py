"""RMSNorm in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

CASTS = ("input", "output", "weight")


def dtypes(x: Tensor, weight: Tensor | None, cast: str) -> tuple[torch.dtype, torch.dtype]:
    """The dtype that the normalised value is rounded to before it meets the weight, and the result's."""
    exact = torch.promote_types(x.dtype, torch.float32)
    if weight is None or cast == "output":
        return exact, x.dtype
    if cast == "input":
        return x.dtype, torch.promote_types(x.dtype, weight.dtype)
    if weight.element_size() == 2:
        return weight.dtype, weight.dtype
    return exact, torch.promote_types(exact, weight.dtype)


def scale(x: Tensor, weight: Tensor | None, offset: float) -> Tensor:
    """What the kernels multiply by: `offset + weight` in float32."""
    if weight is None:
        return x.new_ones(x.shape[-1], dtype=torch.float32)
    return (weight.float() + offset if offset else weight.float()).contiguous()


def forward(x: Tensor, weight: Tensor | None, eps: float, offset: float, cast: str) -> Tensor:
    exact = torch.promote_types(x.dtype, torch.float32)
    rounded, result = dtypes(x, weight, cast)
    wide = x.to(exact)
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    if weight is None:
        return normed.to(result)
    factor = weight.to(torch.promote_types(weight.dtype, exact))
    return (normed.to(rounded) * (factor + offset if offset else factor)).to(result)


def allocate(x: Tensor, weight: Tensor | None, eps: float, offset: float, cast: str) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=dtypes(x, weight, cast)[1]), x.new_empty(
        x.shape[:-1], dtype=torch.float32
    )
