"""Reduces tensors and batches to a few numbers, by which two processes can compare them."""

import ctypes
import functools
import zlib

import torch
from torch import Tensor

from hyperacc.runtime import nested

_BUCKETS = 32
_CHUNK = 1 << 19
#: The values of each tensor that a quick checksum reads.
_FEW = 2048


def local(tensor: Tensor) -> Tensor:
    """The values that this rank holds."""
    tensor = tensor.detach()
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def has_values(tensor: Tensor) -> bool:
    is_lazy = torch.nn.parameter.is_lazy(tensor)
    return not (is_lazy or tensor.is_meta or tensor.is_nested or tensor.is_quantized) and (
        tensor.layout in (torch.strided, torch.sparse_coo)
    )


@functools.cache
def _signs(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(2, (2 * _CHUNK,), generator=generator, dtype=torch.int8, device="cpu")
    return (2 * bits - 1).to(device)


def sketch(tensor: Tensor) -> list[float]:
    """A count sketch: the values get fixed random signs, and are added up in a few buckets.

    It is linear and keeps lengths to about 15%. So two sketches are as far apart as their tensors, which two
    norms are not: those agree for a gradient that is negated or permuted.
    """
    values = local(tensor)
    values = (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values).reshape(-1)
    wide = torch.float64 if values.dtype == torch.float64 else torch.float32
    sums = torch.zeros(_BUCKETS, dtype=wide, device=values.device)
    for number, chunk in enumerate(values.split(_CHUNK)):
        signed = chunk.to(wide) * _signs(values.device)[number * 7919 % _CHUNK :][: len(chunk)]
        sums += torch.nn.functional.pad(signed, (0, -len(chunk) % _BUCKETS)).view(-1, _BUCKETS).sum(0)
    return sums[: len(values)].tolist()


def checksum(batch: object, whole: bool) -> int:
    """Of its tensors, arrays, numbers and text, in their order. Unless `whole`, of evenly spread values."""
    value = 0
    for field in nested.leaves(batch):
        for item in field if isinstance(field, list | tuple) else [field]:
            value = zlib.crc32(_bytes_of(item, whole), value)
    return value


def _bytes_of(item: object, whole: bool) -> bytes:
    if isinstance(item, Tensor) and has_values(item):
        flat = local(item).reshape(-1)
        flat = (flat if whole else flat[:: len(flat) // _FEW | 1]).cpu().contiguous()
        return repr(item.shape).encode() + ctypes.string_at(flat.data_ptr(), flat.nbytes)
    if hasattr(item, "tobytes") and not getattr(getattr(item, "dtype", None), "hasobject", False):
        return item.tobytes()
    return ascii(item).encode() if isinstance(item, str | bytes | int | float) else b""
