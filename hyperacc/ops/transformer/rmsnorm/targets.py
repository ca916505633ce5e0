"""Finds RMSNorm modules by what they compute. Names and source text do not tell the variants apart."""

import functools
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc.guard import Guard, Policy, inspection, probe
from hyperacc.guard.inspection import shallow_copy
from hyperacc.guard.replacement import MayLackRows, Output, Replacement, Tensors, leading_rows
from hyperacc.guard.sites import Args, Fusion, Kwargs, Site, Unknown, interceptor
from hyperacc.ops.core.samples import Maker
from hyperacc.ops.transformer.rmsnorm import adaptive, normalize, reference

_F32, _BF16 = torch.float32, torch.bfloat16


@functools.cache
def _default_eps(dtype: torch.dtype) -> float:
    """What torch takes `eps=None` for: float32's epsilon, or in older releases that of the input's dtype."""
    with probe.isolated(), torch.autocast("cpu", enabled=False):
        normed = nn.functional.rms_norm(torch.full((1,), 2.0**-8, dtype=dtype, device="cpu"), [1])
    return torch.finfo(_F32 if normed.item() > 0.9 else dtype).eps


@dataclass(frozen=True)
class Variant(Replacement[nn.Module, Tensor, Tensor | None]):
    operators = ("rms_norm",)

    #: The module's attribute that holds epsilon.
    eps_name: str
    offset: float
    cast: str
    #: The module returns `(result, None)`.
    pair: bool = False

    def answer(self, guard: Guard, module: nn.Module, args: Args, kwargs: Kwargs) -> Output:
        extras = args[1:] + tuple(kwargs.values())
        # openpi's norm takes a condition, and returns a gate of None where that is None.
        if not args or (extras and not (self.pair and all(extra is None for extra in extras))):
            return None
        x, weight = args[0], getattr(module, "weight", None)
        if isinstance(x, MayLackRows):
            eps = self.eps(module, args[0].dtype)
            later = functools.partial(reference, eps=eps, offset=self.offset, cast=self.cast)
            result = x.by_rows(lambda rows: guard.run(self, module, rows, weight), later, weight)
        else:
            result = guard.run(self, module, x, weight)
        return (result, None) if self.pair and result is not None else result

    def eps(self, module: nn.Module, dtype: torch.dtype) -> float:
        eps = getattr(module, self.eps_name)
        return _default_eps(dtype) if eps is None else float(eps)

    def original(self, module: nn.Module, x: Tensor, weight: Tensor | None) -> Tensor:
        return self.unpack(_twin(module, weight).forward(x))

    def unpack(self, returned: Any) -> Any:
        is_pair = type(returned) is tuple and len(returned) == 2 and returned[1] is None
        return (returned[0] if is_pair else None) if self.pair else returned

    def fused(self, module: nn.Module, x: Tensor, weight: Tensor | None) -> Tensor:
        return normalize(x, weight, self.eps(module, x.dtype), self.offset, self.cast)

    def cache_key(self, x: Tensor, weight: Tensor | None) -> Hashable:
        return x.dtype, x.shape[-1:], None if weight is None else (weight.dtype, weight.shape)

    def backend(self, x: Tensor, weight: Tensor | None) -> str | None:
        fits = x.dim() > 0 and x.dtype in (_F32, _BF16, torch.float16)
        weight_fits = weight is None or weight.shape == x.shape[-1:]
        return super().backend(x, weight) if fits and weight_fits else None

    def timing_sample(self, elements: int, x: Tensor, weight: Tensor | None) -> Tensors:
        return *leading_rows([x], elements), weight


def find(model: nn.Module, policy: Policy) -> Iterator[Site | Unknown]:
    identify = inspection.once_for_equals(_identify)
    for module in model.modules():
        if _could_be_norm(module) and (variant := identify(module)):
            yield Site(module, interceptor(variant.answer))
        elif site := adaptive.identify(module):
            yield site
        elif "rms" in type(module).__name__.lower():
            yield Unknown(type(module).__name__)


def _twin(module: nn.Module, weight: Tensor | None) -> nn.Module:
    return shallow_copy(module) if weight is None else shallow_copy(module, weight=weight)


def _could_be_norm(module: nn.Module) -> bool:
    parameters = dict(module.named_parameters(recurse=False))
    return (
        bool(inspection.eps_names(module))
        and not isinstance(module, nn.LayerNorm | nn.GroupNorm)
        and next(module.children(), None) is None
        and all(name == "weight" for name, _ in module.named_buffers())
        and all(name == "weight" and p.dim() == 1 for name, p in parameters.items())
        and inspection.takes_one_input(module)
        and inspection.can_examine(module)
    )


def _identify(module: nn.Module) -> Variant | None:
    """The variant that matches the module in float32 and rounds most like it in bfloat16."""
    weight = getattr(module, "weight", None)
    shape = getattr(weight, "shape", getattr(module, "normalized_shape", (48,)))
    if not isinstance(weight, Tensor | None) or not isinstance(shape, tuple) or len(shape) != 1:
        return None
    make, shape = Maker(_F32), (shape[0] or 48,)  # ZeRO-3 keeps a weight empty between calls
    with probe.isolated(), torch.autocast("cpu", enabled=False):
        # Small rows show where epsilon goes, and large ones any clamp.
        x = make(2, 4, shape[0], grad=False) * torch.tensor([[1e-4], [1e-2], [1.0], [1e3]], device="cpu")
        w = None if weight is None else make(shape[0], grad=False)
        for name, offset, pair in itertools.product(inspection.eps_names(module), (0.0, 1.0), (False, True)):
            variants = [Variant(name, offset, cast, pair) for cast in ("output", "input", "weight")]
            if _matches(module, variants[0], x, w):
                return min(variants, key=lambda variant: _rounding_gap(module, variant, x, w))
    return None


def _reference(module: nn.Module, variant: Variant, x: Tensor, weight: Tensor | None) -> Tensor:
    return reference(x, weight, variant.eps(module, x.dtype), variant.offset, variant.cast)


def _matches(module: nn.Module, variant: Variant, x: Tensor, weight: Tensor | None) -> bool:
    for training in (True, False):
        tensors = probe.leaves((x, weight))
        twin = _twin(module, tensors[1])
        twin.training = training
        changed = inspection.has_effects(twin)
        try:
            expected = probe.evaluate(lambda x, _, twin=twin: variant.unpack(twin.forward(x)), tensors)
        except Exception:
            return False
        actual = probe.evaluate(functools.partial(_reference, module, variant), tensors)
        if probe.disagreement(expected, actual, 2e-5) or changed():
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


FUSION = Fusion("RMSNorm", find)
