"""What runs in a worker: it loads a batch, and checks that doing so left no trace in its process.

A load that changes nothing is one that the training process can skip. At the first load that does change
something, the training process is therefore still in stock's state, and can take over.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import signal
import sys
import time
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

import torch

from hyperacc.compat.torch import dataloader as private
from hyperacc.errors import summary
from hyperacc.passes.dataloader import generators, survey, transport
from hyperacc.passes.dataloader.snapshot import Snapshot
from hyperacc.runtime import random_state

CHANGES = "it changes as it is read (a counter or a cache), and workers would each change a copy"
HIDDEN_GENERATOR = "it draws from a random generator that is not global, whose numbers workers would repeat"
HIDDEN_STATE = "it loads the same indices differently twice, from a hidden random generator or other state"


@dataclass(frozen=True)
class Habits:
    """What the trial found harmless in a dataset."""

    #: Its first batch fills in attributes or opens files.
    settles: bool = False
    #: It draws from the system's entropy, so no two loads agree, with or without workers.
    unrepeatable: bool = False


@dataclass
class Verdict:
    #: Why no worker may load this dataset.
    problem: str | None = None
    #: Why this batch could not be loaded here.
    failure: str | None = None
    drew: bool = False
    rows: int = 0


class Checker:
    """Loads batches, and notices what else each load does."""

    def __init__(self, fetcher: Any, watched: list[Any], snapshot: Snapshot | None = None) -> None:
        self.fetcher, self._watched = fetcher, watched
        self.snapshot = snapshot or Snapshot(survey.Survey(fetcher.dataset, fetcher.collate_fn))
        self._original = self.snapshot
        #: The state in which the last load left the global generators, if it drew from them.
        self.drawn: list[Any] | None = None
        self.used_hidden_generator = self.imported = False
        self.seconds = 0.0

    def load(self, index: Any, seed: int) -> transport.Packed:
        generators.reset_native()
        native, modules = generators.draw_native(), len(sys.modules)
        generators.reset_native()
        generators.seed_globals(seed)
        shared, hidden = random_state.global_states(), generators.states(self._watched)
        try:
            start = time.perf_counter()
            batch = self.fetcher.fetch(index)
            self.seconds = time.perf_counter() - start
            return transport.pack(batch)
        finally:
            after = random_state.global_states()
            self.drawn = after if after != shared else None
            self.used_hidden_generator |= generators.states(self._watched) != hidden
            self.used_hidden_generator |= generators.draw_native()[: len(native)] != native
            self.imported = len(sys.modules) != modules
            if self.imported:
                self._watched = self._watched + generators.in_modules(list(sys.modules)[modules:])

    def settle(self) -> str | None:
        """Accept what the dataset has filled in so far, unless that is a hazard."""
        found = survey.Survey(self.fetcher.dataset, self.fetcher.collate_fn)
        self.snapshot = Snapshot(found)
        return survey.hazard(found.objects, handles=False)

    def rows(self, index: Any) -> int:
        """For comparison with the training process, whose dataset has filled in nothing."""
        return self._original.rows(self.fetcher, index)

    def problem(self) -> str | None:
        if self.used_hidden_generator:
            return HIDDEN_GENERATOR
        return CHANGES if self.snapshot.changed() else None


def _answer(
    checker: Checker, habits: Habits, first: bool, index: Any, seed: int, twice: bool
) -> tuple[Verdict, transport.Packed]:
    nothing = transport.Packed(b"")
    try:
        packed = checker.load(transport.loads(index), seed)
        drawn, problem = checker.drawn, None
        if first and habits.settles and checker.snapshot.changed():
            problem, twice = checker.settle(), True
        # A module that this load imported was not watched yet.
        if twice or checker.imported:
            checksums = packed.checksums()
            packed = checker.load(transport.loads(index), seed)
            if not habits.unrepeatable and (packed.checksums() != checksums or checker.drawn != drawn):
                problem = problem or checker.problem() or HIDDEN_STATE
    except BaseException as error:
        return Verdict(checker.problem(), failure=summary(error)), nothing
    if problem := problem or checker.problem():
        return Verdict(problem), nothing
    return Verdict(drew=drawn is not None, rows=checker.rows(transport.loads(index))), packed


def enter(number: int, count: int, seed: int, dataset: Any) -> None:
    """Prepare a new process as torch prepares a worker."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a trainer's handler would keep it alive at exit
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the loop may catch the interrupt and go on
    torch.set_num_threads(1)
    private.become_worker(number, count, seed, dataset)


def serve(
    connection: Any,
    place: tuple[int, int, int],
    fetcher: Any,
    habits: Habits,
    inherited: tuple[list[Any], Snapshot] | None,
) -> None:
    """Answer requests until the training process hangs up or ends. Only a fork can inherit."""
    enter(*place, fetcher.dataset)
    parent: Any = multiprocessing.parent_process()
    # Whatever goes wrong here, the training process sees the connection close and loads by itself.
    with contextlib.suppress(Exception):
        checker = Checker(fetcher, *(inherited or (generators.in_process(), None)))
        first = True
        while parent.sentinel not in wait([connection, parent.sentinel]):
            transport.send(connection, *_answer(checker, habits, first, *connection.recv()))
            first = False
