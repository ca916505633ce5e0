"""Finds the model, optimizer and loaders of a script that uses no framework.

It imports no pass at first, because it may be loaded from inside the program's `import torch`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from hyperacc import engine
from hyperacc.callbacks.discovery import CallWatcher
from hyperacc.callbacks.flavours import FRAMEWORKS
from hyperacc.forward_context import needs_original_ops
from hyperacc.passes import Job, Phase, vetoes_under
from hyperacc.runtime.imports import when_imported

Call = Callable[..., Any]

_WRAPPERS = ("DistributedDataParallel", "FullyShardedDataParallel", "DataParallel")


class PlainLoop:
    def __init__(self, runner: engine.Engine) -> None:
        self._engine = runner
        # The model is whatever is called from outside any other module. Watching calls costs time, so it
        # stops at the first optimizer step and starts again when another optimizer is made.
        self._calls = CallWatcher(self._take)
        self._host_tuned = False

    def install(self) -> None:
        edits = self._engine.edits
        self._engine.follow_loop()
        self._calls.start()
        edits.on_undo(self._calls.stop)
        edits.wrap(torch.optim.Optimizer, "__init__", self._optimizer_made)
        edits.on_undo(register_optimizer_step_pre_hook(self._optimizer_steps).remove)
        edits.wrap(nn.parallel.DistributedDataParallel, "__init__", self._wrapper_made)

        def hook_fsdp(fsdp: ModuleType) -> None:
            edits.wrap(fsdp.FullyShardedDataParallel, "__init__", self._wrapper_made)

        edits.on_undo(when_imported("torch.distributed.fsdp", hook_fsdp))
        if self._engine.options.enabled("dataloader"):
            edits.wrap(DataLoader, "__init__", self._loader_made)
            edits.wrap(DataLoader, "__iter__", self._loader_iterated)

    def _wrapper_made(
        self, init: Call, wrapper: nn.Module, /, module: nn.Module, *args: Any, **kwargs: Any
    ) -> None:
        # FSDP moves the model to `device_id` itself.
        device = kwargs.get("device_id")
        self._take(module, None if device is None else torch.device(device))
        init(wrapper, module, *args, **kwargs)

    def _take(self, model: Any, device: torch.device | None = None) -> None:
        while type(model).__name__ in _WRAPPERS and not engine.was_given(model):
            model = model.module
        if engine.was_given(model) or self._stands_back() or next(model.parameters(), None) is None:
            return
        from hyperacc.hardware.devices import adapter, device_of, likely_device

        if needs_original_ops():  # a tracer or a mode would record our work, so a later call must do
            return
        found = adapter(device) if device else device_of(model)
        foreign = type(model).__module__.split(".")[0] in ("deepspeed", "megatron")
        job = Job(found, vetoes=vetoes_under(type(model).__name__) if foreign else {})
        # A call on CPU where there is a GPU may be a dry run, so the host waits for the optimizer.
        if found.kind == likely_device().kind:
            self._tune_host(job)
        self._engine.run(Phase.MODEL, model, job)

    def _tune_host(self, job: Job) -> None:
        if not self._host_tuned:
            self._host_tuned = True
            self._engine.run(Phase.PROCESS, engine.PROCESS, job)

    def _stands_back(self) -> bool:
        """In a loader's worker, and while a framework's own entry point sees everything."""
        return torch.utils.data.get_worker_info() is not None or engine.framework_is_live()

    def _optimizer_made(self, init: Call, /, *args: Any, **kwargs: Any) -> None:
        init(*args, **kwargs)
        self._calls.start()

    def _optimizer_steps(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        # A closure runs inside the step, so its model may be still to come.
        if engine.last_job() is not None:
            self._calls.stop()
        if not (engine.was_given(optimizer) or self._stands_back()):
            from hyperacc.hardware.devices import device_of

            job = Job(device_of(optimizer))
            self._tune_host(job)
            self._engine.run(Phase.OPTIMIZER, optimizer, job)

    def _loader_made(self, init: Call, loader: DataLoader, /, *args: Any, **kwargs: Any) -> None:
        init(loader, *args, **kwargs)
        # A subclass is not finished yet, and a framework will be given the loader with its own options.
        framework = any(package in sys.modules for packages in FRAMEWORKS.values() for package in packages)
        if type(loader) is DataLoader and not framework:
            self._tune(loader)

    def _loader_iterated(self, iterate: Call, loader: DataLoader, /) -> Any:
        self._tune(loader)
        return iterate(loader)

    def _tune(self, loader: DataLoader) -> None:
        if not (engine.was_given(loader) or self._stands_back()):
            from hyperacc.hardware.devices import likely_device

            self._engine.run(Phase.LOADER, loader, engine.last_job() or Job(likely_device()))
