"""Kernels write contiguous results, while torch's follow the layout of their input.

Code after an operator may rely on that (`y.transpose(1, 2).view(...)`), so an input is permuted into memory
order, which also saves its copy, and the result is permuted back.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def memory_order(x: Tensor, fixed: int = 0) -> list[int] | None:
    """The axes from outermost to innermost, with the last `fixed` in place. None if that is their order."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or x.layout is not torch.strided or x.is_nested:
        return None
    if x.is_contiguous():
        return None
    free = x.dim() - fixed
    order = sorted(range(free), key=lambda axis: -x.stride()[axis]) + list(range(free, x.dim()))
    return None if order == sorted(order) or 0 in x.stride() else order


def in_order(function: Callable[..., Tensor], order: list[int] | None, *tensors: Tensor) -> Tensor:
    if order is None:
        return function(*tensors)
    return function(*(t.permute(order) for t in tensors)).permute([order.index(i) for i in range(len(order))])


def elementwise(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    return in_order(function, memory_order(tensors[0]), *tensors)


def rowwise(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """For a function of the last axis."""
    if (order := memory_order(x)) is None:
        return function(x)
    if order[-1] == x.dim() - 1:
        return in_order(function, order, x)
    result = function(x)
    return torch.empty_like(x, dtype=result.dtype).copy_(result)


def as_rows(*tensors: Tensor) -> list[Tensor]:
    """Tensors of one shape as [rows, width] with unit stride in each row, copied only if they must be."""
    if all(t.is_contiguous() for t in tensors):
        return [t.view(1, -1) for t in tensors]
    rows = [t.reshape(-1, t.shape[-1]) for t in tensors]
    return [t if t.stride(1) == 1 else t.contiguous() for t in rows]
