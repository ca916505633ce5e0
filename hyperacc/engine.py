"""Runs the passes in order, undoes them, and fills the report. Importing it does not import torch."""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import os
import sys
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hyperacc import compat, outcomes
from hyperacc.diagnostics import brief, control
from hyperacc.errors import CheckpointError, ConfigError, StrictError, summary
from hyperacc.options import Options
from hyperacc.passes import Declined, Job, Pass, Phase, passes_of
from hyperacc.runtime import ranks
from hyperacc.runtime.edits import Edits
from hyperacc.runtime.log import logger
from hyperacc.runtime.weak import WeakIdSet

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer


class _Process:
    """The target of process-wide passes."""


PROCESS = _Process()

#: Engines whose edits are in place, oldest first.
_live: list[Engine] = []

#: Steps for which `strict` waits for an optimizer that exists but has not stepped.
_STRICT_PATIENCE = 100

#: A feature and the id of its target.
_Key = tuple[str, int]


@dataclass(frozen=True)
class _Applied:
    work: Pass
    target: weakref.ref[object]


class Engine:
    """Applies one set of options for one entry point. Engines that are live together share a report."""

    def __init__(self, options: Options, *, reusable: bool = False) -> None:
        self.options, self._reusable = options, reusable
        #: The entry point's own edits, undone after the passes.
        self.edits = Edits()
        self.diagnostics = control.Diagnostics(options)
        #: `start` replaces it with the run's.
        self.report = outcomes.Report()
        #: Everything that this engine was given, so that a flag's hooks leave it alone.
        self.given: WeakIdSet[object] = WeakIdSet()
        #: In the order of their application.
        self._applied: dict[_Key, _Applied] = {}
        #: Those that have an `after_step`, and those whose target has been freed. With an optimizer for
        #: each parameter there are thousands of others, which neither a step nor `run` may walk through.
        self._listening: dict[_Key, Pass] = {}
        self._dead: dict[_Key, object] = {}
        self._phases: set[Phase] = set()
        self._job: Job | None = None
        self._strict: _StrictCheck | None = None
        self._follows_steps = self._follows_loop = self._has_framework = False
        self._has_computed = self._step_ended_in_batch = False

    def start(self) -> None:
        """Join the live engines. One that starts again continues its report, as `test` does after `fit`."""
        if self in _live:
            return
        self.diagnostics.prepare()
        if not _live and self.report is not outcomes.current():
            outcomes.begin()
        self.report, self._pid = outcomes.current(), os.getpid()
        _live.append(self)
        if self.options.was_set("log_level"):
            before = logger.level
            logger.setLevel(self.options["log_level"])
            self.edits.on_undo(lambda: logger.setLevel(before))
        if ranks.current().rank == 0:
            for warning in self.options.warnings:
                logger.warning("%s", warning)
        self.report.expect(self.options)

    def run(self, phase: Phase, target: Any, job: Job, *, is_extra: bool = False) -> bool:
        """Apply the phase's passes to the target in place. True if any did something.

        `is_extra` marks a model beside the one that trains, in which `strict` demands no effect.
        """
        self.start()
        self._forget_freed_targets()
        self.given.add(target)
        if job.device:
            self._phases.add(phase)
            self.report.rank = job.ranks.rank
        if phase is Phase.MODEL:
            self._job = job
            for module in target.modules():
                self.given.add(module)
        if phase is Phase.PROCESS and job.device:
            for applied in [applied for engine in _live for applied in engine._applied.values()]:
                applied.work.job_found()
        changed = False
        for feature, cls in passes_of(phase):
            if self.options.enabled(feature.name) and not _is_applied(feature.name, target):
                work = cls(feature, phase, self.options, job, self.report)
                if job.device or work.can_apply_at_import():
                    changed |= self._apply(work, target, is_extra)
        if phase is Phase.MODEL and changed:
            from hyperacc import forward_context
            from hyperacc.guard import selftest

            forward_context.restore_in_recomputations(self.edits)
            selftest.run_expected()  # together, and before any forward pass
        if phase is Phase.MODEL and self.options.any_enabled:
            from hyperacc.passes.model import layers

            layers.survey(target, self.report)
        if self._follows_loop and phase in (Phase.MODEL, Phase.OPTIMIZER):
            self.diagnostics.begin(job, self.report, target if phase is Phase.MODEL else None)
        return changed

    def was_given(self, target: object) -> bool:
        return target in self.given

    def take_model(self, model: nn.Module, job: Job) -> None:
        """Tune the host, now that the device is known, and then the model."""
        self.run(Phase.PROCESS, PROCESS, job)
        self.run(Phase.MODEL, model, job)

    def tuned_loader(self, original: Any, job: Job) -> Any:
        """A tuned copy of a loader, or the loader itself if nothing about it should change."""
        from hyperacc.passes import dataloader

        self.start()
        if self._follows_loop:
            self.diagnostics.begin(job, self.report, guessed=True)
        if not hasattr(type(original), "__weakref__") or _is_applied("dataloader", original):
            return original  # such as a list of batches
        self.given.add(original)
        if not self.options.enabled("dataloader"):
            return original
        twin = dataloader.copy_of(original)
        return twin if self.run(Phase.LOADER, twin, job) else original

    def attached(self, feature: str, reason: str) -> None:
        """Record that a framework's own feature is in effect."""
        self.start()
        self._has_framework = True
        if self.options.any_enabled:
            outcome = self.report.features[feature]
            outcome.enabled = outcome.done = True
            outcome.note(reason)

    def _apply(self, work: Pass, target: object, is_extra: bool) -> bool:
        try:
            reason = work.job.vetoes.get(work.name) or compat.missing(work.phase.value)
            # The feature's own names come last, because looking up those of `compile` imports the compiler.
            if reason := reason or work.declines(target) or compat.missing(work.name):
                raise Declined(reason)
            work.apply(target)
        except Declined as declined:
            work.edits.undo()
            if work.phase is Phase.MODEL:
                work.outcome.decline(type(target).__name__, str(declined))
            else:
                work.outcome.note(str(declined))
            # A job may have several optimizers and loaders.
            if work.phase in (Phase.PROCESS, Phase.MODEL) and not is_extra:
                self.report.demand_effect(work.name, self.options)
            return False
        except Exception as error:
            work.edits.undo()
            if isinstance(error, ConfigError | StrictError):
                raise
            work.fault(f"taken back, because applying it raised {summary(error)}")
            return False
        work.outcome.has_model |= work.phase is Phase.MODEL
        key = work.name, id(target)
        note_death = functools.partial(self._dead.__setitem__, key)  # a Python callback would swallow Ctrl-C
        self._applied[key] = _Applied(work, weakref.ref(target, note_death))
        if type(work).after_step is not Pass.after_step:
            self._listening[key] = work
        return True

    def _forget_freed_targets(self) -> None:
        while self._dead:
            key, _ = self._dead.popitem()
            if key in self._applied and self._applied[key].target() is None:
                self._take_back(key)

    def _take_back(self, key: _Key) -> None:
        self._listening.pop(key, None)
        self._applied.pop(key).work.edits.undo()

    def follow_steps(self) -> None:
        """Call the passes' `after_step` whenever the step clock ends a step."""
        from hyperacc.compat.torch import steps

        if not self._follows_steps:
            self._follows_steps = True
            steps.subscribe(self.edits, self._step_ended)

    def follow_loop(self) -> None:
        """For entry points that know neither when training starts nor when it ends.

        The diagnostics then begin with the first model or optimizer, and `strict` judges after a step.
        """
        self.start()
        self.follow_steps()
        if self.options["strict"] and not self._follows_loop:
            self._strict = _StrictCheck(self)
        self._follows_loop = True

    def _step_ended(self, _: Optimizer) -> None:
        self._step_ended_in_batch = True
        self._run_after_step()

    def batch_ended(self) -> None:
        """From a framework. Passes must also tend to batches that accumulate, validate, test or predict."""
        if not self._step_ended_in_batch:
            self._run_after_step()
        self._step_ended_in_batch = False

    def _run_after_step(self) -> None:
        self._credit_stand_ins()
        for key, work in list(self._listening.items()):
            try:
                work.after_step()
            except StrictError:
                raise
            except Exception as error:
                self._take_back(key)
                work.outcome.withdrawn = True
                work.fault(f"taken back, because it raised {summary(error)}")
        if not self._has_computed:
            self._has_computed = True
            self._report_first_step()

    def _credit_stand_ins(self) -> None:
        """Tells the report of each feature that is still idle because another one does its work."""
        rows = self.report.features
        for work in self._listening.values():
            if work.outcome.status != "pending":
                continue
            if (absorber := work.feature.absorbed_by) and rows[absorber].calls:
                work.outcome.done, work.outcome.backend = True, rows[absorber].backend
                work.outcome.note(f"computed inside {absorber}")
            elif work.yields_to_compiler and rows["compile"].calls and not self._has_computed:
                work.outcome.waiting, work.outcome.delegated = False, True
                work.outcome.note("left to the compiler")

    def _report_first_step(self) -> None:
        for outcome in self.report.features.values():
            outcome.step_ended()
        if ranks.current().rank == 0 and self.options.any_enabled:
            brief.after_first_step(self.report, self.options)

    def demand_effects(self) -> None:
        """Under `strict`, raise if a feature that is on has had its chance and done nothing."""
        for phase in self._phases:
            for feature, _ in passes_of(phase):
                self.report.demand_effect(feature.name, self.options)

    def write_report(self) -> None:
        # A launcher or a worker that never met a job must not overwrite the report of a rank that did.
        if self.options["report"] and self.report.rank is not None:
            self.report.write(self.options["report"], self.report.rank)

    def close(self) -> None:
        """Write the report and take every edit back. Raises CheckpointError if one has been lost."""
        try:
            for applied in self._applied.values():
                applied.work.finish()
        finally:
            self._close()

    def _close(self) -> None:
        self.diagnostics.close()
        if self not in _live:
            return
        _live.remove(self)
        self.write_report()
        if self.report.rank == 0:
            brief.at_end(self.report, self.options)
        while self._applied:
            self._applied.popitem()[1].work.edits.undo()
        self._listening.clear()
        self.edits.undo()
        self._phases.clear()
        self.given.clear()
        self._strict = None
        self._follows_steps = self._follows_loop = self._step_ended_in_batch = False


