"""Compares each variant of the fused kernels with torch's operators, before its first use."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from hyperacc.guard.guard import Call, Guard
from hyperacc.guard.policy import Policy
from hyperacc.guard.replacement import Replacement
from hyperacc.ops.core.samples import Maker
from hyperacc.ops.layers.norm_act import kernels
from hyperacc.ops.layers.norm_act.activations import Activation, Kind
from hyperacc.ops.layers.norm_act.excite import Excite
from hyperacc.ops.layers.norm_act.kernels import Norm
from hyperacc.ops.layers.norm_act.node import NormAct, Recipe

#: Real values could lie so near an activation's kink that rounding decides their gradient. These do not.
_SAMPLE_SHAPE = 3, 20, 7, 6


def _image(make: Maker) -> Tensor:
    return make(*_SAMPLE_SHAPE, grad=False).contiguous(memory_format=torch.channels_last)


@dataclasses.dataclass(frozen=True)
class _FusedNorm(Replacement[Any, Tensor, Tensor, Tensor, Tensor | None]):
    norm: Norm
    activation: Activation

    def _stats(self, x: Tensor, weight: Tensor, bias: Tensor) -> Any:
        running = (bias.flip(0), weight.abs() + 0.5) if self.norm.is_frozen else (None, None)
        return kernels.statistics(self.norm, x, weight, bias, running)

    def original(
        self, context: Any, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None
    ) -> Tensor:
        y = kernels.reference(self.norm, x, weight, bias, self._stats(x, weight, bias))
        return self.activation.reference(y if residual is None else y + residual)

    def fused(self, context: Any, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None) -> Tensor:
        stats, marks = (
            self._stats(x, weight, bias),
            None if residual is None else kernels.empty_marks(self.norm, x),
        )
        y = NormAct.apply(None, x, weight, bias, residual, stats, marks, Recipe(self.norm, self.activation))
        return kernels.fill(y, self.norm, self.activation, x, stats, residual, marks)


@dataclasses.dataclass(frozen=True)
class _FusedScale(Replacement[Any, Tensor, Tensor]):
    def original(self, context: Any, x: Tensor, scale: Tensor) -> Tensor:
        return x * scale

    def fused(self, context: Any, x: Tensor, scale: Tensor) -> Tensor:
        return Excite.apply(x, scale)


class Checks:
    def __init__(self, policy: Policy) -> None:
        # One pass over memory in place of several needs no timing, and the samples are too small for one.
        self._guard = Guard(dataclasses.replace(policy, auto=False), "norms and activations")
        self._verdicts: dict[object, bool] = {}

    def allows(self, norm: Norm, kind: Kind = Kind.IDENTITY, has_residual: bool = False) -> bool:
        key = norm.groups is None, norm.is_frozen, kind, has_residual
        if key not in self._verdicts:
            make, channels = Maker(torch.float32), _SAMPLE_SHAPE[1]
            tensors = _image(make), make(channels), make(channels), _image(make) if has_residual else None
            fused = _FusedNorm(Norm(1e-5, norm.groups and 4, norm.is_frozen), Activation(kind, 0.25, 1.5))
            self._verdicts[key] = self._guard.admits(Call(fused, None, tensors))
        return self._verdicts[key]

    def allows_scale(self) -> bool:
        if Excite not in self._verdicts:
            make = Maker(torch.float32)
            tensors = _image(make), make(*_SAMPLE_SHAPE[:2], 1, 1)
            self._verdicts[Excite] = self._guard.admits(Call(_FusedScale(), None, tensors))
        return self._verdicts[Excite]
