"""Reads which keys each query of a batch may see. On an accelerator, that makes the host wait once."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hyperacc.passes.model.deferred.layout import host_range

#: The most values of a mask that are examined at once.
_CHUNK = 1 << 26


def hiding_limit(dtype: torch.dtype) -> float:
    """A score to which this much or less is added has a weight of exactly zero."""
    return -6e4 if dtype == torch.float16 else -9e8


class Mask(NamedTuple):
    #: [batch, heads, queries, keys], where any size may be 1.
    values: Tensor
    #: The value that a boolean one has where it shows a key. None for one that is added.
    shows_if: bool | None


class Sight:
    """For each example and query, on the host: the first key that it sees, the last, and how many."""

    def __init__(self, table: Tensor, examples: int, keys: int) -> None:
        """`table` is what `survey` gives."""
        self.first, self.last, self.count, doubts = table.expand(-1, examples, -1).long()
        #: The masks only show and hide, and alike for all heads.
        self.is_plain = not doubts.any()
        #: No value lies so near the limit that a hidden key could still have a weight.
        self.is_clear = bool((doubts < 2).all())
        #: Each example's span of keys that some query sees.
        self.starts = self.first.where(self.count > 0, keys).amin(1)
        self.ends = self.last.where(self.count > 0, -1).amax(1) + 1
        self.starts = self.starts.minimum(self.ends)
        self.hidden_share = 1 - int((self.ends - self.starts).sum()) / (examples * keys)

    def _of_kept(self, starts: Tensor, ends: Tensor, length: int) -> tuple[Tensor, Tensor, list[Tensor]]:
        """For each query within the spans: its example, its position, and the three tables' entries."""
        positions = host_range(length)
        examples, positions = (
            ((starts[:, None] <= positions) & (positions < ends[:, None])).nonzero().unbind(1)
        )
        tables = (
            table.expand(-1, length)[examples, positions] for table in (self.first, self.last, self.count)
        )
        return examples, positions, [*tables]

    def leaves_one_blind(self, starts: Tensor, ends: Tensor, length: int) -> bool:
        """A query from which everything is hidden may spread its weight over all keys."""
        return not bool(self._of_kept(starts, ends, length)[2][2].all())

    def reach(
        self, starts: Tensor, ends: Tensor, length: int, keys: tuple[Tensor, Tensor]
    ) -> tuple[int, int] | None:
        """As `Kernel.reach`, for the queries within the spans, of the keys within theirs."""
        examples, at, (first, last, count) = self._of_kept(starts, ends, length)
        if not (self.is_plain and len(at) and torch.equal(count, last - first + 1)):
            return None
        found = []
        for seen, edge, sign in ((first, keys[0][examples], -1), (last, keys[1][examples] - 1, 1)):
            distances, room = (seen - at) * sign, (edge - at) * sign
            most = int(distances.max())
            if torch.equal(distances, room):
                found.append(-1)
            elif most >= 0 and torch.equal(distances, room.clamp(max=most)):
                found.append(most)
            else:
                return None
        return found[0], found[1]


def of_tokens(is_real: Tensor, is_causal: bool) -> Tensor:
    """What `survey` would find in the mask that shows each query the real tokens, or those up to itself."""
    positions = host_range(is_real.shape[1])
    first = positions.where(is_real, is_real.shape[1]).amin(1, keepdim=True)
    last, count = positions.where(is_real, -1).cummax(1).values, is_real.cumsum(1)
    if not is_causal:
        last, count = last[:, -1:], count[:, -1:]
    return torch.stack([first.expand_as(last), last, count, torch.zeros_like(count)])


def _collapsed(x: Tensor) -> Tensor:
    """Without the repeats that `expand` has made along the first three axes."""
    return x[tuple(slice(None) if step else slice(1) for step in x.stride()[:3])]


def survey(masks: Sequence[Mask], keys: int) -> Tensor:
    """[4, batch or 1, queries or 1] on the masks' device: each query's first key, last key, count and doubt.

    A doubt of 1 means that the masks do more than hide keys, and 2 that one is near the limit.
    """
    masks = [Mask(_collapsed(mask.values.detach()).expand(-1, -1, -1, keys), mask.shows_if) for mask in masks]
    examples, heads, queries, _ = torch.broadcast_shapes(*(mask.values.shape for mask in masks))
    step = max(1, _CHUNK // (examples * heads * keys))
    parts = [
        _survey(
            [m._replace(values=m.values[:, :, at : at + step]) if m.values.shape[2] > 1 else m for m in masks]
        )
        for at in range(0, queries, step)
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 2)


def _survey(masks: Sequence[Mask]) -> Tensor:
    shown = [
        ~(values <= hiding_limit(values.dtype)) if shows_if is None else values if shows_if else ~values
        for values, shows_if in masks
    ]
    visible = functools.reduce(torch.logical_and, shown)
    flags = visible.view(torch.uint8)
    count = flags.sum(-1, dtype=torch.int32)
    first, last = flags.argmax(-1), flags.shape[-1] - 1 - flags.flip(-1).argmax(-1)
    doubts = torch.full_like(count, int(flags.shape[1] > 1))
    for values in (mask.values for mask in masks if mask.shows_if is None):
        added = values.where(visible, 0)
        doubts = doubts.maximum(added.any(-1).int() + (added.amin(-1) < hiding_limit(values.dtype) / 4))
    if flags.shape[1] > 1:
        # A query that sees nothing in only some of its heads is in doubt.
        doubts = doubts.amax(1, keepdim=True)
        first, last = first.amin(1, keepdim=True), last.amax(1, keepdim=True)
        doubts = doubts.where((count.amin(1, keepdim=True) > 0) | (count.amax(1, keepdim=True) == 0), 2)
        count = count.amax(1, keepdim=True)
    return torch.stack([first, last, count, doubts])[:, :, 0]
