"""Adds up the steps' parts in constant memory, and finds the rank that others wait for."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable
from statistics import median, median_low
from time import monotonic
from typing import Any, NamedTuple

from hyperacc.compat.torch.distributed import default_store
from hyperacc.diagnostics.advice import Evidence, about_data, advice
from hyperacc.diagnostics.costs import Costs
from hyperacc.diagnostics.operators import COMPILED
from hyperacc.diagnostics.training_loop import Loop
from hyperacc.errors import summary
from hyperacc.hardware import limits
from hyperacc.options import Options
from hyperacc.outcomes import STEP_PARTS, Report, Steps
from hyperacc.passes import Job
from hyperacc.passes.dataloader.budget import rank_cpus
from hyperacc.runtime import ranks
from hyperacc.runtime.log import logger

#: A step is judged against the others of its block.
_BLOCK = 64
#: The steps that a logged figure is the mean of.
_RECENT = 32
_MOST_OPERATORS = 10
#: If the recorded step stands for less of the mean step than this, other steps do work that it did not.
_ALIKE = 0.8
#: With a larger share of the step unrecorded, the share that is untouched is not known.
_MOST_UNRECORDED = 0.2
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
    backwards: int = 0
    samples: int = 0
    tokens: int = 0
    unsized: int = 0

    def parts(self) -> dict[str, float]:
        return {part: getattr(self, part) for part in STEP_PARTS}


def _sum(steps: list[Step]) -> Step:
    return Step(*[sum(column) for column in zip(*steps, strict=True)])


def _seconds(steps: list[Step]) -> float:
    return sum(sum(step.parts().values()) for step in steps)


def _usual(block: list[Step]) -> list[Step]:
    """The steps without a pause that nobody announced: a checkpoint, an evaluation, a recompilation.

    Long steps that keep coming are the job's own rhythm, as where every fourth step generates, and they stay.
    Long waits for data or for the collector come in bursts by their nature, so they rule out no step.
    """
    if not block:
        return block
    other = median_low(step.other for step in block)
    batches = median_low(step.batches for step in block)
    work = median_low(step.forward + step.backward + step.optimizer for step in block)
    usual = work + other + median_low(step.data for step in block)
    paused = {
        index
        for index, step in enumerate(block)
        if step.other > 2 * other + usual or step.batches > 2 * batches + 1
    }
    # A rank that waits for another's burst of loading does so in backward, which gets more room.
    slow = {
        index
        for index, step in enumerate(block)
        if step.forward + step.optimizer > 4 * usual or step.backward > 20 * usual
    }
    rare = max(1, len(block) // 10)
    # Warming up is confined to one half. Without a loader, a pause between two steps shows as `forward`.
    recurs = len({2 * index // len(block) for index in slow}) == 2
    is_rhythm = recurs and (len(slow) > rare or any(step.batches for step in block))
    outliers = (paused if len(paused) <= rare else set()) | (set() if is_rhythm else slow)
    return [step for index, step in enumerate(block) if index not in outliers]


class Breakdown(Steps):
    def __init__(
        self, options: Options, report: Report, job: Job, loop: Loop, catch_up: Callable[[], None]
    ) -> None:
        #: Adds the steps that are still queued.
        self._catch_up = catch_up
        self._options, self._features = options, report.features
        self._job, self._loop, self.costs = job, loop, Costs()
        self._count, self._sums = 0, Step()
        self._outlier_seconds = 0.0
        self._block: list[Step] = []
        #: A rank, and the part in which it loses most.
        self.straggler: tuple[int, str] | None = None
        self._final: tuple[dict[str, Any], dict[str, float]] | None = None
        self._has_told = False
        self.start_measuring()

    def start_measuring(self) -> None:
        self._cpu_at_start = monotonic(), limits.cpu_seconds()

    def add(self, step: Step) -> None:
        self._block.append(step)
        # Half stays, so that the latest steps always have others to be judged against.
        if len(self._block) == 2 * _BLOCK:
            self._outlier_seconds = self._outlier_seconds_with(self._block[:_BLOCK])
            self._count, self._sums = self._totals_with(self._block[:_BLOCK])
            del self._block[:_BLOCK]
            self._tell_of_waiting()

    def _tell_of_waiting(self) -> None:
        """Log a wait for data once, while there is still time to restart the job with workers."""
        if self._has_told or self._job.ranks.rank or not (total := sum(self._sums.parts().values())):
            return
        load = self._busy_cpus() / max(1, rank_cpus(self._job))
        if line := about_data(self._sums.data / total, self._features["dataloader"], load):
            self._has_told = True
            logger.info("%s", line)

    def _busy_cpus(self) -> float:
        began, used = self._cpu_at_start
        return (limits.cpu_seconds() - used) / (monotonic() - began)

    def _totals_with(self, block: list[Step]) -> tuple[int, Step]:
        kept = _usual(block)
        return self._count + len(kept), _sum([self._sums, *kept])

    def _outlier_seconds_with(self, block: list[Step]) -> float:
        return self._outlier_seconds + _seconds(block) - _seconds(_usual(block))

    def totals(self) -> tuple[int, Step]:
        """How many steps count, and their sum."""
        self._catch_up()
        return self._totals_with(self._block)

    def _rates(self, count: int, sums: Step) -> dict[str, Any]:
        total = sum(sums.parts().values())
        return {
            "seconds": total / count,
            "shares": {name: seconds / total for name, seconds in sums.parts().items()},
            "samples_per_second": None if sums.unsized else sums.samples / total or None,
            "tokens_per_second": sums.tokens / total or None,
        }

    def _whole_run(self) -> dict[str, Any]:
        pauses = {f"{kind}_seconds": seconds for kind, seconds in self._loop.pauses.seconds().items()}
        return {"peak_memory_mb": self._loop.device.peak_bytes() / 2**20, **pauses}

    def latest(self) -> dict[str, float]:
        if self._final:
            return self._final[1]
        self._catch_up()
        recent = _usual(self._block[-_RECENT:])
        figures = self._whole_run()
        if sum((sums := _sum(recent)).parts().values()):
            figures |= self._rates(len(recent), sums)
            figures["step_seconds"] = figures.pop("seconds")
            figures |= {f"share_{part}": share for part, share in figures.pop("shares").items()}
        return {name: value for name, value in figures.items() if value is not None}

    def to_dict(self) -> dict[str, Any]:
        if self._final:
            return copy.deepcopy(self._final[0])
        count, sums = self.totals()
        steps = super().to_dict() | self._whole_run()
        if not sum(sums.parts().values()):
            return steps
        steps |= self._rates(count, sums) | {"count": count}
        steps["outlier_seconds"] = self._outlier_seconds_with(self._block)
        steps["bottleneck"] = max(steps["shares"], key=steps["shares"].get)
        steps["straggler"] = self.straggler[0] if self.straggler else None
        weight = self._weight_of_recording(steps["seconds"], steps["shares"]["backward"])
        steps |= self._operators(weight, steps["shares"]["forward"] + steps["shares"]["backward"])
        evidence = Evidence(
            steps,
            self._options,
            self._features,
            self._loop.device,
            self.costs,
            self.straggler,
            weight=weight,
            batches=sums.batches / count,
            backwards=sums.backwards / count,
            cpus=rank_cpus(self._job),
            busy=self._busy_cpus(),
        )
        return steps | {"advice": advice(evidence)}

    def _weight_of_recording(self, mean_seconds: float, backward_share: float) -> float:
        """The share of the mean step that the recorded step stands for, as where only some steps generate.

        A busy machine also makes other steps longer, but it does not lower backward's share of them.
        """
        if not ((measured := self.costs.operators) and measured.in_backward):
            return 1.0
        by_length = measured.total / measured.steps / mean_seconds
        weight = max(by_length, backward_share * measured.total / measured.in_backward)
        return weight if weight < _ALIKE else 1.0

    def _operators(self, weight: float, in_model: float) -> dict[str, Any]:
        """As shares of the whole step."""
        if not ((measured := self.costs.operators) and measured.total):
            return {}
        ranked = sorted(measured.seconds.items(), key=lambda item: -item[1])[:_MOST_OPERATORS]
        we_compile = self._features["compile"].status == "applied"

        def is_ours(name: str, has_our_kernel: bool) -> bool:
            return has_our_kernel or (name == COMPILED and we_compile)

        unrecorded = max(0.0, in_model - weight * measured.recorded / measured.total)
        untouched = weight * measured.share(lambda *key: not is_ours(*key))
        return {
            "operators": [
                {"name": key[0], "share": weight * seconds / measured.total, "ours": is_ours(*key)}
                for key, seconds in ranked
            ],
            "untouched_share": untouched if unrecorded <= _MOST_UNRECORDED else None,
            "unrecorded_share": unrecorded,
        }

    def finish(self) -> None:
        """What the process does after the run is not in its figures."""
        final = super().to_dict(), dict[str, float]()
        try:
            final = self.to_dict(), self.latest()
        finally:  # a device that has failed must not be asked again, when the report is written
            self._final = final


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
            store, place = default_store(), ranks.current()
            if store is not None and place.world_size > 1:
                self._stages[step - self._began](store, place)
        except Exception as error:  # the rank that served the store has ended
            logger.debug("[step_times] No more figures from other ranks: %s", summary(error))
            self._stages = []

    def _write(self, store: Any, place: ranks.Ranks) -> None:
        count, sums = self._breakdown.totals()
        if count:
            means = {part: seconds / count for part, seconds in sums.parts().items()}
            store.set(f"{_STORE_KEY}{place.rank}", json.dumps(means))

    def _judge(self, store: Any, place: ranks.Ranks) -> None:
        keys = [f"{_STORE_KEY}{rank}" for rank in range(place.world_size)]
        if place.rank == 0 and store.check(keys):
            shared = [json.loads(text) for text in store.multi_get(keys)]
            self._breakdown.straggler = find_straggler(shared)
            store.set(f"{_STORE_KEY}verdict", json.dumps(self._breakdown.straggler))

    def _read(self, store: Any, place: ranks.Ranks) -> None:
        if place.rank != 0 and store.check([f"{_STORE_KEY}verdict"]):
            self._breakdown.straggler = json.loads(store.get(f"{_STORE_KEY}verdict"))
