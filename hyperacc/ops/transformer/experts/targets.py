"""Finds modules that hold stacked experts and are called with tokens, experts' ids and routing weights."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from hyperacc.compat.transformers import experts_implementation
from hyperacc.guard import Guard, Policy, inspection, probe
from hyperacc.guard.replacement import Replacement, Tensors
from hyperacc.guard.sites import Args, Fusion, Kwargs, Site, Unknown, interceptor
from hyperacc.hardware.backends import autocast_dtype
from hyperacc.ops.core.samples import Maker
from hyperacc.ops.transformer.experts import fits, routed_experts
from hyperacc.ops.transformer.experts.gate import GEGLU, SWIGLU, Gate

#: The experts, hidden width and inner width of the twin by which a module is identified.
_TWIN = 3, 16, 24
_FEWEST_TOKENS = 16


@dataclass(frozen=True)
class Variant(Replacement[nn.Module, Unpack[tuple[Any, ...]]]):
    """Its tensors are the module's `stacked` ones, and then the call's three."""

    operators = ("expert_gate", "expert_combine")

    #: The names of both weights, and of their biases if there are any.
    stacked: tuple[str, ...]
    transposed: bool
    gate: Gate
    own_gemm: bool
    #: Which of its implementations the module runs.
    implementation: str | None = None

    def answer(self, guard: Guard, module: nn.Module, args: Args, kwargs: Kwargs) -> Tensor | None:
        if len(args) != 3 or kwargs or not all(isinstance(t, Tensor) for t in args):
            return None
        variant = replace(self, implementation=experts_implementation(module))
        return guard.run(variant, module, *[getattr(module, name) for name in self.stacked], *args)

    def original(self, module: nn.Module, *tensors: Tensor) -> Tensor:
        count = len(getattr(module, self.stacked[0]))
        named = {name for name, value in vars(module).items() if "expert" in name and type(value) is int}
        counts = {name: len(tensors[0]) for name in named if getattr(module, name) == count}
        stacked = dict(zip(self.stacked, tensors, strict=False))
        return inspection.shallow_copy(module, **stacked, **counts).forward(*tensors[-3:])

    def _arguments(self, tensors: Tensors) -> list[Any]:
        return [*tensors[-3:], *tensors[:-3], None, None][:7]

    def fused(self, module: nn.Module, *tensors: Tensor) -> Tensor | None:
        arguments = self._arguments(tensors)
        if not fits(*arguments, transposed=self.transposed):
            return None
        try:
            return routed_experts(
                *arguments, gate=self.gate, transposed=self.transposed, own_gemm=self.own_gemm
            )
        except IndexError:  # the original raises its own
            return None

    def cache_key(self, *tensors: Tensor) -> Hashable:
        return super().cache_key(*tensors), tensors[-3].numel() < _FEWEST_TOKENS * tensors[-3].shape[-1]

    def backend(self, *tensors: Tensor) -> str | None:
        return (
            super().backend(*tensors) if fits(*self._arguments(tensors), transposed=self.transposed) else None
        )

    def least_tolerance(self, *tensors: Tensor) -> float:
        return probe.TOLERANCE.get(autocast_dtype(tensors[0]) or torch.float32, 0.0)

    def sample(self, *tensors: Tensor) -> Tensors:
        return self._cut(tensors, 4, 64, 64, 64)

    def timing_sample(self, elements: int, *tensors: Tensor) -> Tensors:
        experts = min(len(tensors[0]), 4)
        side = max(64, math.isqrt(elements // (2 * experts)) // 64 * 64)
        return self._cut(
            tensors, experts, side, side, min(4096, len(tensors[-1]) * experts // len(tensors[0]) + 1)
        )

    def _cut(self, tensors: Any, experts: int, hidden: int, inner: int, tokens: int) -> Tensors:
        *stacked, x, ids, weights = tensors
        sizes = _expert_shapes(hidden, inner, self.transposed)
        parts = [t[(slice(experts), *map(slice, size))] for t, size in zip(stacked, sizes, strict=False)]
        return *parts, x[:tokens, :hidden], ids[:tokens] % len(parts[0]), weights[:tokens]


def _expert_shapes(hidden: int, inner: int, transposed: bool) -> list[tuple[int, ...]]:
    """Of one expert's two weights, and then of their biases."""
    weights = [(2 * inner, hidden), (hidden, inner)]
    return [*(shape[::-1] if transposed else shape for shape in weights), (2 * inner,), (hidden,)]


