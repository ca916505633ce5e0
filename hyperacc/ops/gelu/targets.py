"""Finds the tanh form of GELU. The erf and quick forms are other functions, and keep their maths."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hyperacc.ops import inspection, probe
from hyperacc.ops.gelu import fast_gelu, reference
from hyperacc.ops.operator import autocast_dtype
from hyperacc.ops.replacement import FunctionSite, Gate, Replacement, Site, leading_excerpt
from hyperacc.swapping import interceptor, stand_in, stock_class


@dataclass(frozen=True)
class _Gelu(Replacement):
    """Its owner is the module, or None for `F.gelu`."""

    operator = "fast_gelu"

    #: Under CUDA's autocast, a form that uses `torch.pow` returns float32.
    widens: bool = False

    def original(self, owner: Any, *tensors: Any) -> Any:
        return reference.forward(*tensors) if owner is None else stand_in(owner).forward(*tensors)

    def fused(self, owner: Any, *tensors: Any) -> Any:
        if getattr(owner, "approximate", "tanh") != "tanh":
            return None
        result = fast_gelu(*tensors)
        return result.float() if self.widens and result.is_cuda and autocast_dtype(result) else result

    def backend(self, *tensors: Any) -> str | None:
        return super().backend(*tensors) if tensors[0].is_floating_point() else None

    def excerpt(self, *tensors: Any) -> Any:
        return [tensors[0][leading_excerpt(tensors[0], keep=0)]]


@interceptor("fast_gelu")
def _fused(gate: Gate, module: Any, args: Any, kwargs: Any) -> Any:
    return gate(module, *args) if len(args) == 1 and not kwargs else None


def _functional(gate: Gate, original: Any, args: Any, kwargs: Any) -> Any:
    return gate.of(_Gelu())(None, *args) if len(args) == 1 and kwargs == {"approximate": "tanh"} else None


FUNCTIONS = (FunctionSite(nn.functional, "gelu", _functional),)


def find(model: nn.Module) -> Iterator[Site]:
    for module in model.modules():
        simple = next(module.children(), None) is None and inspection.is_stateless(module)
        likely = (
            simple
            and inspection.takes_one_input(module)
            and inspection.mentions(module, "gelu", "tanh", "sigmoid")
        )
        if likely and _is_tanh_form(module):
            code = getattr(stock_class(module).forward, "__code__", None)
            yield Site(
                module, _fused, _Gelu(widens="pow" in getattr(code, "co_names", ())), stock_class(module)
            )


def _is_tanh_form(module: nn.Module) -> bool:
    with probe.aside(), torch.autocast("cpu", enabled=False):
        # The erf form is up to 5e-4 away, and the far values show any clamp.
        near = torch.linspace(-6, 6, 96, device="cpu", dtype=torch.float32).view(2, 48)
        for x in (near, near * 100):
            traced = inspection.trace(module, {}, x.clone())
            if not traced or probe.disagreement([reference.forward(x)], [traced[0]], 1e-6):
                return False
    return True
