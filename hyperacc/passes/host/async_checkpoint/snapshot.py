"""Copies what a checkpoint holds into host memory, and gives the function that writes it from there."""

from __future__ import annotations

import contextlib
import functools
import mmap
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hyperacc.compat.torch import serialization
from hyperacc.compat.torch.serialization import Record
from hyperacc.hardware import limits

Write = Callable[[Path], object]

_ALIGNMENT = 64
#: Or the workers that a loader forks during the write would keep the copy alive for their whole epoch.
_MADV_WIPEONFORK = 18
#: A copy may take this share of the memory that is available.
_MEMORY_SHARE = 0.7


class NoRoom(Exception):
    """The host has no memory for the copy."""


def _empty(sizes: Sequence[int]) -> list[memoryview]:
    """In a mapping of its own, which goes back to the system whole, and which huge pages fill faster."""
    padded = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
    if sum(padded) > _MEMORY_SHARE * limits.memory()[1]:
        raise NoRoom("the host has no memory for a copy")
    block = mmap.mmap(-1, sum(padded) or 1, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux":
        for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with contextlib.suppress(OSError):
                block.madvise(advice)
    views, start = [], 0
    for size, room in zip(sizes, padded, strict=True):
        views.append(memoryview(block)[start : start + size])
        start += room
    return views


def _words(storage: torch.UntypedStorage) -> Tensor:
    dtype = torch.uint8 if storage.nbytes() % 8 else torch.int64
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def of_object(value: object, earlier: Sequence[Record] = ()) -> list[Record]:
    """What `torch.save` would write. It shares the unchanged records of an `earlier` snapshot."""
    records, known = serialization.pickled(value), {record.name: record for record in earlier}
    live = []
    for record in (record for record in records if record.is_live):
        twin = known.get(record.name)
        if twin and twin.size == record.size and torch.equal(_words(twin.data), _words(record.data)):
            record.data = twin.data
        else:
            live.append(record)
    for record, memory in zip(live, _empty([record.size for record in live]), strict=True):
        source = _words(record.data)
        record.data = torch.frombuffer(memory, dtype=source.dtype).copy_(source).untyped_storage()
    return records


def of_torch_save(value: object) -> Write:
    return functools.partial(serialization.write, of_object(value))


def of_safetensors(save: Callable[..., object], tensors: dict[str, Any], metadata: Any) -> Write | None:
    """None for whatever safetensors would refuse, so that it does so now."""
    values = [tensor for tensor in tensors.values() if type(tensor) in (Tensor, torch.nn.Parameter)]
    if len(values) < len(tensors) or not all(t.layout is torch.strided and t.is_contiguous() for t in values):
        return None
    filled = {name: tensor.detach() for name, tensor in tensors.items() if tensor.numel()}
    if len({(tensor.device, tensor.data_ptr()) for tensor in filled.values()}) < len(filled):
        return None
    copies = dict(tensors)
    for (name, tensor), memory in zip(
        filled.items(), _empty([t.nbytes for t in filled.values()]), strict=True
    ):
        copies[name] = torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
    return functools.partial(save, copies, metadata=metadata and dict(metadata))
