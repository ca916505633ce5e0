"""`channels_last`: chains of 2-D convolutions run in that layout, and nothing else ever sees it."""

import functools
import inspect
import queue
import sys
import threading
import types
from collections.abc import Callable, Hashable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hyperacc.compat.torch import modes, tensors
from hyperacc.compat.torch.compiler import COMPILER, is_compiled
from hyperacc.compat.torch.modules import forward_hooks, has_hooks, is_scripted
from hyperacc.guard import probe
from hyperacc.guard.proof import Reach
from hyperacc.passes.base import Declined, Pass
from hyperacc.passes.model.channels_last.region import Region
from hyperacc.passes.model.compile.state import stays_eager
from hyperacc.runtime import interception
from hyperacc.runtime.edits import Edits, Shared
from hyperacc.runtime.imports import when_imported

_CONVOLUTIONS = (nn.Conv2d, nn.ConvTranspose2d)
#: Their compiled code reaches a tensor only through its Python methods, if at all.
_TRUSTED_PACKAGES = frozenset({"torch", "numpy", *sys.stdlib_module_names})
#: Under any function mode they leave their fast path, which treats padding differently.
_FAST_PATH_MODULES = (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer)
#: A mode belongs to one thread, and is off inside a custom function.
_BEYOND_MODES = (torch.autograd.Function, threading.Thread, queue.Queue, queue.SimpleQueue, Executor)


def _bypasses_modes(value: object) -> bool:
    if isinstance(value, tuple(tensors.script_callables())):
        return True
    if isinstance(value, type):
        return issubclass(value, _BEYOND_MODES)
    if isinstance(value, types.BuiltinFunctionType):
        home = (value.__module__ or "builtins").partition(".")[0]
        return home not in _TRUSTED_PACKAGES or _bypasses_modes(value.__self__)
    return inspect.isfunction(value) and tensors.is_compiled_function(value)


def _is_opaque(module: nn.Module) -> bool:
    """Whether its own code or hooks, not its children's, may use a tensor where no function mode sees it."""
    if isinstance(module, _FAST_PATH_MODULES) or is_compiled(module) or is_scripted(module):
        return True
    if type(module).__module__.startswith("torch.nn.") and not has_hooks(module):
        return False
    return any(map(_bypasses_modes, Reach(module, hooks=True).values(module)))


class _Thread(threading.local):
    #: Within the outermost call, and its region if it has one.
    inside = False
    region: Region | None = None


_thread = _Thread()


@dataclass
class _CallHistory:
    """What the earlier calls of one module have shown."""

    #: Chains that reached no second convolution, and so only cost time.
    useless_starts: set[Hashable] = field(default_factory=set)
    #: No later call gets a region.
    is_disabled: bool = False
    #: The modules within, with their classes and hooks, when `is_opaque` was last worked out.
    structure: list[Hashable] | None = None
    is_opaque: bool = False

    def has_become_opaque(self, root: nn.Module) -> bool:
        structure: list[Hashable] = [(id(m), type(m), *map(id, forward_hooks(m))) for m in root.modules()]
        if structure != self.structure:
            self.structure, self.is_opaque = structure, any(map(_is_opaque, root.modules()))
        return self.is_opaque


def _script_called(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (region := _thread.region) is None or region.is_suspended:
        return call(*args, **kwargs)
    region.suspend()
    try:
        return call(*args, **kwargs)
    finally:
        region.is_suspended = False


def _compilation_starts(*_: object) -> None:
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
    opaque = {id(module) for module in model.modules() if _is_opaque(module)}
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
                root, "forward", self.name, functools.partial(self._call, _CallHistory()), self.edits
            )
        self.outcome.note("between convolutions")
        self.outcome.waiting = True

    def _call(self, history: _CallHistory, proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # The compiler chooses layouts itself, in all but the regions that have fallen back.
        compiles = self.report.features["compile"].status in ("pending", "applied") and not stays_eager()
        if _thread.inside or compiles or (not history.is_disabled and history.has_become_opaque(args[0])):
            return proceed(*args, **kwargs)
        _thread.inside = True
        try:
            if history.is_disabled or self._must_run_stock():
                return proceed(*args, **kwargs)
            return self._within_region(history, functools.partial(proceed, *args, **kwargs))
        finally:
            _thread.inside, _thread.region = False, None

    def _must_run_stock(self) -> bool:
        return modes.in_backward() or modes.in_custom_function() or probe.must_be_stock()

    def _within_region(self, history: _CallHistory, forward: Callable[[], Any]) -> Any:
        # Under deterministic algorithms, a step must compute alike whether or not the job was resumed.
        learns = self.auto and not torch.are_deterministic_algorithms_enabled()
        region = _thread.region = Region(self.outcome, history.useless_starts)
        try:
            with region:
                result = forward()
        finally:
            region.tracker.restore_all()
        if region.is_suspended:
            history.is_disabled = True
            self.outcome.note("left off around compiled code")
        elif learns and region.chain_starts:
            history.useless_starts |= region.chain_starts - region.useful_starts
            history.is_disabled = not region.useful_starts
            if history.is_disabled:
                self.outcome.note("left off where the layout reaches no second convolution")
        return result


PASS = ChannelsLast