class _StrictCheck:
    """Demands effects once, after the first step by which every optimizer has had its chance.

    Another optimizer than the first may train a part of the model that has not run yet, as in a GAN.
    """

    def __init__(self, engine: Engine) -> None:
        from hyperacc.compat.torch import steps

        self._engine, self._steps, self._subscription = engine, 0, Edits()
        #: The ids of parameters whose optimizers have yet to step. None until the first one has.
        self._awaited: set[int] | None = None
        steps.subscribe(self._subscription, self._step_ended, optimizer_stepped=self._optimizer_stepped)
        engine.edits.on_undo(self._subscription.undo)

    def _optimizer_stepped(self, optimizer: Optimizer) -> None:
        if self._awaited is None:
            self._awaited = set()
            try:
                self._engine.demand_effects()
            except StrictError:
                self._awaited = self._parameters_with_an_optimizer()
        if self._awaited:
            self._awaited -= _parameter_ids(optimizer)

    def _parameters_with_an_optimizer(self) -> set[int]:
        """Their ids, where the engine was given either the module or the optimizer."""
        from torch import nn
        from torch.optim import Optimizer

        modules = [part for part in self._engine.given if isinstance(part, nn.Module)]
        ours = {id(parameter) for module in modules for parameter in module.parameters(recurse=False)}
        # The engine need not have been given each of the program's optimizers.
        known = [*self._engine.given, *gc.get_objects()]
        found: set[int] = set()
        for optimizer in (thing for thing in known if issubclass(type(thing), Optimizer)):
            ids = _parameter_ids(optimizer)
            found |= ids if self._engine.was_given(optimizer) else ids & ours
        return found

    def _step_ended(self, _: Optimizer) -> None:
        self._steps += 1
        if not self._awaited or self._steps >= _STRICT_PATIENCE:
            self._subscription.undo()
            self._engine.demand_effects()


