"""Adds up the steps' parts in constant memory, finds the rank that others wait for, and gives advice."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from statistics import median, median_low
from typing import Any, NamedTuple

from hyperacc.compat.torch.distributed import default_store
from hyperacc.errors import summary
from hyperacc.options import Options
from hyperacc.outcomes import STEP_PARTS, Report, Steps
from hyperacc.runtime import ranks
from hyperacc.runtime.log import logger

#: A step is judged against the others of its block.
_BLOCK = 64
_PROFILE = "profiling.enable_profiling=true shows the operators"
_STORE_KEY = "hyperacc/steps/"
_EXCHANGE_PERIOD = 512
#: A rank straggles if it is behind the typical other rank by this share of the step.
_MARGIN = 0.15
# No rank waits for another in the first set. With DDP the others wait in backward, which the second omits.
_OWN_TIME = (("data", "gc"), ("data", "gc", "forward", "optimizer", "other"))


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
        sums = [sum(column) for column in zip(self._sums, *kept, strict=True)]
        return self._count + len(kept), Step(*sums)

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
            remedy = (
                "Try compile=True" if unused("compile") else "Try compile_mode=max-autotune-no-cudagraphs"
            )
            yield f"The model takes most of the step. {remedy}; {_PROFILE}."
        if not saw_loader:
            yield "No DataLoader was seen, so any time spent on making batches counts as forward."


def find_straggler(means: list[dict[str, float]]) -> tuple[int, str] | None:
    """The straggler and the part in which it loses most, from each rank's mean seconds."""

    def excess(rank: int, parts: tuple[str, ...]) -> float:
        times = [sum(mean[part] for part in parts) for mean in means]
        return times.pop(rank) - median(times)

    step = median(sum(mean.values()) for mean in means)
    for parts in _OWN_TIME:
        _, slowest = max((sum(mean[part] for part in parts), rank) for rank, mean in enumerate(means))
        if excess(slowest, parts) > _MARGIN * step:
            return slowest, max((excess(slowest, (part,)), part) for part in parts)[1]
    return None


class Exchange:
    """Compares the ranks' figures through the process group's key-value store.

    A round takes three steps: every rank writes, rank 0 judges, and the others read its verdict. Each reads
    only what is there already, so a rank that ends early or measures nothing holds nobody up.
    """

    def __init__(self, breakdown: Breakdown) -> None:
        self._breakdown = breakdown
        self._stages = [self._write, self._judge, self._read]
        self._began = -len(self._stages)

    def step_ended(self, step: int) -> None:
        if step % _EXCHANGE_PERIOD == 0 or (step >= 4 and step.bit_count() == 1):  # 4, 8, 16 and so on
            self._began = step
        if step - self._began >= len(self._stages):
            return
        try:
            self._store, self._place = default_store(), ranks.current()
            if self._store is not None and self._place.world_size > 1:
                self._stages[step - self._began]()
        except Exception as error:  # the rank that served the store has ended
            logger.debug("[step_times] No more figures from other ranks: %s", summary(error))
            self._stages = []
        finally:
            self._store = None

    def _write(self) -> None:
        count, sums = self._breakdown.totals()
        if count:
            means = {part: seconds / count for part, seconds in sums.parts().items()}
            self._store.set(f"{_STORE_KEY}{self._place.rank}", json.dumps(means))

    def _judge(self) -> None:
        keys = [f"{_STORE_KEY}{rank}" for rank in range(self._place.world_size)]
        if self._place.rank == 0 and self._store.check(keys):
            shared = [json.loads(text) for text in self._store.multi_get(keys)]
            self._breakdown.straggler = find_straggler(shared)
            self._store.set(f"{_STORE_KEY}verdict", json.dumps(self._breakdown.straggler))

    def _read(self) -> None:
        if self._place.rank != 0 and self._store.check([f"{_STORE_KEY}verdict"]):
            self._breakdown.straggler = json.loads(self._store.get(f"{_STORE_KEY}verdict"))
