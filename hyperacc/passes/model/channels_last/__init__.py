"""`channels_last`: chains of 2-D convolutions run in that layout, and nothing else ever sees it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hyperacc.compat.torch import modes, tensors
from hyperacc.compat.torch.compiler import COMPILER
from hyperacc.guard import probe
from hyperacc.passes.base import Declined, Pass
from hyperacc.passes.model.channels_last import foreign
from hyperacc.passes.model.channels_last.region import Region
from hyperacc.runtime import interception
from hyperacc.runtime.edits import Edits, Shared
from hyperacc.runtime.imports import when_imported

_CONVOLUTIONS = (nn.Conv2d, nn.ConvTranspose2d)


class _Thread(threading.local):
    #: Within the outermost call, and its region if it has one.
    inside = False
    region: Region | None = None


_thread = _Thread()


@dataclass
class _History:
    """What the earlier calls of one module have shown."""

    #: Conversions that reached no second convolution, and so only cost time.
    idle: set[Hashable] = field(default_factory=set)
    is_dormant: bool = False
    #: The module's makeup when it was last examined, and the verdict.
    makeup: list[Hashable] | None = None
    is_opaque: bool = False

    def has_become_opaque(self, root: nn.Module) -> bool:
        if (makeup := foreign.makeup(root)) != self.makeup:
            self.makeup, self.is_opaque = makeup, any(map(foreign.is_opaque, root.modules()))
        return self.is_opaque


def _script_called(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (region := _thread.region) is None or region.is_suspended:
        return call(*args, **kwargs)
    region.suspend()
    try:
        return call(*args, **kwargs)
    finally:
        region.is_suspended = False


def _compilation_starts(*_: Any) -> None:
    if _thread.region is not None:
        _thread.region.suspend()


def _watch_unseen_calls(edits: Edits) -> None:
    """For TorchScript and compiled code that the model's own code did not show."""
    for cls in tensors.script_callables():
        edits.wrap(cls, "__call__", _script_called)
    edits.on_undo(
        when_imported(COMPILER, lambda _: edits.on_undo(tensors.before_compiling(_compilation_starts)))
    )


_unseen_calls = Shared(_watch_unseen_calls)


def _roots(model: nn.Module) -> list[nn.Module]:
    """The modules that have a convolution and nothing opaque within. The outermost that is called acts."""
    opaque = {id(module) for module in model.modules() if foreign.is_opaque(module)}
    return [
        module
        for module in model.modules()
        if any(isinstance(part, _CONVOLUTIONS) for part in module.modules())
        and not any(id(part) in opaque for part in module.modules())
        and interception.can_intercept(module)
    ]


class ChannelsLast(Pass):
    def declines(self, target: nn.Module) -> str | None:
        if not any(isinstance(module, _CONVOLUTIONS) for module in target.modules()):
            return "the model has no 2-D convolution"
        if self.device.refuses_channels_last:
            return self.device.refuses_channels_last
        return self.device.against_channels_last(self.job.half_precision) if self.auto else None

    def apply(self, target: nn.Module) -> None:
        if not probe.in_thread(tensors.can_count_references):
            raise Declined("with this torch, a tensor that leaves the model cannot be told from the others")
        roots = [root for root in _roots(target) if not interception.is_intercepted(root, self.name)]
        if not roots:
            raise Declined("its convolutions are compiled, or patched by other code")
        _unseen_calls.acquire(self.edits)
        for root in roots:
            interception.intercept(
                root, "forward", self.name, functools.partial(self._call, _History()), self.edits
            )
        self.outcome.note("between convolutions")
        self.outcome.waiting = True

    def _call(self, history: _History, proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if _thread.inside or (not history.is_dormant and history.has_become_opaque(args[0])):
            return proceed(*args, **kwargs)
        _thread.inside = True
        try:
            if history.is_dormant or self._stands_back():
                return proceed(*args, **kwargs)
            return self._within_region(history, functools.partial(proceed, *args, **kwargs))
        finally:
            _thread.inside, _thread.region = False, None

    def _stands_back(self) -> bool:
        # The compiler chooses layouts itself.
        is_compiled = self.report.features["compile"].status in ("pending", "applied")
        return is_compiled or modes.in_backward() or modes.in_custom_function() or probe.must_be_stock()

    def _within_region(self, history: _History, forward: Callable[[], Any]) -> Any:
        # Under deterministic algorithms, a step must compute alike whether or not the job was resumed.
        learns = self.auto and not torch.are_deterministic_algorithms_enabled()
        region = _thread.region = Region(self.outcome, history.idle)
        try:
            with region:
                result = forward()
        finally:
            region.converted.restore_all()
        if region.is_suspended:
            history.is_dormant = True
            self.outcome.note("left off around compiled code")
        elif learns and region.entries:
            history.idle |= region.entries - region.paid
            history.is_dormant = not region.paid
            if history.is_dormant:
                self.outcome.note("left off where the layout reaches no second convolution")
        return result


PASS = ChannelsLast
