"""Finds the tanh form of GELU. The erf and quick forms are other functions, and keep their maths."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hyperacc.guard import Guard, Policy, inspection, probe
from hyperacc.guard.inspection import shallow_copy
from hyperacc.guard.replacement import SAMPLE_ELEMENTS, Replacement, leading_rows
from hyperacc.guard.sites import FunctionSite, Fusion, Site, interceptor
from hyperacc.hardware.backends import autocast_dtype
from hyperacc.ops.transformer.fast_gelu import fast_gelu, reference


@dataclass(frozen=True)
class _Gelu(Replacement):
    """Its owner is the module, or None for `F.gelu`."""

    operator = "fast_gelu"

    #: Under CUDA's autocast, a form that uses `torch.pow` returns float32.
    widens: bool = False

    def original(self, owner: Any, *tensors: Any) -> Any:
        return reference.forward(*tensors) if owner is None else shallow_copy(owner).forward(*tensors)

    def fused(self, owner: Any, *tensors: Any) -> Any:
        result = fast_gelu(*tensors)
        return result.float() if self.widens and result.is_cuda and autocast_dtype(result) else result

    def cache_key(self, *tensors: Any) -> Hashable:
        return tensors[0].dtype

    def backend(self, *tensors: Any) -> str | None:
        return super().backend(*tensors) if tensors[0].is_floating_point() else None

    def sample(self, *tensors: Any) -> Any:
        return leading_rows(tensors, SAMPLE_ELEMENTS, keep=0)

    def timing_sample(self, elements: int, *tensors: Any) -> Any:
        return leading_rows(tensors, elements, keep=0)


@interceptor
def _fused(guard: Guard, module: Any, args: Any, kwargs: Any) -> Any:
    return guard(module, *args) if len(args) == 1 and not kwargs else None


def _functional(guard: Guard, original: Any, args: Any, kwargs: Any) -> Any:
    return guard.of(_Gelu())(None, *args) if len(args) == 1 and kwargs == {"approximate": "tanh"} else None


FUNCTIONS = (FunctionSite(nn.functional, "gelu", _functional),)


def find(model: nn.Module, policy: Policy) -> Iterator[Site]:
    for module in model.modules():
        simple = next(module.children(), None) is None and inspection.is_stateless(module)
        likely = (
            simple
            and inspection.takes_one_input(module)
            and inspection.mentions(module, "gelu", "tanh", "sigmoid")
        )
        if likely and _is_tanh_form(module):
            code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
            yield Site(module, _fused, _Gelu(widens="pow" in getattr(code, "co_names", ())), type(module))


def _is_tanh_form(module: nn.Module) -> bool:
    with probe.isolated(), torch.autocast("cpu", enabled=False):
        # The erf form is up to 5e-4 away, and the far values show any clamp.
        near = torch.linspace(-6, 6, 96, device="cpu", dtype=torch.float32).view(2, 48)
        for x, training in itertools.product((near, near * 100), (True, False)):
            given = x.clone()
            traced = inspection.trace(module, {}, given, training=training)
            if (
                not traced
                or not torch.equal(given, x)
                or probe.disagreement([reference.forward(x)], [traced[0]], 1e-6)
            ):
                return False
    return True


FUSION = Fusion("GELU module of the tanh form", find, torch_functions=FUNCTIONS, absorbed_by="gated_mlp")
