"""Chooses the blocks to recompute, one call at a time and in constant time for each.

A *round* is the calls of blocks that one backward pass frees. The first blocks of a round are recomputed,
because by the time that backward reaches them, the later ones have made room.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hyperacc.passes.model.recompute.costs import Cost

#: The share of a block's cost that its backward pass needs on top.
_WORKING_SHARE = 0.5


@dataclass
class Round:
    budget: float
    #: The `costs.similarity` and the size of the first call's input.
    first: Hashable
    first_size: int
    #: The kind of block and the cost of each call so far.
    calls: list[tuple[Hashable, Cost]] = field(default_factory=list)
    #: The bytes that those calls hold.
    held: float = 0
    recomputed: int = 0


class _Expected(NamedTuple):
    """A call of the previous round: what it kept, and what the later calls of its own and other kinds did."""

    kind: Hashable
    kept: float
    later_of_kind: float
    later_of_others: float


def _expectations(calls: Sequence[tuple[Hashable, float]]) -> list[_Expected]:
    later: dict[Hashable, float] = collections.defaultdict(float)
    found, total = [], 0.0
    for kind, kept in reversed(calls):
        found.append(_Expected(kind, kept, later[kind], total - later[kind]))
        later[kind] += kept
        total += kept
    return found[::-1]


class Planner:
    def __init__(self, kinds: Sequence[Hashable]) -> None:
        # Before the first round, each block stands for one byte. So a measured block tells of the others
        # of its kind, and nothing is assumed of a kind that has not run yet.
        self._expected = _expectations([(kind, 1) for kind in kinds])
        #: By a round's `first`: the bytes that were kept outside its blocks, and its `first_size`.
        self._outside: dict[Hashable, tuple[float, int]] = {}
        self._latest_outside = 0.0, 1

    def learn_outside(self, round_: Round, size: float) -> None:
        self._latest_outside = self._outside[round_.first] = size, round_.first_size

    def _outside_of(self, round_: Round) -> float:
        """Growth counts only where it has been measured on a similar input."""
        size, first_size = self._outside.get(round_.first, self._latest_outside)
        growth = round_.first_size / first_size
        return size * (growth if round_.first in self._outside else min(growth, 1))

    def must_recompute(self, round_: Round, kind: Hashable, cost: Cost) -> bool:
        is_last = len(round_.calls) + 1 == len(self._expected)
        if is_last or cost.kept <= cost.kept_if_recomputed:
            return False
        need = round_.held + cost.kept + self._later(round_, kind, cost) + self._outside_of(round_)
        return need + (_WORKING_SHARE * cost.kept if round_.recomputed else 0) > round_.budget

    def _later(self, round_: Round, kind: Hashable, cost: Cost) -> float:
        """What the rest of the round will keep, if it goes as the previous one did."""
        position = len(round_.calls)
        if position >= len(self._expected) or (then := self._expected[position]).kind != kind:
            return 0
        growth = cost.kept / then.kept if then.kept else 1
        # That this kind's input has grown does not show that the others' inputs have.
        return growth * then.later_of_kind + min(growth, 1) * then.later_of_others

    def close(self, round_: Round) -> tuple[float, float]:
        """The bytes that the round takes without recomputation, and the fewest in which it could run."""
        self._expected = _expectations([(kind, cost.kept) for kind, cost in round_.calls])
        costs, outside = [cost for _, cost in round_.calls], self._outside_of(round_)
        demand = sum(cost.kept for cost in costs)
        least = sum(min(cost.kept, cost.kept_if_recomputed) for cost in costs)
        one_block = max((1 + _WORKING_SHARE) * cost.kept - cost.kept_if_recomputed for cost in costs)
        return demand + outside, min(demand, least + max(0, one_block)) + outside
