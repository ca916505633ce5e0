"""Finds the positions of a causal batch that have equal results.

In a block that treats each row alone but for causal attention, two positions have equal results if their
examples have equal inputs up to there. So the examples form a prefix tree, and each node is computed once.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from hyperacc.passes.model.deferred.layout import host_range

#: int64 on the host, each with an entry for every position of the batch, or of one example if all are alike.
#: Two positions at which all of them are equal have equal inputs.
Keys = tuple[Tensor, ...]
#: Gives those of a tensor [batch, positions, ...], or None if they are not known.
KeysOf = Callable[[Tensor], Keys | None]


@functools.lru_cache(maxsize=4)
def columns(length: int) -> Tensor:
    """The key of an input that differs only along the axis of positions."""
    return host_range(length)


class PrefixTree:
    """Example i has the positions from `starts[i]` up to `ends[i]`. A position's *depth* counts from there.

    Sorting the examples by their keys puts each behind the one with which it has most in common. That takes
    `n log n` comparisons of bytes for n examples, and everything else is linear in the tokens.
    """

    def __init__(self, keys: Keys, starts: Tensor, ends: Tensor, length: int) -> None:
        self._starts, self._depths, sizes = starts, host_range(length), ends - starts
        at = (starts[:, None] + self._depths).clamp(max=length - 1)
        paths = torch.stack([key.reshape(-1, length).expand_as(at).gather(1, at) for key in keys], 2)
        address, row_bytes, position_bytes = paths.data_ptr(), paths[0].nbytes, paths[0, 0].nbytes
        texts = [
            ctypes.string_at(address + i * row_bytes, n * position_bytes)
            for i, n in enumerate(sizes.tolist())
        ]
        self._order = starts.new_tensor(sorted(range(len(texts)), key=texts.__getitem__))
        paths, sizes = paths[self._order], sizes[self._order]
        is_equal = (paths[1:] == paths[:-1]).all(2) & (self._depths < sizes[1:].minimum(sizes[:-1])[:, None])
        self._common = nn.functional.pad(is_equal.cumprod(1).sum(1), (1, 0))
        #: For each example, how many of its first positions are copies of another example's.
        self.copies = self._unsorted(self._common)

    def _unsorted(self, table: Tensor) -> Tensor:
        return torch.empty_like(table).index_copy_(0, self._order, table)

    def originals(self) -> Tensor:
        """[examples, depths]: the flat position in the batch at which each is computed."""
        ranks = host_range(len(self._order))[:, None]
        owners = self._order[(ranks * (self._depths >= self._common[:, None])).cummax(0).values]
        return self._unsorted(owners * len(self._depths) + self._starts[owners] + self._depths)