def _is_candidate(module: nn.Module) -> bool:
    axes = sorted(p.dim() for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p))
    return axes in ([3, 3], [2, 2, 3, 3]) and inspection.can_take(type(module).forward, 4)


def _layouts(module: nn.Module) -> Iterator[tuple[tuple[str, ...], bool]]:
    """The orders of its parameters' names, and whether they are transposed, for which the shapes fit."""
    shapes = {name: p.shape for name, p in module.named_parameters(recurse=False)}
    for names, transposed in itertools.product(itertools.permutations(shapes), (False, True)):
        stacked = [torch.empty(shapes[name], device="meta") for name in names]
        if stacked[1].dim() == 3:
            x = torch.empty(1, stacked[1].shape[2 if transposed else 1], device="meta")
            if fits(x, x.long(), x, *[*stacked, None, None][:4], transposed=transposed):
                yield names, transposed


def _gates(module: nn.Module) -> Iterator[Gate]:
    numbers = {
        float(v)
        for name, v in vars(module).items()
        if type(v) is float or ("limit" in name and type(v) is int)
    }
    activations = [SWIGLU, GEGLU, *(Gate(linear=number) for number in sorted(numbers))]
    limits = [math.inf, *sorted(number for number in numbers if number > 0)]
    for limit, gate, offset, interleaved in itertools.product(limits, activations, (0.0, 1.0), (False, True)):
        yield gate._replace(interleaved=interleaved, limit=limit, offset=offset)


def _identify(module: nn.Module, own_gemm: bool) -> Variant | None:
    if not all(
        inspection.is_stateless(child) and inspection.can_bypass(child) for child in module.children()
    ):
        return None
    if not inspection.can_examine(module):
        return None
    make, (experts, hidden, inner) = Maker(torch.float32), _TWIN
    # Values far from zero show any clamp.
    x = make(6, hidden, grad=False) * torch.tensor([[0.03], [0.1], [0.3], [1.0], [3.0], [1e2]], device="cpu")
    call = x, make.integers(experts, 6, 2), make(6, 2)
    with probe.isolated(), torch.autocast("cpu", enabled=False):
        for names, transposed in _layouts(module):
            stacked = [
                make(experts, *shape) for shape in _expert_shapes(hidden, inner, transposed)[: len(names)]
            ]
            variants = [Variant(names, transposed, gate, own_gemm) for gate in _gates(module)]
            if found := _matching(module, variants, [*stacked, *call]):
                return found
    return None


def _matching(module: nn.Module, variants: list[Variant], tensors: list[Tensor]) -> Variant | None:
    twins = [inspection.shallow_copy(module, training=training) for training in (True, False)]
    try:
        results = [variants[0].original(twin, *tensors) for twin in twins]
    except Exception:
        return None
    if not all(isinstance(result, Tensor) for result in results):
        return None

    def agrees(variant: Variant) -> bool:
        ours: Any = variant.fused(module, *tensors)
        return not any(probe.disagreement(theirs.unbind(), ours.unbind(), 1e-4) for theirs in results)

    return next(filter(agrees, variants), None)


def find(model: nn.Module, policy: Policy) -> Iterator[Site | Unknown]:
    own_gemm = policy.options.enabled("matmul")
    identify = inspection.once_for_equals(functools.partial(_identify, own_gemm=own_gemm))
    for module in filter(_is_candidate, model.modules()):
        variant = identify(module)
        yield Site(module, interceptor(variant.answer)) if variant else Unknown(type(module).__name__)


FUSION = Fusion("stacked experts", find)