def _parameter_ids(optimizer: object) -> set[int]:
    groups = getattr(optimizer, "param_groups", ())  # one whose constructor failed has none
    return {id(parameter) for group in groups for parameter in group.get("params", ())}


def _is_applied(feature: str, target: object) -> bool:
    found = (engine._applied.get((feature, id(target))) for engine in _live)
    return any(applied and applied.target() is target for applied in found)


def reused(options: Options) -> Engine:
    """For an entry point that keeps no state: calls with equal options share an engine while it is live."""
    known = (engine for engine in _live if engine._reusable and engine.options == options)
    return next(known, None) or Engine(options, reusable=True)


def last_job() -> Job | None:
    """The job of the model that a live engine was given last."""
    return next((engine._job for engine in _live[::-1] if engine._job), None)


def framework_is_live() -> bool:
    return any(engine._has_framework for engine in _live)


def was_given(target: object) -> bool:
    """True if some entry point has already decided about this module, optimizer or loader."""
    return any(engine.was_given(target) for engine in _live)


def undo() -> None:
    with contextlib.ExitStack() as stack:  # the latest first, and all of them even if one raises
        stack.callback(control.undo)
        for engine in _live:
            stack.callback(engine.close)


@atexit.register
def _finish() -> None:
    try:
        # Closing restores what outlives the process, such as the host's huge-page mode.
        with contextlib.ExitStack() as stack:
            for engine in (engine for engine in _live if engine._pid == os.getpid()):
                stack.callback(engine.close)
    except CheckpointError as error:
        logger.error("%s", error)
        sys.stdout.flush()
        os._exit(1)  # nothing else changes the exit status by now
