"""Binds csrc/layers/gemm.cpp. Matrices are 2-D, or 3-D with the batch first."""

import torch
from torch import Tensor

from hyperacc.compat.torch.tensors import read_address
from hyperacc.hardware import native, topology

_kernel = native.Kernel("ha_gemm")
_rows_kernel = native.Kernel("ha_gemm_of_rows")
_grouped_kernel = native.Kernel("ha_grouped_gemm")
#: The side of the blocks of a 16-bit GEMM that are held in float32.
_BLOCK = 1536


def torch_is_at_its_best() -> bool:
    """torch multiplies through MKL, which is tuned only for Intel's CPUs."""
    return torch.backends.mkl.is_available() and topology.is_intel()


def is_ahead_of_torch() -> bool:
    """Judged without timing."""
    return native.is_tuned() and torch.backends.mkl.is_available() and not topology.is_intel()


def _strides(matrix: Tensor) -> tuple[int, ...]:
    return matrix.stride() if matrix.dim() == 3 else (0, *matrix.stride())


def split_count(k: int, result_size: int) -> int:
    """For split-K: a small result gives the threads too little to share, so they share the sum's terms."""
    most = max(1, min(64, k // 1024, (1 << 19) // result_size))
    return 1 << (most.bit_length() - 1)  # rounded down to a power of two


def multiply(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    add_to: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`a @ b + bias` in float32, for sizes that fit and are not zero. `add_to` and `out` are contiguous."""
    if a.stride(-1) != 1 and (a.stride(-2) != 1 or bias is not None):
        a = a.clone(memory_format=torch.contiguous_format)
    *batch, m, k = a.shape
    n, splits, result = b.shape[-1], 1, out if add_to is None else add_to
    if a.stride(-1) != 1 and not batch and add_to is None:
        splits = split_count(k, m * n)
    if result is None or splits > 1:
        result = a.new_empty((splits, m, n) if splits > 1 else (*batch, m, n))
    sizes = batch[0] if batch else 1, m, n, k, *_strides(a), *_strides(b)
    gemm = native.struct(*sizes, splits, add_to is not None, torch.get_num_threads())
    _kernel(read_address(a), read_address(b), None if bias is None else bias.contiguous(), result, gemm)
    return torch.sum(result, 0, out=out) if splits > 1 else result


def multiply_rows(a: Tensor, b: Tensor, rows: Tensor) -> Tensor:
    """`a @ b`, where only these rows of a are not zero. They are contiguous, and their numbers in order."""
    (m, k), n = a.shape, b.shape[1]
    result = a.new_empty((m, n))
    gemm = native.struct(1, len(rows), n, k, *_strides(a), *_strides(b), 1, False, torch.get_num_threads())
    _rows_kernel(a, read_address(b), result, gemm, rows, m, False)
    return result


def sum_rows(a: Tensor, b: Tensor, rows: Tensor) -> Tensor:
    """`a[rows].t() @ b[rows]`. The rows are contiguous, and their numbers in order."""
    m, n, k = a.shape[1], b.shape[1], len(rows)
    splits = split_count(k, m * n)
    result = a.new_empty((splits, m, n) if splits > 1 else (m, n))
    gemm = native.struct(1, m, n, k, *_strides(a.t()), *_strides(b), splits, False, torch.get_num_threads())
    _rows_kernel(a, b, result, gemm, rows, len(a), True)
    return result.sum(0) if splits > 1 else result


def multiply_groups(a: Tensor, b: Tensor, bias: Tensor | None, bounds: list[int]) -> Tensor:
    """Rows `bounds[i]` to `bounds[i + 1]` of a, times `b[i]`, plus `bias[i]`. Other rows hold anything."""
    a, (m, k), n = a.contiguous(), a.shape, b.shape[2]
    result = a.new_empty((m, n))
    gemm = native.struct(len(b), m, n, k, 0, k, 1, *b.stride(), 1, False, torch.get_num_threads())
    bias = None if bias is None else bias.contiguous()
    _grouped_kernel(a, read_address(b), bias, result, gemm, native.struct(*bounds), False)
    return result


def sum_groups(a: Tensor, b: Tensor, bounds: list[int]) -> Tensor:
    """For each such range of rows, `a[rows].t() @ b[rows]`."""
    (k, m), n, groups = a.shape, b.shape[1], len(bounds) - 1
    result = a.new_empty((groups, m, n))
    gemm = native.struct(1, m, n, k, 0, 1, m, 0, n, 1, groups, False, torch.get_num_threads())
    _grouped_kernel(a.contiguous(), b.contiguous(), None, result, gemm, native.struct(*bounds), True)
    return result


def multiply_widened(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """The same for 16-bit matrices. Their products are exact in float32, where torch adds them up too."""
    result = a.new_empty((*a.shape[:-1], b.shape[-1]))
    for rows in _blocks(a.shape[-2]):
        for columns in _blocks(b.shape[-1]):
            total = a.new_zeros(result[..., rows, columns].shape, dtype=torch.float32)
            for terms in _blocks(a.shape[-1]):
                _accumulate(total, a[..., rows, terms].float(), b[..., terms, columns].float())
            result[..., rows, columns] = total if bias is None else total.add_(bias[columns])
    return result


def _blocks(size: int) -> list[slice]:
    return [slice(start, start + _BLOCK) for start in range(0, size, _BLOCK)]


def _accumulate(total: Tensor, a: Tensor, b: Tensor) -> None:
    if is_ahead_of_torch():
        multiply(a, b, add_to=total)
    elif total.dim() == 2:
        total.addmm_(a, b)
    else:
        total.baddbmm_(a, b)
