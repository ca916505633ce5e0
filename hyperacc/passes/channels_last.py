"""`channels_last`: converts the activations of 2-D convolutions. Weights keep their strides."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from hyperacc import compat, swapping
from hyperacc.hardware import devices
from hyperacc.passes import views
from hyperacc.passes.base import DETERMINISTIC, Declined, Pass, Phase, counted

_CONVOLUTIONS = (nn.Conv2d, nn.ConvTranspose2d)


# The compiler chooses layouts itself. Under it, a `.view` could not be repaired as an alias.
@swapping.interceptor("channels_last")
def _converted(work: ChannelsLast, layer: Any, args: Any, kwargs: Any) -> Any:
    if not args:
        return None
    return swapping.below(_converted, layer, "forward")(work.convert(layer, args[0]), *args[1:], **kwargs)


class ChannelsLast(Pass):
    name = "channels_last"
    phase = Phase.MODEL

    def declines(self, target: nn.Module) -> str | None:
        if not any(isinstance(module, _CONVOLUTIONS) for module in target.modules()):
            return "the model has no 2-D convolution"
        if self.job.device == "npu":
            return "Ascend has its own layouts"
        if self.must_keep_random_draws:
            return DETERMINISTIC
        return (
            devices.adapter(self.job.device, self.job.index).against_channels_last(self.job.half_precision)
            if self.auto
            else None
        )

    def apply(self, target: nn.Module) -> None:
        self.channels: set[int] = set()
        self._converting = True
        layers = [
            m
            for m in target.modules()
            if isinstance(m, _CONVOLUTIONS) and swapping.can_swap(m) and not swapping.has_state(m, self.name)
        ]
        if not layers:
            raise Declined("its convolutions are lazy, parametrized or patched by other code")
        views.watch(self, self.edits)
        for layer in layers:
            swapping.swap(layer, _converted, self.name, self, self.edits)
        self.outcome.note(counted(len(layers), "convolution"))
        self.outcome.note("random masks over their outputs may differ from stock")
        self.outcome.waiting = True

    def convert(self, layer: Any, x: Any) -> Any:
        plain = type(x) is Tensor and x.layout is torch.strided and not x.is_nested
        if not (self._converting and plain and x.dim() == 4) or compat.is_transformed():
            return x
        self.channels.update((layer.in_channels, layer.out_channels))
        self.channels.discard(1)
        self.outcome.calls += 1
        return x.contiguous(memory_format=torch.channels_last)

    def repaired(self, aliased: bool) -> None:
        self.outcome.count("views_repaired")
        if not aliased and self._converting:
            self._converting = False
            self.outcome.withdrawn = True
            self.fault("taken back, because the model calls .view on a tensor that shares its memory")
