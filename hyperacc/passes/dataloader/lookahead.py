"""Serves torch's single-process iterator with batches that workers loaded ahead.

That iterator stays in charge: it advances the sampler and draws its seed exactly as in stock. Only its
fetcher is ours. A worker's batch is used if it has the indices that the iterator asks for, and the dataset
has changed neither here nor there. Every other batch is loaded here, as in stock.
"""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass, field
from typing import Any

import torch

from hyperacc.compat.torch import dataloader as private
from hyperacc.errors import summary
from hyperacc.passes.base import DETERMINISTIC
from hyperacc.passes.dataloader import generators, survey, transport
from hyperacc.passes.dataloader.forecast import Forecast, NoForecastError
from hyperacc.passes.dataloader.pool import Pool
from hyperacc.passes.dataloader.snapshot import Snapshot
from hyperacc.passes.dataloader.worker import Habits, Verdict
from hyperacc.runtime import random_state

DRAWS_DIFFER = "random augmentation, and later draws, may differ from stock"

#: Up to so many workers load their first batch twice.
_FIRST_CHECKS = 3
#: Then one does so in so many rounds of all workers, because that can hold up a whole round.
_CHECK_EVERY = 32
#: Batches after which workers have repaid their start, so that earlier interruptions are forgotten.
_REPAID = 32
_DATASET_CHANGED = "the dataset changed in the middle of an epoch"


@dataclass(eq=False)
class Plan:
    """What the iterators of a tuned loader, and of the loaders built from it, have in common."""

    workers: int
    prefetch: int
    context: Any
    habits: Habits
    #: Seconds after which a worker counts as stuck.
    patience: float
    #: Whether hyperacc chose the workers by itself.
    auto: bool
    note: Callable[[str], None]
    stopped: bool = False
    interruptions: int = 0
    #: Batches to load in the training process before workers start again.
    pause: int = 0
    pools: weakref.WeakSet[Pool] = field(default_factory=weakref.WeakSet)

    @functools.cached_property
    def generators(self) -> list[Any]:
        return generators.in_process()

    @property
    def must_keep_random_draws(self) -> bool:
        return self.auto and torch.are_deterministic_algorithms_enabled()

    def stop(self) -> None:
        self.stopped = True
        for pool in list(self.pools):
            pool.close()


class _UnusableError(Exception):
    """Why workers cannot serve the batch. If that is `final`, they serve no later one either."""

    def __init__(self, reason: str, final: bool = False) -> None:
        super().__init__(reason)
        self.final = final


class _Run:
    """Workers that started from one state of the dataset and the sampler."""

    def __init__(self, plan: Plan, fetcher: Any, iterator: Any, index: Any, seed: int) -> None:
        found = survey.Survey(fetcher.dataset, fetcher.collate_fn)
        if hazard := survey.hazard(found.objects):
            raise _UnusableError(hazard)
        self._plan, self._fetcher, self._seed = plan, fetcher, seed
        self._snapshot = Snapshot(found)
        self._requested = self.served = 0
        self.pool = Pool(private.pinning_setup(iterator))
        plan.pools.add(self.pool)
        forks = plan.context.get_start_method() == "fork"
        inherited = (plan.generators, self._snapshot) if forks else None
        for number in range(plan.workers):
            place = number, plan.workers, seed + number
            self.pool.add_worker(plan.context, place, fetcher, plan.habits, inherited)
        self._forecast = Forecast(*private.sampler_of(iterator), fetcher.dataset)
        self.pool.cleanups.append(self._forecast.close)
        self._request(transport.dumps(index))

    def _request(self, index: list[bytes]) -> None:
        number, workers = self._requested, self._plan.workers
        twice = number < min(_FIRST_CHECKS, workers) or number % (_CHECK_EVERY * workers) == 0
        self.pool.request(index, self._seed + number, twice and not self._plan.habits.unrepeatable)
        self._requested += 1

    def _fill(self) -> None:
        try:
            while len(self.pool.pending) < self._plan.workers * self._plan.prefetch:
                if (index := self._forecast.next()) is None:
                    return
                self._request(index)
        except NoForecastError:
            raise _UnusableError("its sampler cannot run ahead in another process", final=True) from None

    def take(self, index: Any) -> tuple[Verdict, Any]:
        self._fill()
        if not self.pool.pending or self.pool.pending[0][0] != transport.dumps(index):
            raise _UnusableError("its sampler follows training, so the next indices are not known ahead")
        if self._snapshot.changed():
            raise _UnusableError(_DATASET_CHANGED)
        _, future = self.pool.pending.popleft()
        if not futures.wait([future], self._plan.patience).done:
            raise _UnusableError("a worker is stuck", final=True)
        if (answer := future.result()) is None:
            raise _UnusableError("a worker died")
        verdict, packed = answer
        if verdict.problem:
            raise _UnusableError(verdict.problem, final=True)
        if verdict.drew and self._plan.must_keep_random_draws:
            raise _UnusableError(DETERMINISTIC, final=True)
        if not verdict.failure and verdict.rows != self._snapshot.rows(self._fetcher, index):
            raise _UnusableError(_DATASET_CHANGED)
        self._fill()
        self.served += 1
        return verdict, None if verdict.failure else packed.unpack()


class Lookahead:
    """Stands in for an iterator's fetcher. Workers start at the first batch, after any epoch hooks."""

    def __init__(self, plan: Plan, fetcher: Any, iterator: Any) -> None:
        self._plan, self._fetcher = plan, fetcher
        self._iterator = weakref.ref(iterator)  # dropping it must end the workers at once
        #: Each batch has its own seed, so the number of workers decides no draw.
        self._seed = private.base_seed(iterator) - 1
        self._run: _Run | None = None
        self._pid = os.getpid()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_fetcher"), name)

    def fetch(self, index: Any) -> Any:
        self._seed += 1
        verdict, batch = self._from_worker(index)
        if verdict is None:
            return self._fetcher.fetch(index)
        if verdict.drew:
            self._plan.note(DRAWS_DIFFER)
        if not verdict.failure:
            return batch
        # Loading it again, with the same draws, raises the dataset's own exception with its own traceback.
        if self._plan.must_keep_random_draws:
            batch = self._fetcher.fetch(index)
        else:
            with random_state.preserved():
                generators.seed_globals(self._seed)
                batch = self._fetcher.fetch(index)
        self._interrupt(f"a batch fails in a worker ({verdict.failure})")
        return batch

    def _from_worker(self, index: Any) -> tuple[Verdict | None, Any]:
        plan = self._plan
        if plan.stopped or os.getpid() != self._pid:
            return None, None
        if self._run is None and plan.pause:
            plan.pause -= 1
            return None, None
        try:
            self._run = self._run or _Run(plan, self._fetcher, self._iterator(), index, self._seed)
            result = self._run.take(index)
        except _UnusableError as reason:
            self._interrupt(str(reason), reason.final)
            return None, None
        except Exception as error:
            self._interrupt(f"they raised {summary(error)}")
            return None, None
        if self._run.served == _REPAID or not self._run.pool.pending:
            plan.interruptions = 0
        if not self._run.pool.pending:
            self._close()
        return result

    def _close(self) -> None:
        if self._run:
            self._run.pool.close()
        self._run = None

    def _interrupt(self, reason: str, final: bool = False) -> None:
        """Each interruption in a row doubles the pause, which bounds the time spent on starting workers."""
        self._close()
        self._plan.note(f"workers {'stopped' if final else 'paused'}, because {reason}")
        self._plan.pause = 2**self._plan.interruptions
        self._plan.interruptions += 1
        if final:
            self._plan.stop()
