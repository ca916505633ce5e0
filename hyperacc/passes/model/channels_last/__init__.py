"""`channels_last`: chains of 2-D convolutions run in that layout, and nothing else ever sees it."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hyperacc.compat.torch import modes, tensors
from hyperacc.forward_context import context, needs_original_ops, outermost_call
from hyperacc.guard import probe
from hyperacc.passes.base import Declined, Pass
from hyperacc.passes.model.capture import hints
from hyperacc.passes.model.channels_last.audit import Audit
from hyperacc.passes.model.channels_last.region import ChannelsLastMode, Fuser
from hyperacc.runtime import interception, nested
from hyperacc.runtime.backoff import BackOff
from hyperacc.runtime.weak import WeakIdDict

_CONVOLUTIONS = (nn.Conv2d, nn.ConvTranspose2d)
#: Where only parts of a model get regions, each pays for its own audit and for converting its borders. On
#: auto, a part needs an input of so many values to repay that. RGB counts as a first layer's output would.
_MIN_VALUES_OF_PART, _MIN_CHANNELS = 1 << 18, 16
#: Marks the call of a module that has failed its audit, within which only parts can get regions.
_IN_PARTS = object()

#: For a module, what makes the fuser of each of its regions. `norm_act` puts them here.
fusers: WeakIdDict[nn.Module, Callable[[], Fuser]] = WeakIdDict()


@dataclass
class _CallHistory:
    """What the earlier calls of one module have shown."""

    #: Chains that reached no second convolution or fused kernel, and so only cost time.
    useless_starts: set[Hashable] = field(default_factory=set)
    #: No later call gets a region.
    is_disabled: bool = False
    audit: Audit = field(default_factory=Audit)
    #: Spaces out the audits of a module that fails them, or whose regions find nothing to do.
    back_off: BackOff = field(default_factory=BackOff)
    has_obstacle: bool = False


def _roots(model: nn.Module) -> list[nn.Module]:
    """The modules that hold a convolution. The outermost one that passes its audit acts."""
    return [
        module
        for module in model.modules()
        if any(isinstance(part, _CONVOLUTIONS) for part in module.modules())
        and interception.can_intercept(module)
    ]


def _has_only_small_images(arguments: object) -> bool:
    shapes = [t.shape for t in nested.tensors(arguments) if not t.is_nested and t.dim() == 4]
    values = [
        images * max(channels, _MIN_CHANNELS) * height * width for images, channels, height, width in shapes
    ]
    return bool(values) and max(values) < _MIN_VALUES_OF_PART


class ChannelsLast(Pass):
    yields_to_compiler = True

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
            raise Declined("its convolutions are patched by other code")
        self._has_noted_obstacle = False
        for root in roots:
            hints.prefers_channels_last.add(root, self.edits)
            interception.intercept(
                root, "forward", self.name, functools.partial(self._call, _CallHistory()), self.edits
            )
        self.outcome.note("between convolutions")
        self.outcome.waiting = True

    def _call(self, history: _CallHistory, proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Where modules are compiled, the compiler chooses the layouts.
        if ChannelsLast in context.entered or context.compiles or needs_original_ops():
            return proceed(*args, **kwargs)
        is_part = _IN_PARTS in context.entered
        is_too_small = self.auto and is_part and _has_only_small_images((args[1:], kwargs))
        # A recomputation runs outside the region of its forward pass, so neither of them gets one.
        is_off = is_too_small or history.is_disabled or modes.in_backward() or modes.in_custom_function()
        if not is_off and (not self.auto or history.back_off.is_due()):
            obstacle = history.audit.obstacle(args[0], (*args[1:], *kwargs.values()))
            history.has_obstacle = obstacle is not None
            if not obstacle:
                fuser = fusers.get(args[0], Fuser)()
                return self._within_region(history, fuser, functools.partial(proceed, *args, **kwargs))
            history.back_off.record(has_paid=False)
            self._note_obstacle(type(args[0]), obstacle)
        parts_may_try = history.has_obstacle and not is_off
        with outermost_call(_IN_PARTS if parts_may_try else ChannelsLast):
            return proceed(*args, **kwargs)

    def _note_obstacle(self, cls: type, obstacle: str) -> None:
        """The modules within it may still use the layout. Only the first obstacle is reported."""
        if not self._has_noted_obstacle:
            self._has_noted_obstacle, self.outcome.waiting = True, False
            self.outcome.note(f"not across {cls.__name__}, whose code reaches {obstacle}")

    def _within_region(self, history: _CallHistory, fuser: Fuser, forward: Callable[[], Any]) -> Any:
        # Under deterministic algorithms, a step must compute alike whether or not the job was resumed.
        learns = self.auto and not torch.are_deterministic_algorithms_enabled()
        region = ChannelsLastMode(self.outcome, history.useless_starts, fuser)
        try:
            with outermost_call(ChannelsLast, stock_layout=region.suspended), region:
                result = forward()
        finally:
            region.restore_all()
        history.back_off.record(has_paid=bool(region.chain_starts) or region.has_fused)
        if learns and region.chain_starts:
            history.useless_starts |= region.chain_starts - region.useful_starts
            history.is_disabled = not region.useful_starts
            if history.is_disabled:
                self.outcome.note("left off where the layout reaches no second convolution")
        return result


PASS = ChannelsLast
