"""Rotary embeddings in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor


def forward(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    width = cos.shape[-1]
    head = x[..., :width].to(torch.promote_types(x.dtype, torch.float32))
    if interleaved:
        turned = torch.stack((-head[..., 1::2], head[..., 0::2]), -1).flatten(-2)
    else:
        turned = torch.cat((-head[..., width // 2 :], head[..., : width // 2]), -1)
    result = (head * cos + turned * sin).to(x.dtype)
    return result if width == x.shape[-1] else torch.cat((result, x[..., width:]), -1)


def allocate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> tuple[Tensor]:
    return (x.new_empty(x.shape),)


def geometry(x: Tensor, cos: Tensor, sin: Tensor) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    """The kernels' inputs, then three sizes, the three strides of x and of the tables, and both widths."""
    x = (x if x.stride(-1) == 1 else x.contiguous())[(None,) * (4 - x.dim())]
    cos, sin = (table.contiguous().expand(*x.shape[:3], -1) for table in (cos, sin))
    return (x, cos, sin), (*x.shape[:3], *x.stride()[:3], *cos.stride()[:3], x.shape[3], cos.shape[3])
