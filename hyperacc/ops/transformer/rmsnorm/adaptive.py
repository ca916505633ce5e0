"""The adaptive RMSNorm of π0.5: a Linear layer turns a condition into a scale, a shift and a gate."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hyperacc.guard import Guard, inspection, probe
from hyperacc.guard.replacement import Output, Replacement, Tensors, leading_index, shapes_and_dtypes
from hyperacc.guard.sites import Args, Kwargs, Site, interceptor
from hyperacc.ops.core.samples import Maker
from hyperacc.ops.transformer.rmsnorm import rms_norm


class Conditioned(NamedTuple):
    module: nn.Module
    condition: Tensor


def _fits(x: Tensor, modulation: Tensor) -> bool:
    return x.dim() == 3 and modulation.shape == (len(x), 3 * x.shape[-1])


@dataclass(frozen=True)
class Adaptive(Replacement[Conditioned, Tensor, Tensor]):
    """Its tensors are x [B, T, D] and the layer's output [B, 3D]."""

    operators = ("rms_norm",)

    eps_name: str
    layer: str

    def answer(self, guard: Guard, module: nn.Module, args: Args, kwargs: Kwargs) -> Output:
        conditions, layer = (*args[1:], *kwargs.values()), getattr(module, self.layer)
        # The module's own check of the condition's width must come before the layer's.
        if (
            len(conditions) != 1
            or not args
            or getattr(conditions[0], "shape", ())[-1:] != (layer.in_features,)
        ):
            return None
        norm, modulation = Conditioned(module, conditions[0]), layer(conditions[0])
        return guard.run(self, norm, args[0], modulation) or self.original(norm, args[0], modulation)

    def original(self, norm: Conditioned, x: Tensor, modulation: Tensor) -> Output:
        stubbed = inspection.with_stubs(norm.module, {self.layer: lambda _: modulation})
        return stubbed.forward(x, norm.condition)

    def fused(self, norm: Conditioned, x: Tensor, modulation: Tensor) -> Output:
        scale, shift, gate = modulation[:, None].chunk(3, -1)
        # A float32 weight keeps the normalised value unrounded.
        ones = x.new_ones(x.shape[-1], dtype=torch.float32)
        normed = rms_norm(x, ones, getattr(norm.module, self.eps_name), cast="weight")
        return torch.addcmul(shift.float(), normed, 1 + scale.float()).to(x.dtype), gate.to(x.dtype)

    def cache_key(self, x: Tensor, modulation: Tensor) -> Hashable:
        return shapes_and_dtypes(x, modulation), _fits(x, modulation)

    def backend(self, x: Tensor, modulation: Tensor) -> str | None:
        return super().backend(x, modulation) if _fits(x, modulation) else None

    def sample(self, x: Tensor, modulation: Tensor) -> Tensors:
        index = leading_index(x)
        return x[index], modulation[index[0]]


def identify(module: nn.Module) -> Site | None:
    children, names = dict(module.named_children()), inspection.eps_names(module)
    if len(children) != 1 or len(names) != 1 or not inspection.mentions(module, "rsqrt", "rms_norm"):
        return None
    name = next(iter(children))
    layer = getattr(module, name)
    if getattr(layer, "out_features", 1) % 3 or next(module.parameters(recurse=False), None) is not None:
        return None
    variant, make, width = Adaptive(names[0], name), Maker(torch.float32), layer.out_features // 3
    with probe.isolated(), torch.autocast("cpu", enabled=False):
        x = make(2, 3, width, grad=False) * torch.tensor([[1e-3], [1.0], [1e3]], device="cpu")
        norm, tensors = Conditioned(module, make(2, layer.in_features)), probe.leaves((x, make(2, 3 * width)))
        traced = inspection.trace(module, {name: tensors[1]}, tensors[0], norm.condition)
        if not traced or traced.inputs[name] is not norm.condition:
            return None
        expected, actual = (probe.evaluate(f, tensors) for f in variant.comparison_pair(norm, *tensors))
    return None if probe.disagreement(expected, actual, 2e-5) else Site(module, interceptor(variant.answer))
