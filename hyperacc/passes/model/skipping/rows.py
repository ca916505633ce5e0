"""Sums and compares chosen rows: on CPU with csrc/layers/rows.cpp, and elsewhere with torch's indexing.

The first two axes of each tensor number its rows.
"""

import torch
from torch import Tensor

from hyperacc.compat.torch.modes import has_dispatch_mode, is_batched
from hyperacc.compat.torch.tensors import read_address
from hyperacc.hardware import native

_sum_kernel = native.Kernel("ha_sum_rows")
_equal_kernel, _zero_kernel = native.Kernel("ha_rows_are_equal"), native.Kernel("ha_rows_are_zero")


def has_kernel(x: Tensor) -> bool:
    if not (type(x) is Tensor and x.is_cpu and x.dtype in native.DTYPES and x.numel() and native.available()):
        return False
    is_recorded = torch.is_grad_enabled() and x.requires_grad
    is_seen = is_recorded or is_batched(x) or has_dispatch_mode()
    return x.dim() in (3, 4) and x.stride(-1) == 1 and not is_seen


def _described(x: Tensor, address: int) -> native.Struct:
    x = x if x.dim() == 4 else x.unsqueeze(2)
    return native.struct(address, *x.shape, *x.stride()[:3])


def sum_into(result: Tensor, x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    """Each row of the result becomes the sum of the sources whose target it is. The targets are in order.

    It needs the kernel.
    """
    arrays = _described(x, read_address(x)), _described(result, result.data_ptr())
    _sum_kernel(*arrays, sources, targets, len(sources), x.dtype)
    return result


def are_equal(x: Tensor, rows: Tensor, others: Tensor) -> Tensor:
    if has_kernel(x):
        result = x.new_empty((), dtype=torch.bool)
        _equal_kernel(_described(x, read_address(x)), rows, others, len(rows), result, x.dtype)
        return result
    x = x.flatten(0, 1)
    return (x.index_select(0, rows) == x.index_select(0, others)).all()


def are_known_zero(x: Tensor, rows: Tensor) -> bool:
    """False also where only copying the rows could tell."""
    if not has_kernel(x):
        return False
    result = x.new_empty((), dtype=torch.bool)
    _zero_kernel(_described(x, read_address(x)), rows, len(rows), result, x.dtype)
    return bool(result)
