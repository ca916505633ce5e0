"""The adaptive RMSNorm of π0.5: a Linear layer turns a condition into a scale, a shift and a gate."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from hyperacc.guard import Guard, inspection, probe
from hyperacc.guard.replacement import Replacement, leading_index
from hyperacc.guard.sites import Site, interceptor
from hyperacc.ops.core.samples import Maker
from hyperacc.ops.transformer.rmsnorm import rms_norm


@dataclass(frozen=True)
class Adaptive(Replacement):
    """Its tensors are x [B, T, D] and the layer's output [B, 3D]. Its owner is (module, condition)."""

    operator = "rms_norm"

    eps_name: str
    layer: str

    def original(self, owner: Any, *tensors: Any) -> Any:
        (module, condition), (x, modulation) = owner, tensors
        return inspection.with_stubs(module, {self.layer: lambda _: modulation}).forward(x, condition)

    def fused(self, owner: Any, *tensors: Any) -> Any:
        x, modulation = tensors
        scale, shift, gate = modulation[:, None].chunk(3, -1)
        # A float32 weight keeps the normalised value unrounded.
        ones = x.new_ones(x.shape[-1], dtype=torch.float32)
        normed = rms_norm(x, ones, getattr(owner[0], self.eps_name), cast="weight")
        return torch.addcmul(shift.float(), normed, 1 + scale.float()).to(x.dtype), gate.to(x.dtype)

    def cache_key(self, *tensors: Any) -> Hashable:
        x, modulation = tensors
        return super().cache_key(*tensors), x.dim() == 3 and modulation.shape == (len(x), 3 * x.shape[-1])

    def backend(self, *tensors: Any) -> str | None:
        return super().backend(*tensors) if self.cache_key(*tensors)[1] else None  # type: ignore[index]

    def sample(self, *tensors: Any) -> Any:
        x, modulation = tensors
        index = leading_index(x)
        return x[index], modulation[index[0]]


@interceptor
def _fused(guard: Guard, module: Any, args: Any, kwargs: Any) -> Any:
    conditions = (*args[1:], *kwargs.values())
    variant: Adaptive = guard.replacement
    layer = getattr(module, variant.layer)
    # The module's own check of the condition's width must come before the layer's.
    if len(conditions) != 1 or not args or getattr(conditions[0], "shape", ())[-1:] != (layer.in_features,):
        return None
    owner, tensors = (module, conditions[0]), (args[0], layer(conditions[0]))
    return guard(owner, *tensors) or variant.original(owner, *tensors)


def identify(module: Any) -> Site | None:
    children, names = dict(module.named_children()), inspection.eps_names(module)
    if len(children) != 1 or len(names) != 1 or not inspection.mentions(module, "rsqrt", "rms_norm"):
        return None
    ((name, layer),) = children.items()
    if getattr(layer, "out_features", 1) % 3 or next(module.parameters(recurse=False), None) is not None:
        return None
    variant, make, width = Adaptive(names[0], name), Maker(torch.float32), layer.out_features // 3
    with probe.isolated(), torch.autocast("cpu", enabled=False):
        x = make(2, 3, width, grad=False) * torch.tensor([[1e-3], [1.0], [1e3]], device="cpu")
        owner, tensors = (module, make(2, layer.in_features)), probe.leaves((x, make(2, 3 * width)))
        traced = inspection.trace(module, {name: tensors[1]}, tensors[0], owner[1])
        if not traced or traced[1][name] is not owner[1]:
            return None
        expected, actual = (probe.evaluate(f, tensors) for f in variant.comparison_pair(owner, *tensors))
    return (
        None
        if probe.disagreement(expected, actual, 2e-5)
        else Site(module, _fused, variant, (module.__class__, variant))
    )
