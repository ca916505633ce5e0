"""Chooses the blocks to recompute, one call at a time.

A *round* is the calls of blocks that one backward pass frees. The first blocks of a round are recomputed,
because by the time that backward reaches them, the later ones have made room.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from hyperacc.passes.model.recompute.costs import Cost

#: A kind of block is measured again for an input that is so much larger.
_GROWTH = 1.2
#: The share of a block's cost that its backward pass needs on top.
_WORKING_SHARE = 0.5


@dataclass
class Round:
    budget: float
    #: The kind and input size of each call so far.
    calls: list[tuple[Hashable, int]] = field(default_factory=list)
    #: What those hold, what they would hold if none were recomputed, and if all were.
    held: float = 0
    demand: float = 0
    least: float = 0
    recomputed: int = 0
    #: The latest call's cost.
    cost: Cost = field(default_factory=lambda: Cost(1, 0, 0))


class Planner:
    def __init__(self, kinds: Sequence[Hashable]) -> None:
        #: The latest round's calls. At first they are the model's blocks, of unknown sizes.
        self._expected: list[tuple[Hashable, int]] = [(kind, 0) for kind in kinds]
        self._costs: dict[Hashable, Cost] = {}
        #: What is kept outside the blocks, for each byte of the first block's input.
        self.outside = 0.0
        #: The logits' bytes for each such byte, and the most of them that exist at once.
        self._logits, self._most_logits = 0.0, math.inf

    def expect_head(self, width: int, classes: int, in_chunks: bool) -> None:
        """An output layer's temporaries come when all else is held, and no graph shows them."""
        self._logits = classes / width
        if in_chunks:  # a chunk is about twice as large as the weight in float32
            self._most_logits = 2 * 4 * width * classes
        self.outside = 0 if in_chunks else 2 * self._logits

    def knows(self, kind: Hashable, size: int) -> bool:
        return kind in self._costs and size <= _GROWTH * self._costs[kind].size

    def learn(self, kind: Hashable, cost: Cost) -> None:
        self._costs[kind] = cost

    def cost(self, round_: Round, kind: Hashable, size: int) -> Cost:
        """A kind that has not been measured is taken to be like the block before."""
        return self._costs.get(kind, round_.cost).at(size)

    def _later(self, round_: Round, kind: Hashable, size: int) -> list[Cost]:
        position = len(round_.calls)
        before = self._expected[position][1] if position < len(self._expected) else 0
        later = self._expected[position + 1 :]
        if before:
            return [self.cost(round_, other, max(1, then * size // before)) for other, then in later]
        return [self.cost(round_, kind, size) for other, _ in later if other == kind]

    def _outside(self, round_: Round, size: int) -> float:
        first = round_.calls[0][1] if round_.calls else size
        return self.outside * first + min(self._logits * first, self._most_logits)

    def must_recompute(self, round_: Round, kind: Hashable, size: int) -> bool:
        cost = self.cost(round_, kind, size)
        is_last = len(round_.calls) + 1 == len(self._expected)
        if is_last or cost.kept <= cost.dropped:
            return False
        need = round_.held + self._outside(round_, size) + cost.kept
        need += sum(later.kept for later in self._later(round_, kind, size))
        return need + (_WORKING_SHARE * cost.kept if round_.recomputed else 0) > round_.budget

    def record(self, round_: Round, kind: Hashable, size: int, is_recomputed: bool) -> None:
        cost = round_.cost = self.cost(round_, kind, size)
        round_.calls.append((kind, size))
        round_.held += cost.dropped if is_recomputed else cost.kept
        round_.demand += cost.kept
        round_.least += min(cost.kept, cost.dropped)
        round_.recomputed += is_recomputed

    def close(self, round_: Round) -> tuple[float, float]:
        """The bytes that the round takes as it is, and the fewest in which it could run."""
        self._expected = round_.calls
        costs = [self.cost(round_, *call) for call in round_.calls]
        outside = self._outside(round_, 0)
        one_block = max((1 + _WORKING_SHARE) * cost.kept - cost.dropped for cost in costs)
        return round_.demand + outside, min(round_.demand, round_.least + max(0, one_block)) + outside
