"""Adds up the steps' parts in constant memory, and says what would help."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from statistics import median_low
from typing import Any, NamedTuple

from hyperacc.options import Options
from hyperacc.outcomes import STEP_PARTS, Report, Steps

#: A step is judged against the others of its block.
_BLOCK = 64
_PROFILE = "profiling.enable_profiling=true shows the operators"


class Step(NamedTuple):
    """The seconds of each of `STEP_PARTS`, for one step or for the sum of several."""

    data: float = 0.0
    forward: float = 0.0
    backward: float = 0.0
    optimizer: float = 0.0
    gc: float = 0.0
    other: float = 0.0
    batches: int = 0

    def parts(self) -> dict[str, float]:
        return {part: getattr(self, part) for part in STEP_PARTS}


def _usual(block: list[Step]) -> list[Step]:
    """The steps without a pause that nobody announced: a checkpoint, an evaluation, a recompilation.

    Long waits for data or for the collector come in bursts by their nature, so they rule out no step.
    """
    if not block:
        return block
    other = median_low(step.other for step in block)
    batches = median_low(step.batches for step in block)
    work = median_low(step.forward + step.backward + step.optimizer for step in block)
    usual = work + other + median_low(step.data for step in block)
    # A rank that waits for another's burst of loading does so in backward, which gets more room.
    return [
        step
        for step in block
        if step.other <= 2 * other + usual
        and step.forward + step.optimizer <= 4 * usual
        and step.backward <= 20 * usual
        and step.batches <= 2 * batches + 1
    ]


class Breakdown(Steps):
    def __init__(self, options: Options, report: Report, catch_up: Callable[[], None]) -> None:
        #: Adds the steps that are still queued.
        self._catch_up = catch_up
        self._options, self._features = options, report.features
        self._count, self._sums = 0, Step()
        self._block: list[Step] = []
        #: A rank, and the part in which it loses most.
        self.straggler: tuple[int, str] | None = None

    def add(self, step: Step) -> None:
        self._block.append(step)
        # Half stays, so that the latest steps always have others to be judged against.
        if len(self._block) == 2 * _BLOCK:
            self._count, self._sums = self._totals_with(self._block[:_BLOCK])
            del self._block[:_BLOCK]

    def _totals_with(self, block: list[Step]) -> tuple[int, Step]:
        kept = _usual(block)
        return self._count + len(kept), Step(*map(sum, zip(self._sums, *kept, strict=True)))

    def totals(self) -> tuple[int, Step]:
        """How many steps count, and their sum."""
        self._catch_up()
        return self._totals_with(self._block)

    def to_dict(self) -> dict[str, Any]:
        count, sums = self.totals()
        if not (total := sum(sums.parts().values())):
            return super().to_dict()
        shares = {name: seconds / total for name, seconds in sums.parts().items()}
        bottleneck = max(shares, key=shares.__getitem__)
        return {
            "count": count,
            "seconds": total / count,
            "shares": shares,
            "bottleneck": bottleneck,
            "straggler": self.straggler[0] if self.straggler else None,
            "advice": list(self._advice(shares, bottleneck, sums.batches > 0)),
        }

    def _advice(self, shares: dict[str, float], bottleneck: str, saw_loader: bool) -> Iterator[str]:
        def unused(feature: str) -> bool:
            return self._features[feature].status in ("off", "skipped")

        if self.straggler:
            rank, part = self.straggler
            yield (
                f"The other ranks wait for rank {rank}, which takes longer in `{part}`. Check its data and "
                f"its host, or profile it with profiling.profile_ranks=[{rank}]."
            )
        if shares["data"] >= 0.1:
            tuner = self._features["dataloader"]
            verdict = f" (dataloader: {tuner.reason})" if tuner.enabled else ", or set dataloader=True"
            yield f"{shares['data']:.0%} of the step waits for data. Raise dataloader_workers{verdict}."
        if shares["gc"] >= 0.03:
            remedy = "Set gc=True" if unused("gc") else f"Raise gc_gen0 above {self._options['gc_gen0']}"
            yield f"{shares['gc']:.0%} of the step collects garbage. {remedy}."
        if shares["optimizer"] >= 0.15 and self._features["optimizer"].status == "off":
            yield f"{shares['optimizer']:.0%} of the step is the optimizer. Set optimizer=True."
        if shares["other"] >= 0.25:
            yield f"{shares['other']:.0%} of the step is other work, such as logging; {_PROFILE}."
        if bottleneck in ("forward", "backward") and not self.straggler:
            remedy = "Try compile=True" if unused("compile") else "Try compile_mode=max-autotune"
            yield f"The model takes most of the step. {remedy}; {_PROFILE}."
        if not saw_loader:
            yield "No DataLoader was seen, so any time spent on making batches counts as forward."
