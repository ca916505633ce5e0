"""Runs the passes in order, undoes them, and fills the report."""

from __future__ import annotations

import atexit
import os
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from hyperacc import outcomes, ranks
from hyperacc.errors import ConfigError, StrictError, summary
from hyperacc.log import logger
from hyperacc.options import FEATURES, Options
from hyperacc.passes import PASSES, Declined, Job, Pass, Phase, loader
from hyperacc.patching import Edits, Shared


class _Process:
    """The target of process-wide passes."""


PROCESS = _Process()

#: Engines whose edits are in place, oldest first.
live: list[Engine] = []


@dataclass(frozen=True)
class _Applied:
    work: Pass
    target: weakref.ref[Any]


class Engine:
    """Applies one set of options for one entry point. Engines that are live together share a report."""

    def __init__(self, options: Options) -> None:
        self.options = options
        #: The entry point's own edits, undone after the passes.
        self.edits = Edits()
        self._applied: list[_Applied] = []
        self._phases: set[Phase] = set()
        self._report: outcomes.Report | None = None
        self._device: torch.device | None = None
        self._stepped = self._follows = False
        self._pid, self._rank = os.getpid(), 0

    def start(self) -> None:
        """Join the live engines. One that starts again continues its report, as `test` does after `fit`."""
        if self in live:
            return
        if not live and self._report is not outcomes.current():
            outcomes.begin()
        self._report, self._pid = outcomes.current(), os.getpid()
        live.append(self)
        if self.options.was_set("log_level"):
            before = logger.level
            logger.setLevel(self.options["log_level"])
            self.edits.on_undo(lambda: logger.setLevel(before))
        if ranks.current().rank == 0:
            for warning in self.options.warnings:
                logger.warning("%s", warning)
        phases = {cls.name: cls.phase for cls in PASSES}
        for feature in FEATURES:
            outcome = self._report.features[feature.name]
            if self.options.enabled(feature.name):
                outcome.enabled = True
                phase = phases.get(feature.name)
                outcome.default_reason = f"was given no {phase.value}" if phase else "not used by this run"
            elif not outcome.enabled and self.options.was_set(feature.name):
                outcome.default_reason = f"turned off by {self.options.sources[feature.name]}"

    def run(self, phase: Phase, target: Any, job: Job) -> bool:
        """Apply the phase's passes to the target in place. True if any did something."""
        self.start()
        self._phases.add(phase)
        self._rank = job.ranks.rank
        if phase is Phase.MODEL:
            self._device = job.device
        self._forget_the_dead()
        wanted = [cls for cls in PASSES if cls.phase is phase and self.options.enabled(cls.name)]
        fresh = [cls for cls in wanted if not _is_applied(cls, target)]
        return any([self._apply(cls(self.options, job, outcomes.current()), target) for cls in fresh])  # noqa: C419

    def tuned(self, original: Any, job: Job) -> Any:
        """A tuned copy of a loader, or the loader itself if nothing about it should change."""
        if not self.options.enabled(loader.Loader.name) or _is_applied(loader.Loader, original):
            self.start()
            return original
        twin = loader.copy_of(original) if isinstance(original, DataLoader) else original
        return twin if self.run(Phase.LOADER, twin, job) else original

    def _apply(self, work: Pass, target: Any) -> bool:
        try:
            if reason := work.job.vetoes.get(work.name) or work.declines(target):
                raise Declined(reason)
            work.apply(target)
        except Declined as declined:
            work.edits.undo()
            work.outcome.note(str(declined))
            if work.phase in (Phase.PROCESS, Phase.MODEL):  # a job may have several of the others
                self._demand_effect(work.name)
            return False
        except Exception as error:
            work.edits.undo()
            if isinstance(error, ConfigError | StrictError):
                raise
            work.fault(f"taken back, because applying it raised {summary(error)}")
            return False
        self._applied.append(_Applied(work, weakref.ref(target)))
        return True

    def _forget_the_dead(self) -> None:
        for applied in [applied for applied in self._applied if applied.target() is None]:
            applied.work.edits.undo()
            self._applied.remove(applied)

    def follow_optimizers(self) -> None:
        """For entry points without events of their own: a step ends when any optimizer has stepped."""
        self.start()
        if not self._follows:
            self._follows = True
            self.edits.on_undo(lambda: setattr(self, "_follows", False))
            _following.acquire(self.edits)

    def step_ended(self) -> None:
        for applied in list(self._applied):
            try:
                applied.work.after_step()
            except StrictError:
                raise
            except Exception as error:
                self._applied.remove(applied)
                applied.work.edits.undo()
                applied.work.outcome.withdrawn = True
                applied.work.fault(f"taken back, because it raised {summary(error)}")
        if not self._stepped:
            self._stepped = True
            self._first_step_ended()

    def _first_step_ended(self) -> None:
        report = outcomes.current()
        compiled = report.features["compile"].details.get("graphs")
        for applied in self._applied:
            outcome = applied.work.outcome
            if compiled and applied.work.phase is Phase.MODEL and outcome.status == "pending":
                outcome.waiting, outcome.delegated = False, True
                outcome.note("left to the compiler")
        if not report.logged and ranks.current().rank == 0 and self.options.any_enabled:
            report.logged = True
            logger.info("HyperAcc report after the first step:\n%s", report)

    def _demand_effect(self, feature: str) -> None:
        outcome = outcomes.current().features[feature]
        idle = outcome.status != "applied" and not outcome.delegated
        if self.options["strict"] and self.options.is_on(feature) and idle:
            raise StrictError(f"{feature} is on but did nothing: {outcome.reason}")

    def demand_effects(self) -> None:
        """Under `strict`, raise if a feature that is on has had its chance and done nothing."""
        for cls in PASSES:
            if cls.phase in self._phases:
                self._demand_effect(cls.name)

    def close(self) -> None:
        """Write the report and take every edit back."""
        if self not in live:
            return
        live.remove(self)
        if self.options["report"] and self._report:
            self._report.write(self.options["report"], self._rank)
        while self._applied:
            self._applied.pop().work.edits.undo()
        self.edits.undo()
        self._phases.clear()


def _is_applied(cls: type[Pass], target: Any) -> bool:
    return any(type(a.work) is cls and a.target() is target for engine in live for a in engine._applied)


def _optimizer_stepped(*_: Any) -> None:
    for engine in [engine for engine in live if engine._follows]:
        first = not engine._stepped
        engine.step_ended()
        if first:
            engine.demand_effects()


def _follow(edits: Edits) -> None:
    edits.on_undo(register_optimizer_step_post_hook(_optimizer_stepped).remove)


_following = Shared(_follow)


def last_device() -> torch.device | None:
    """The device of the model that a live engine was given last."""
    return next((engine._device for engine in live[::-1] if engine._device), None)


def undo() -> None:
    for engine in live[::-1]:
        engine.close()


@atexit.register
def _finish() -> None:
    for engine in live[::-1]:
        # Closing restores what outlives the process, such as the host's huge-page mode.
        if engine._pid == os.getpid():
            engine.close()
