"""Rows of coordinates as one integer each, which sorts many times faster than rows do.

`sizes` are those of every column but the first, which may be as large as it likes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def to_keys(rows: Tensor, sizes: Sequence[int]) -> Tensor:
    keys = rows[:, 0].long()
    for column, size in enumerate(sizes, 1):
        keys = torch.add(rows[:, column], keys, alpha=size)
    return keys


def from_keys(keys: Tensor, sizes: Sequence[int]) -> Tensor:
    columns = []
    for size in reversed(sizes):
        rest = keys // size
        columns.append(keys - rest * size)
        keys = rest
    return torch.stack([keys, *reversed(columns)], 1)
