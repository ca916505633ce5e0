"""The host's copies of a batch's masks and labels, so that reading those needs no wait for the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hyperacc.compat.torch import tensors
from hyperacc.runtime.weak import WeakIdDict

_DTYPES = (torch.bool, torch.uint8, torch.int32, torch.int64)
_MOST_VALUES = 1 << 22


class _Copy(NamedTuple):
    values: Tensor
    version: int
    #: It shares the tensor's memory until anything at all writes to that.
    witness: Tensor | None


_copies: WeakIdDict[Tensor, _Copy] = WeakIdDict()


def could_be_mask(x: object) -> bool:
    """Or labels, or tokens."""
    return (
        type(x) is Tensor
        and x.dim() == 2
        and x.dtype in _DTYPES
        and x.layout is torch.strided
        and 0 < x.numel() <= _MOST_VALUES
    )


def remember_upload(x: Tensor, original: Tensor) -> None:
    """For a tensor that has just arrived. The job may write to it in ways that no version counter shows."""
    if could_be_mask(x) and (witness := tensors.witness_of(x)) is not None:
        _copies[x] = _Copy(original.to(x.dtype, copy=True), tensors.version_counter(x), witness)


def remember(x: Tensor, values: Tensor) -> None:
    """For a tensor that only a library's known code handles from now on."""
    if not (x.is_cpu or x.is_inference()):
        _copies[x] = _Copy(values, tensors.version_counter(x), None)


def find(x: Tensor) -> Tensor | None:
    """Nobody may write to the result."""
    if x.is_cpu:
        return x
    copy = _copies.get(x)
    if copy is None or copy.version != tensors.version_counter(x):
        return None
    return copy.values if copy.witness is None or tensors.is_same_view(x, copy.witness) else None


def fetch(given: Sequence[Tensor]) -> list[Tensor]:
    """The values of integer tensors on one device, with at most one wait."""
    found = [find(x) for x in given]
    missing = [x for x, values in zip(given, found, strict=True) if values is None]
    if missing:
        parts = iter(
            torch.cat([x.flatten().long() for x in missing]).cpu().split([x.numel() for x in missing])
        )
    return [
        next(parts).view(x.shape).to(x.dtype) if v is None else v for x, v in zip(given, found, strict=True)
    ]
