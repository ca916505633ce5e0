"""Tells the size of a batch, whatever it is made of."""

from collections.abc import Mapping, Sized
from typing import Any

import torch
from torch.utils.data import BatchSampler

from hyperacc.runtime import nested
from hyperacc.runtime.weak import WeakIdDict

#: Each sampler's length, read once an epoch because a dataset's `__len__` may be slow.
_lengths: WeakIdDict[object, int] = WeakIdDict()


def size_of(batch: Any, batch_size: int | None = None) -> tuple[int, int]:
    """Its samples, and its tokens with any padding. 0 for what it does not show.

    `batch_size` is the loader's. It holds unless the batch is shorter, as an epoch's last one may be.
    """
    return _samples(batch, batch_size), _tokens(batch)


def size_by_sampler(batch: Any, sampler: Any, index: int) -> tuple[int, int]:
    """For batch number `index` of an epoch. A batch sampler knows its samples, however they were collated."""
    batch_size = getattr(sampler, "batch_size", None)
    if type(sampler) is BatchSampler and isinstance(sampler.sampler, Sized):
        if index == 0 or sampler not in _lengths:
            _lengths[sampler] = len(sampler.sampler)
        if (left := _lengths[sampler] - index * sampler.batch_size) > 0:
            return min(sampler.batch_size, left), _tokens(batch)
    return size_of(batch, batch_size if isinstance(batch_size, int) else None)


def _samples(batch: Any, batch_size: int | None) -> int:
    if isinstance(batch, list | tuple):
        if all(map(_is_one_sample, batch)):
            return len(batch)
        if len(batch) > 1 and all(
            isinstance(part, Mapping) and part.keys() == batch[0].keys() for part in batch
        ):
            # Either one mapping for each sample, or one for each view of the whole batch.
            return batch_size if batch_size and batch_size in {len(batch), *_field_lengths(batch)} else 0
    if isinstance(batch, Mapping) and "input_ids" in batch:
        lengths = {_length(batch["input_ids"])}
        if lengths == {1} and "position_ids" in batch and batch_size != 1:
            return 0  # any number of samples may be packed into this row
    else:
        lengths = _field_lengths(batch)
    if batch_size and lengths and (batch_size in lengths or min(lengths) > batch_size):
        return batch_size
    return lengths.pop() if len(lengths) == 1 else 0


def _is_one_sample(value: Any) -> bool:
    """Collating leaves no bare string or number in a batch."""
    values = value.values() if isinstance(value, Mapping) else [value]
    return any(isinstance(each, str | bytes | int | float) for each in values)


def _length(field: Any) -> int:
    shape = getattr(field, "shape", ()) if not getattr(field, "is_nested", False) else [field.size(0)]
    return shape[0] if shape else len(field) if isinstance(field, list | tuple) else 0


def _field_lengths(batch: Any, depth: int = 2) -> set[int]:
    """The first dimension of each tensor, array and list in the batch."""
    if hasattr(batch, "shape") or (depth < 2 and isinstance(batch, list | tuple)):
        return {_length(batch)} - {0}
    parts = nested.parts(batch) if depth else ()
    return {length for part in parts for length in _field_lengths(part, depth - 1)}


def _tokens(batch: Any) -> int:
    parts = batch if isinstance(batch, list | tuple) else [batch]
    if found := [part["input_ids"] for part in parts if isinstance(part, Mapping) and "input_ids" in part]:
        return sum(map(_values, found))
    first = batch if isinstance(batch, torch.Tensor) else next(iter(nested.parts(batch)), None)
    is_matrix = isinstance(first, torch.Tensor) and not first.is_nested and first.ndim == 2
    return first.numel() if is_matrix and first.dtype in (torch.int64, torch.int32) else 0  # type: ignore[union-attr]


def _values(ids: Any) -> int:
    if isinstance(ids, list | tuple):
        return len(ids) if ids and isinstance(ids[0], int) else sum(map(_values, ids))
    return ids.numel() if isinstance(ids, torch.Tensor) else getattr(ids, "size", 0)
