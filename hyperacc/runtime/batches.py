"""Tells the size of a batch, whatever it is made of."""

from collections.abc import Mapping
from typing import Any

import torch

from hyperacc.runtime import nested


def size_of(batch: Any, batch_size: int | None = None) -> tuple[int, int]:
    """Its samples, and its tokens with any padding. 0 for what it does not show.

    `batch_size` is the loader's. It holds unless the batch is shorter, as an epoch's last one may be.
    """
    first = batch
    for _ in range(nested.DEPTH):
        is_nested = first is not batch and isinstance(first, list | tuple)  # one entry for each sample
        if isinstance(first, Mapping) and "input_ids" in first:
            first = first["input_ids"]
        elif isinstance(first, torch.Tensor) or is_nested:
            break
        else:
            first = next((part for part in nested.parts(first) if part is not None), None)
    if isinstance(first, torch.Tensor) and not first.is_nested and first.ndim:
        are_tokens = first.ndim == 2 and first.dtype in (torch.int64, torch.int32)
        length, tokens = len(first), first.numel() if are_tokens else 0
    else:
        length, tokens = len(first) if isinstance(first, list | tuple) else 0, 0
    if batch_size and 0 < length < batch_size:
        # Several views, or time before the batch, also put a smaller number first.
        tensors = (t for t in nested.tensors(batch, enters_objects=True) if not t.is_nested)
        if not any(batch_size in (tensor.shape[:1] if tokens else tensor.shape[:2]) for tensor in tensors):
            return length, tokens
    return batch_size or length, tokens
