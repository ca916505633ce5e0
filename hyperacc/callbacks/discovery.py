"""Finds models that nobody handed to hyperacc, by watching which modules the job calls.

It imports no pass at first, because it may be loaded from inside the program's `import torch`.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hyperacc import engine
from hyperacc.compat.accelerate import is_prepared
from hyperacc.compat.torch import modes, module_calls
from hyperacc.forward_context import context, needs_original_ops, outermost_call
from hyperacc.passes import Job, Phase
from hyperacc.runtime.edits import Edits

#: The search for frozen models ends after so many steps. A GAN needs two to call all its models.
_STEPS = 2
#: In a job that takes no step, it ends after so many calls.
_MOST_CALLS = 10_000


class CallWatcher:
    """Shows `found` each module that is called from outside any other, before the call.

    A module for which `is_wrapper` holds is not shown, and the modules that it calls are.
    """

    def __init__(
        self,
        found: Callable[[nn.Module], None],
        is_wrapper: Callable[[nn.Module], bool] = lambda module: False,
    ) -> None:
        self._found, self._is_wrapper = found, is_wrapper
        self._edits = Edits()
        self._is_watching = False

    def start(self) -> None:
        if not self._is_watching:
            self._is_watching = True
            module_calls.intercept(self._edits, self._module_called)

    def stop(self) -> None:
        self._is_watching = False
        self._edits.undo()

    def _module_called(
        self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if torch.compiler.is_compiling() or self in context.entered:
            return call(module, *args, **kwargs)
        inside = self, id(module)
        if inside not in context.entered and self._is_wrapper(module):
            with outermost_call(inside):
                return call(module, *args, **kwargs)
        with outermost_call(self):
            self._found(module)
            return call(module, *args, **kwargs)


class FrozenModels:
    """Speeds up the frozen models that a framework's job calls in its first steps, such as a VAE.

    A framework hands over only the model that trains. `runs_step` is that model, if the framework runs the
    whole training step inside a call of it, as Lightning does under DDP.
    """

    def __init__(self, runner: engine.Engine, job: Job, runs_step: nn.Module | None = None) -> None:
        self._engine, self._job, self._runs_step = runner, job, id(runs_step)
        self._calls = CallWatcher(self._take, self._is_wrapper)
        self._edits = Edits()
        self._thread = threading.get_ident()
        self._steps_seen = self._calls_seen = 0

    def watch(self) -> None:
        from hyperacc.compat.torch import steps

        if self._engine.options.any_enabled:
            self._engine.edits.on_undo(self._edits.undo)
            self._edits.on_undo(self._calls.stop)
            self._calls.start()
            steps.subscribe(self._edits, self._step_ended)

    def _step_ended(self, _: object) -> None:
        self._steps_seen += 1
        if self._steps_seen == _STEPS:
            self._edits.undo()

    def _is_wrapper(self, module: nn.Module) -> bool:
        if engine.was_given(module):
            return id(module) == self._runs_step
        return any(map(engine.was_given, module.modules()))

    def _take(self, model: nn.Module) -> None:
        self._calls_seen += 1
        if self._calls_seen == _MOST_CALLS:
            self._edits.undo()
        # What another Accelerator has prepared is not this job's.
        if engine.was_given(model) or any(map(is_prepared, model.modules())):
            return
        is_job_s_call = threading.get_ident() == self._thread and torch.utils.data.get_worker_info() is None
        if (
            is_job_s_call
            and not (needs_original_ops() or modes.in_backward())
            and self._is_frozen_here(model)
        ):
            self._engine.run(Phase.MODEL, model, self._job, is_extra=True)

    def _is_frozen_here(self, model: nn.Module) -> bool:
        """It learns nothing from this call, and it is on the job's device, for which the features decide."""
        parameters = list(model.parameters())
        learns = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in parameters)
        devices = {parameter.device.type for parameter in parameters}
        return not learns and self._job.device is not None and devices == {self._job.device.kind}
