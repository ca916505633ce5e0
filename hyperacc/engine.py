"""Runs the passes in order, undoes them, and fills the report. Importing it does not import torch."""

from __future__ import annotations

import atexit
import gc
import os
import weakref
from dataclasses import dataclass
from typing import Any

from hyperacc import diagnostics, outcomes
from hyperacc.errors import ConfigError, StrictError, summary
from hyperacc.options import Options
from hyperacc.passes import Declined, Job, Pass, Phase, passes_of
from hyperacc.runtime import ranks
from hyperacc.runtime.edits import Edits
from hyperacc.runtime.log import logger


class _Process:
    """The target of process-wide passes."""


PROCESS = _Process()

#: Engines whose edits are in place, oldest first.
live: list[Engine] = []

#: Steps for which `strict` waits for an optimizer that exists but has not stepped.
_STRICT_PATIENCE = 100

#: A feature and the id of its target.
_Key = tuple[str, int]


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
        self.diagnostics = diagnostics.Diagnostics(options)
        #: In the order of their application.
        self._applied: dict[_Key, _Applied] = {}
        #: Those that have an `after_step`, and those whose target has been freed. With an optimizer for
        #: each parameter there are thousands of others, which neither a step nor `run` may walk through.
        self._listening: dict[_Key, Pass] = {}
        self._dead: list[_Key] = []
        self._phases: set[Phase] = set()
        self._report: outcomes.Report | None = None
        self._job: Job | None = None
        #: Everything that this engine was given, so that a flag's hooks leave it alone.
        self._given: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._steps = 0
        self._follows = self._framework = self._judged = False
        #: The ids of parameters whose optimizers `strict` waits for. None until the first one has stepped.
        self._awaited: set[int] | None = None
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._pid = os.getpid()

    def start(self) -> None:
        """Join the live engines. One that starts again continues its report, as `test` does after `fit`."""
        if self in live:
            return
        self.diagnostics.prepare()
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
        self._report.expect(self.options)

    def run(self, phase: Phase, target: Any, job: Job) -> bool:
        """Apply the phase's passes to the target in place. True if any did something."""
        self.start()
        self._forget_the_dead()
        report = outcomes.current()
        if job.device:
            self._phases.add(phase)
            report.rank = job.ranks.rank
        if phase is Phase.MODEL:
            self._job = job
        self._given.update(
            (id(part), part) for part in (target.modules() if phase is Phase.MODEL else [target])
        )
        if phase is Phase.PROCESS and self._follows and self.options["strict"] and self.options.enabled("gc"):
            self._find_optimizers()  # now, because that pass hides what exists from the collector
        if phase is Phase.PROCESS and job.device:
            for applied in [applied for engine in live for applied in engine._applied.values()]:
                applied.work.job_found()
        changed = False
        for feature, cls in passes_of(phase):
            if self.options.enabled(feature.name) and not _is_applied(feature.name, target):
                work = cls(feature, phase, self.options, job, report)
                changed |= (bool(job.device) or work.can_apply_at_import()) and self._apply(work, target)
        if self._follows and phase in (Phase.MODEL, Phase.OPTIMIZER):
            self.diagnostics.begin(job, target if phase is Phase.MODEL else None)
        return changed

    def was_given(self, target: Any) -> bool:
        return id(target) in self._given

    def take_model(self, model: Any, job: Job) -> None:
        """Tune the host, now that the device is known, and then the model."""
        self.run(Phase.PROCESS, PROCESS, job)
        self.run(Phase.MODEL, model, job)

    def tuned(self, original: Any, job: Job) -> Any:
        """A tuned copy of a loader, or the loader itself if nothing about it should change."""
        from hyperacc.passes import dataloader

        self.start()
        if self._follows:
            self.diagnostics.begin(job, guessed=True)
        if not hasattr(type(original), "__weakref__") or _is_applied("dataloader", original):
            return original  # such as a list of batches
        self._given[id(original)] = original
        if not self.options.enabled("dataloader"):
            return original
        twin = dataloader.copy_of(original)
        return twin if self.run(Phase.LOADER, twin, job) else original

    def attached(self, feature: str, reason: str) -> None:
        """Record that a framework's own feature is in effect."""
        self.start()
        self._framework = True
        if self.options.any_enabled:
            outcome = outcomes.current().features[feature]
            outcome.enabled = outcome.done = True
            outcome.note(reason)

    def _apply(self, work: Pass, target: Any) -> bool:
        try:
            if reason := work.job.vetoes.get(work.name) or work.declines(target):
                raise Declined(reason)
            work.apply(target)
        except Declined as declined:
            work.edits.undo()
            work.outcome.note(str(declined))
            if work.phase in (Phase.PROCESS, Phase.MODEL):  # a job may have several of the others
                outcomes.current().demand_effect(work.name, self.options)
            return False
        except Exception as error:
            work.edits.undo()
            if isinstance(error, ConfigError | StrictError):
                raise
            work.fault(f"taken back, because applying it raised {summary(error)}")
            return False
        key, dead = (work.name, id(target)), self._dead
        self._applied[key] = _Applied(work, weakref.ref(target, lambda _: dead.append(key)))
        if type(work).after_step is not Pass.after_step:
            self._listening[key] = work
        return True

    def _forget_the_dead(self) -> None:
        while self._dead:
            key = self._dead.pop()
            if key in self._applied and self._applied[key].target() is None:
                self._take_back(key)

    def _take_back(self, key: _Key) -> None:
        self._listening.pop(key, None)
        self._applied.pop(key).work.edits.undo()

    def follow_optimizers(self) -> None:
        """For entry points without events of their own: a step ends when its optimizers have stepped."""
        self.start()
        if not self._follows:
            self._follows = True
            self.edits.on_undo(lambda: setattr(self, "_follows", False))
            from hyperacc.compat.torch import steps

            steps.subscribe(self.edits, self._clock_ticked, optimizer_stepped=self._optimizer_stepped)

    def _clock_ticked(self, _: Any) -> None:
        self.step_ended()
        self._judge_when_due()

    def step_ended(self) -> None:
        for key, work in list(self._listening.items()):
            try:
                work.after_step()
            except StrictError:
                raise
            except Exception as error:
                self._take_back(key)
                work.outcome.withdrawn = True
                work.fault(f"taken back, because it raised {summary(error)}")
        self._steps += 1
        if self._steps == 1:
            self._first_step_ended()

    def _first_step_ended(self) -> None:
        report = outcomes.current()
        compiled = report.features["compile"].details.get("graphs")
        for applied in self._applied.values():
            outcome = applied.work.outcome
            if compiled and applied.work.phase is Phase.MODEL and outcome.status == "pending":
                outcome.waiting, outcome.delegated = False, True
                outcome.note("left to the compiler")
        if not report.logged and ranks.current().rank == 0 and self.options.any_enabled:
            report.logged = True
            logger.info("HyperAcc report after the first step:\n%s", report)

    def demand_effects(self) -> None:
        """Under `strict`, raise if a feature that is on has had its chance and done nothing."""
        for phase in self._phases:
            for feature, _ in passes_of(phase):
                outcomes.current().demand_effect(feature.name, self.options)

    def _optimizer_stepped(self, optimizer: Any) -> None:
        """Another optimizer may train a part of the model that has not run yet, as in a GAN."""
        if self._awaited is None:
            self._awaited = set()
            try:
                self.demand_effects()
            except StrictError:
                self._awaited = self._parameters_with_an_optimizer()
        if self._awaited:
            self._awaited.difference_update(_parameter_ids(optimizer))
        self._judge_when_due()

    def _find_optimizers(self) -> None:
        """Note the program's optimizers, which we need not have been given."""
        import torch

        for thing in [*self._given.values(), *gc.get_objects()]:
            if issubclass(type(thing), torch.optim.Optimizer):
                self._optimizers[id(thing)] = thing

    def _parameters_with_an_optimizer(self) -> set[int]:
        """Their ids, where we were given either the module or the optimizer."""
        import torch

        modules = [part for part in self._given.values() if isinstance(part, torch.nn.Module)]
        ours = {id(parameter) for module in modules for parameter in module.parameters(recurse=False)}
        self._find_optimizers()
        found: set[int] = set()
        for optimizer in self._optimizers.values():
            ids = _parameter_ids(optimizer)
            found |= ids if self.was_given(optimizer) else ids & ours
        return found

    def _judge_when_due(self) -> None:
        if self._steps and not self._judged and (not self._awaited or self._steps >= _STRICT_PATIENCE):
            self._judged, self._awaited = True, set()
            self.demand_effects()

    def write_report(self) -> None:
        # A launcher or a worker that never met a job must not overwrite the report of a rank that did.
        if self.options["report"] and self._report and self._report.rank is not None:
            self._report.write(self.options["report"], self._report.rank)

    def close(self) -> None:
        """Write the report and take every edit back."""
        self.diagnostics.close()
        if self not in live:
            return
        live.remove(self)
        self.write_report()
        while self._applied:
            self._applied.popitem()[1].work.edits.undo()
        self._listening.clear()
        self.edits.undo()
        self._phases.clear()
        self._given.clear()


def _is_applied(feature: str, target: Any) -> bool:
    found = (engine._applied.get((feature, id(target))) for engine in live)
    return any(applied and applied.target() is target for applied in found)


def _parameter_ids(optimizer: Any) -> set[int]:
    groups = getattr(optimizer, "param_groups", ())  # one whose constructor failed has none
    return {id(parameter) for group in groups for parameter in group.get("params", ())}


def last_job() -> Job | None:
    """The job of the model that a live engine was given last."""
    return next((engine._job for engine in live[::-1] if engine._job), None)


def framework_is_live() -> bool:
    return any(engine._framework for engine in live)


def was_given(target: Any) -> bool:
    """True if some entry point has already decided about this module, optimizer or loader."""
    return any(engine.was_given(target) for engine in live)


def undo() -> None:
    for engine in live[::-1]:
        engine.close()
    diagnostics.undo()


@atexit.register
def _finish() -> None:
    for engine in live[::-1]:
        # Closing restores what outlives the process, such as the host's huge-page mode.
        if engine._pid == os.getpid():
            engine.close()
