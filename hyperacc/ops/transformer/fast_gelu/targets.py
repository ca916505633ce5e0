"""Finds the tanh form of GELU. The erf and quick forms are other functions, and keep their maths."""

import inspect
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hyperacc.guard import Guard, Policy, inspection, probe
from hyperacc.guard.inspection import shallow_copy
from hyperacc.guard.replacement import SAMPLE_ELEMENTS, Replacement, Tensors, leading_rows
from hyperacc.guard.sites import Args, FunctionSite, Fusion, Kwargs, Site, interceptor
from hyperacc.hardware.backends import autocast_dtype
from hyperacc.hardware.devices import adapter
from hyperacc.ops.transformer.fast_gelu import fast_gelu, reference


@dataclass(frozen=True)
class _Gelu(Replacement[nn.Module | None, Tensor]):
    """Its context is the module, or None for `F.gelu`."""

    operators = ("fast_gelu",)

    #: Under a GPU's autocast, a form that uses `torch.pow` returns float32.
    uses_pow: bool = False

    def answer(self, guard: Guard, module: nn.Module, args: Args, kwargs: Kwargs) -> Tensor | None:
        return guard.run(self, module, args[0]) if len(args) == 1 and not kwargs else None

    def original(self, module: nn.Module | None, x: Tensor) -> Tensor:
        return reference(x) if module is None else shallow_copy(module).forward(x)

    def fused(self, module: nn.Module | None, x: Tensor) -> Tensor:
        widens = self.uses_pow and autocast_dtype(x) and adapter(x.device).autocast_widens_pow
        return fast_gelu(x).float() if widens else fast_gelu(x)

    def cache_key(self, x: Tensor) -> Hashable:
        return x.dtype

    def backend(self, x: Tensor) -> str | None:
        return super().backend(x) if x.is_floating_point() else None

    def sample(self, x: Tensor) -> Tensors:
        return self.timing_sample(SAMPLE_ELEMENTS, x)

    def timing_sample(self, elements: int, x: Tensor) -> Tensors:
        return leading_rows([x], elements, keep=0)


def _functional(guard: Guard, original: object, args: Args, kwargs: Kwargs) -> Tensor | None:
    return guard.run(_Gelu(), None, args[0]) if len(args) == 1 and kwargs == {"approximate": "tanh"} else None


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
            yield Site(module, interceptor(_Gelu(uses_pow="pow" in getattr(code, "co_names", ())).answer))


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
                or probe.disagreement([reference(x)], [traced.result], 1e-6)
            ):
                return False
    return True


FUSION = Fusion("GELU module of the tanh form", find, torch_functions=FUNCTIONS)
