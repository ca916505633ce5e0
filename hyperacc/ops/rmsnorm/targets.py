"""Finds RMSNorm modules by what they compute. Names and source text do not tell the variants apart."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc.ops import inspection, probe
from hyperacc.ops.replacement import Gate, Replacement, Site, Unknown
from hyperacc.ops.rmsnorm import reference, rms_norm
from hyperacc.ops.sample import Maker
from hyperacc.swapping import interceptor, stand_in, stock_state

_F32, _BF16 = torch.float32, torch.bfloat16


@interceptor("rmsnorm")
def _fused(gate: Gate, module: Any, args: Any, kwargs: Any) -> Any:
    return gate(module, args[0], getattr(module, "weight", None)) if len(args) == 1 and not kwargs else None


@dataclass(frozen=True)
class Variant(Replacement):
    operator = "rms_norm"

    #: The module's attribute that holds epsilon.
    eps_name: str
    offset: float
    cast: str

    def eps(self, owner: Any) -> float:
        eps = getattr(owner, self.eps_name)
        return torch.finfo(_F32).eps if eps is None else float(eps)

    def original(self, owner: Any, *tensors: Any) -> Any:
        x, weight = tensors
        return _twin(owner, weight).forward(x)

    def fused(self, owner: Any, *tensors: Any) -> Any:
        x, weight = tensors
        return rms_norm(x, weight, self.eps(owner), offset=self.offset, cast=self.cast)

    def backend(self, *tensors: Any) -> str | None:
        x, weight = tensors
        fits = x.dim() > 0 and x.dtype in (_F32, _BF16, torch.float16)
        return (
            super().backend(*tensors) if fits and (weight is None or weight.shape == x.shape[-1:]) else None
        )


def find(model: nn.Module) -> Iterator[Site | Unknown]:
    known: dict[Hashable, Variant | None] = {}
    for module in model.modules():
        variant = None
        if _could_be_norm(module):
            key = inspection.fingerprint(module)
            if key not in known:
                known[key] = _identify(module)
            variant = known[key]
        if variant:
            yield Site(module, _fused, variant, key)
        elif "rms" in type(module).__name__.lower():
            yield Unknown(type(module).__name__)


def _twin(module: nn.Module, weight: Tensor | None) -> Any:
    return stand_in(module) if weight is None else stand_in(module, weight=weight)


def _eps_names(module: nn.Module) -> list[str]:
    state = stock_state(module).items()
    return [name for name, value in state if "eps" in name.lower() and isinstance(value, float | int | None)]


def _could_be_norm(module: nn.Module) -> bool:
    parameters = dict(module.named_parameters(recurse=False))
    return (
        bool(_eps_names(module))
        and not isinstance(module, nn.LayerNorm | nn.GroupNorm)
        and next(module.children(), None) is None
        and all(name == "weight" for name, _ in module.named_buffers())
        and all(name == "weight" and p.dim() == 1 for name, p in parameters.items())
        and inspection.takes_one_input(module)
    )


def _identify(module: nn.Module) -> Variant | None:
    """The variant that matches the module in float32 and rounds most like it in bfloat16."""
    weight = getattr(module, "weight", None)
    shape = getattr(weight, "shape", getattr(module, "normalized_shape", (48,)))
    if not isinstance(weight, Tensor | None) or not isinstance(shape, tuple) or len(shape) != 1:
        return None
    make = Maker(_F32)
    with probe.aside(), torch.autocast("cpu", enabled=False):
        # Small rows show where epsilon goes, and large ones any clamp.
        x = make(2, 4, shape[0], grad=False) * torch.tensor([[1e-4], [1e-2], [1.0], [1e3]], device="cpu")
        w = None if weight is None else make(shape[0], grad=False)
        for name in _eps_names(module):
            for offset in (0.0, 1.0):
                if _matches(module, Variant(name, offset, "output"), x, w):
                    variants = [Variant(name, offset, cast) for cast in ("output", "input", "weight")]
                    return min(variants, key=lambda variant: _rounding_gap(module, variant, x, w))
    return None


def _reference(module: nn.Module, variant: Variant, x: Tensor, weight: Tensor | None) -> Tensor:
    return reference.forward(x, weight, variant.eps(module), variant.offset, variant.cast)


def _matches(module: nn.Module, variant: Variant, x: Tensor, weight: Tensor | None) -> bool:
    for training in (True, False):
        tensors = probe.leaves((x, weight))
        twin = _twin(module, tensors[1])
        twin.training = training
        before = dict(vars(twin))
        try:
            expected = probe.evaluate(lambda x, _, twin=twin: twin.forward(x), tensors)
        except Exception:
            return False
        actual = probe.evaluate(functools.partial(_reference, module, variant), tensors)
        if probe.disagreement(expected, actual, 2e-5) or not inspection.same_attributes(twin, before):
            return False
    return True


def _rounding_gap(module: nn.Module, variant: Variant, x: Tensor, weight: Tensor | None) -> float:
    gap = 0.0
    for x_dtype, weight_dtype in ((_BF16, _BF16), (_BF16, _F32), (_F32, _BF16)):
        tensors = x.to(x_dtype), None if weight is None else weight.to(weight_dtype)
        try:
            expected = variant.original(module, *tensors)
        except Exception:  # the module does not take these dtypes, so no real input will have them
            continue
        actual = _reference(module, variant, *tensors)
        gap += float((expected != actual).float().mean()) if expected.dtype == actual.dtype else 2.0
    return gap
