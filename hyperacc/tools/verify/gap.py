"""One difference between two trials, and how the distance of two sketches is measured."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hyperacc.tools.harness.protocol import (
    BUFFERS,
    CHECKPOINTS,
    FIGURES,
    GRADIENTS,
    INITIAL,
    INPUTS,
    LOSSES,
    SAMPLES,
    SETTINGS,
    UPDATES,
    VALIDATION,
)

#: Those of the steps after the thorough ones, which rounding has had time to move.
LATER_LOSSES = "later losses"
#: What the job itself puts out.
OUTPUTS = (FIGURES, VALIDATION, CHECKPOINTS)
#: Within a step, a cause comes before its effects.
QUANTITIES = (SAMPLES, SETTINGS, INITIAL, INPUTS, LOSSES, GRADIENTS, UPDATES, BUFFERS, LATER_LOSSES, *OUTPUTS)
#: A gradient that is zero in exact arithmetic holds only rounding errors. So none counts as smaller than this
#: share of the largest.
SMALLEST = 1e-3
_SUBJECTS = {
    INITIAL: "the initial value of {}",
    INPUTS: "the model's input ({})",
    LOSSES: "the loss",
    LATER_LOSSES: "the loss",
    GRADIENTS: "the gradient of {}",
    UPDATES: "the update of {}",
    BUFFERS: "the buffer {}",
}


@dataclass(frozen=True)
class Gap:
    quantity: str
    rank: int
    #: The step that a trial must complete to show it. After the job's last step, one more than that.
    step: int
    name: str
    #: The relative difference. Infinite for what is either equal or not.
    size: float
    #: Says what differs, where a size does not.
    words: str = ""
    #: What the size is of, where the name alone does not say.
    subject: str = ""
    #: It arose between `step` and the step before.
    precedes_step: bool = False
    #: A difference that an honest job can have at any precision, such as one sample of an accuracy.
    is_excused: bool = False

    @property
    def latest_step(self) -> int:
        """The step in or after which it arose."""
        return self.step - self.precedes_step

    def describe(self, allowed: float, ranks: int) -> str:
        place = f"in step {self.step}"
        if self.precedes_step:
            place = f"after step {self.latest_step}" if self.latest_step else "before step 1"
        place += f" on rank {self.rank}" if ranks > 1 else ""
        if self.words:
            return f"{place}, {self.words}"
        subject = self.subject or _SUBJECTS[self.quantity].format(self.name)
        if math.isinf(self.size):
            return f"{place}, {subject} is missing, not finite or of another size in one of the runs"
        return f"{place}, {subject} differs by {self.size:.1e}, and {allowed:.1e} is allowed"


def distance(expected: Sequence[float], actual: Sequence[float], slack: float, least: float = 0.0) -> float:
    """Relative to the length of `expected`, or to `least` if that is more. The first `slack` is free."""
    size, other = math.hypot(*expected), math.hypot(*actual)
    if len(expected) != len(actual) or math.isfinite(size) != math.isfinite(other):
        return math.inf
    if not math.isfinite(size):
        return 0.0
    return max(0.0, math.dist(expected, actual) - slack) / (max(size, least) or other or 1.0)


def typical_distance(expected: Sequence[float], actual: Sequence[float], slack: float) -> float:
    """By the median bucket. Adam moves a weight by its gradient's sign, which rounding flips in a few."""
    whole = distance(expected, actual, slack)
    if whole in (0, math.inf) or not (size := statistics.median(map(abs, expected))):
        return whole
    return min(whole, statistics.median(abs(a - b) for a, b in zip(expected, actual, strict=True)) / size)


def largest(sizes: Iterable[float]) -> float:
    return max(filter(math.isfinite, sizes), default=0.0)
