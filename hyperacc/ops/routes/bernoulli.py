"""Dropout with torch's own masks. csrc/bernoulli.cpp draws them, and leaves the generator as torch would."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc import compat
from hyperacc.ops import inspection, native, probe
from hyperacc.ops.operator import CPU
from hyperacc.ops.replacement import Gate, Replacement, Site, leading_excerpt
from hyperacc.ops.routes.scope import Scope

_kernel = native.Kernel("ha_bernoulli", "pppiii")
#: With fewer values, fetching the generator's state costs more than torch's draws.
_SMALLEST = 1 << 13


def _as_torch_does(noise: Tensor, p: float) -> Tensor:
    return noise.bernoulli_(1 - p).div_(1 - p)


def _draw(noise: Tensor, p: float) -> Tensor:
    before = torch.get_rng_state()
    state, kept = before.clone(), noise.new_ones(()).div_(1 - p)
    if (twister := compat.twister_state(state)) is not None:
        _kernel(twister, noise, kept, noise.element_size(), noise.numel(), math.ceil((1 - p) * 2**53))
        if torch.equal(before, torch.get_rng_state()):  # or another thread's draws would be repeated
            torch.set_rng_state(state)
            return noise
    return _as_torch_does(noise, p)


@functools.cache
def obstacle() -> str | None:
    """Why we cannot draw torch's masks, or None if we can."""
    if not native.available():
        return f"it needs the C++ kernels: {native.describe()}"
    results = []
    for fill in (_as_torch_does, _draw):
        with probe.aside():
            torch.default_generator.manual_seed(0)
            masks = [fill(torch.empty(count, dtype=torch.float32, device="cpu"), 0.3) for count in (7, 3001)]
            results.append([tensor.tolist() for tensor in (*masks, torch.get_rng_state())])
    return None if results[0] == results[1] else "this torch draws its masks in another way"


def fill(noise: Tensor, p: float) -> Tensor:
    """Fill a dense tensor, in the order of its memory, with the factors that torch's dropout would use."""
    with compat.no_dispatch_modes():  # selective checkpointing would hand back a state that has moved on
        return _as_torch_does(noise, p) if obstacle() else _draw(noise, p)


def with_equal_draws(*functions: Callable[..., Any]) -> tuple[Any, ...]:
    """Each starts from the present random state, and also returns the state that it leaves."""
    state = torch.get_rng_state()

    def replayed(function: Callable[..., Any], *tensors: Any) -> Any:
        torch.set_rng_state(state)
        return function(*tensors), torch.get_rng_state()

    return tuple(functools.partial(replayed, function) for function in functions)


@dataclass(frozen=True)
class _Dropout(Replacement):
    """Its owner is the probability."""

    slowest = 0.95

    def original(self, owner: Any, *tensors: Any) -> Any:
        return torch.dropout(tensors[0], owner, True)

    def fused(self, owner: Any, *tensors: Any) -> Any:
        return tensors[0] * fill(torch.empty_like(tensors[0]), owner)

    def form(self, *tensors: Any) -> Any:
        return tensors[0].dtype

    def backend(self, *tensors: Any) -> str | None:
        return CPU if tensors[0].dtype in native.DTYPES and tensors[0].device.type == "cpu" else None

    def excerpt(self, *tensors: Any) -> Any:
        return [tensors[0][leading_excerpt(tensors[0], keep=0)]]

    def expected(self, owner: Any, *tensors: Any) -> Any:
        return None

    def check(self, owner: Any, *tensors: Any) -> Any:
        return with_equal_draws(*super().check(owner, *tensors))


def _dropout(
    gate: Gate,
    input: Any = None,
    p: Any = 0.5,
    training: Any = True,
    inplace: Any = False,
    *more: Any,
    **rest: Any,
) -> Any:
    if training is not True or more or rest or not isinstance(input, Tensor):
        return None
    if inplace is False and isinstance(p, float) and 0 < p < 1 and input.numel() >= _SMALLEST:
        return gate.of(_Dropout())(p, input)
    gate.leave_alone("calls that are small or in place, or drop nothing, stay with torch")
    return None


_scope = Scope("bernoulli", "dropout", _dropout)


def find(model: nn.Module) -> Iterator[Site]:
    for module in model.modules():
        names = inspection.names_used(module)
        calls = "multi_head_attention_forward" in names or (
            "dropout" in names and names & {"F", "functional"}
        )
        if calls and not (isinstance(module, nn.Dropout) and not module.p):
            yield _scope.site(module)
