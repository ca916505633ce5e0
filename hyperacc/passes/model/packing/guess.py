"""Guesses how much of a batch is padding, or copies of a prefix, before anything is captured.

A wrong guess costs only time. What is left out follows from the proof and from the mask that it has found.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperacc.passes.model.packing.masks import Mask, hiding_limit
from hyperacc.passes.model.packing.plan import AS_GIVEN, Planner
from hyperacc.passes.model.packing.tree import PrefixTree, columns


class Guess(NamedTuple):
    tokens: int
    share: float


def find_masks(values: Iterable[Any]) -> list[Tensor]:
    """The arguments that have the shape of a mask for one of the others."""
    tensors = [x for x in values if isinstance(x, Tensor) and not x.is_nested and not x.is_meta]
    states = [x.shape[:2] for x in tensors if x.dim() == 3 and x.is_floating_point() and x.shape[2] > 1]

    def fits(x: Tensor) -> bool:
        if type(x) is not Tensor or x.requires_grad or not 2 <= x.dim() <= 4 or x.layout is not torch.strided:
            return False
        if x.dim() == 3 and x.is_floating_point() and x.shape[1] not in (1, x.shape[2]):
            return False
        return x.shape[-1] > 1 and any(sorted(state) == sorted((x.shape[0], x.shape[-1])) for state in states)

    found = [*filter(fits, tensors)]
    # Beside a mask for all pairs, the others are likely positions, which are not worth a wait for the device.
    return [x for x in found if x.dim() == 4] or found


def _as_given(mask: Tensor) -> list[Mask]:
    return [Mask(mask, True if mask.dtype == torch.bool else None)]


def guess(mask: Tensor, planner: Planner) -> Guess:
    examples, keys = mask.shape[0], mask.shape[-1]
    if mask.dim() == 4 and mask.shape[2] > 1 and (mask.dtype == torch.bool or mask.is_floating_point()):
        return Guess(examples * keys, planner.sight(AS_GIVEN, _as_given, [mask], examples, keys).hidden_share)
    # Such a mask may mark the padding or the tokens. An example without padding, or else the first position,
    # tells which. Numbers other than these two are no mask.
    mask = planner.read(mask).reshape(examples, -1, keys)
    is_zero = mask == 0
    is_marked = (mask == 1) | (mask <= hiding_limit(mask.dtype)) if mask.is_floating_point() else mask == 1
    if not bool((is_zero | is_marked).all()):
        return Guess(examples * keys, 0)
    always = is_zero.all(1), is_marked.all(1)
    shares = [float(x.float().mean()) for x in always if not x.all(1).any()]
    return Guess(examples * keys, min(shares, default=0))


def share_of_copies(
    tokens: Tensor, mask: Tensor | None = None, *, has_positions: bool, least: float
) -> float:
    """From the host's tensors, or 0 if it is below `least`.

    Without position ids of the job's own, a token's position is its column.
    """
    (examples, length), positions = tokens.shape, columns(tokens.shape[1])
    is_real = torch.ones_like(tokens, dtype=torch.uint8) if mask is None else (mask != 0).view(torch.uint8)
    starts = is_real.argmax(1)
    # To reach that share, some two examples must have so much in common. Most batches end here.
    at = starts[:, None] + positions[: max(1, int(least * length))]
    if len(set(map(tuple, tokens.gather(1, at.clamp(max=length - 1)).tolist()))) == examples:
        return 0
    ends = ((positions + 1) * is_real).amax(1)
    keys = (tokens.long(),) if has_positions else (tokens.long(), positions)
    share = int(PrefixTree(keys, starts, ends, length).copies.sum()) / tokens.numel()
    return share if share >= least else 0
