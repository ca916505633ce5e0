"""Finds the functions through which a model applies rotary embeddings, and tells their variants by behaviour.

Which variant a function computes can depend on its arguments, so that is settled at its first real call.
"""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from hyperacc.guard import Guard, Policy, inspection, probe
from hyperacc.guard.replacement import Output, Replacement, Tensors, shapes_and_dtypes
from hyperacc.guard.sites import Args, FunctionSite, Fusion, Kwargs
from hyperacc.hardware.backends import is_plain
from hyperacc.ops.core.samples import Maker
from hyperacc.ops.transformer.rope import fits, rotate

#: How a function widens the tables that it is given to one entry for each channel.
_SPREADS = {
    "as given": lambda table: table,
    "first half, each twice": lambda table: table[..., : table.shape[-1] // 2].repeat_interleave(2, -1),
    "first half twice": lambda table: torch.cat([table[..., : table.shape[-1] // 2]] * 2, -1),
    "each twice": lambda table: table.repeat_interleave(2, -1),
    "all twice": lambda table: torch.cat((table, table), -1),
}
_SIMPLE, _PLAIN = frozenset({bool, int, str, type(None)}), frozenset({Tensor, nn.Parameter})
_PAIRINGS = ("halves", "neighbours", "neighbours into halves")


@dataclass(frozen=True)
class Bound:
    """A function with the names of its tensor arguments (the rotated ones, then the tables) and the rest."""

    function: Callable[..., Output]
    rotated: tuple[str, ...]
    #: cos and sin, or one table that holds sin and then cos.
    tables: tuple[str, ...]
    settings: tuple[tuple[str, Any], ...]

    def __call__(self, *tensors: Tensor) -> Output:
        named = dict(zip(self.rotated + self.tables, tensors, strict=True))
        return self.function(**named, **dict(self.settings))


@dataclass(frozen=True, eq=False)  # each form of call has one, and hashing its fields would cost every call
class Variant(Replacement[None, Unpack[tuple[Tensor, ...]]]):
    operators = ("rope",)

    call: Bound
    #: The axis that the tables gain, or 0 if they broadcast as they are.
    axis: int
    pairing: str
    spread: str
    flipped: bool
    dtypes: tuple[torch.dtype, ...] = ()
    keep_layout: bool = True

    @property
    def constant(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(range(len(self.call.rotated), 4))

    def original(self, _: None, *tensors: Tensor) -> Output:
        return self.call(*tensors)

    def fused(self, _: None, *tensors: Tensor) -> Output:
        rotated, tables = tensors[: len(self.call.rotated)], tensors[len(self.call.rotated) :]
        cos, sin = tables if len(tables) == 2 else tables[0].tensor_split(2, -1)[::-1]
        if self.axis:
            cos, sin = cos.unsqueeze(self.axis), sin.unsqueeze(self.axis)
        cos, sin = _SPREADS[self.spread](cos), _SPREADS[self.spread](sin)
        if cos.shape != sin.shape or not (fits(rotated[0], cos) and fits(rotated[-1], cos)):
            return None
        sin = -sin if self.flipped else sin
        results = []
        for x, dtype in zip(rotated, self.dtypes or [x.dtype for x in rotated], strict=True):
            if self.pairing == "neighbours into halves":
                x = torch.cat((x[..., 0::2], x[..., 1::2]), -1)
            interleaved = self.pairing == "neighbours"
            x = x if x.dtype is dtype else x.to(dtype)
            results.append(rotate(x, cos, sin, interleaved, keep_layout=self.keep_layout))
        return tuple(results) if len(results) > 1 else results[0]

    def cache_key(self, *tensors: Tensor) -> Hashable:
        return None  # a variant belongs to one form of input already

    def sample(self, *tensors: Tensor) -> Tensors:
        if sum(t.numel() for t in tensors) <= 1 << 18:
            return tensors
        # Cut each axis alike in the tensors and in the tables that broadcast against them.
        return [t[(slice(16),) * (t.dim() - 1)] for t in tensors]

    def timing_sample(self, elements: int, *tensors: Tensor) -> Tensors:
        shape, limit = tensors[0].shape, max(tensors[0].shape)
        while limit > 1 and shape[-1] * math.prod(min(size, limit) for size in shape[:-1]) > elements:
            limit //= 2
        return [t[(slice(limit),) * (t.dim() - 1)] for t in tensors]


class _Function:
    """Intercepts one function. Its verdicts are kept by the form of the call."""

    def __init__(
        self, label: str, names: list[str], rotated: tuple[str, ...], tables: tuple[str, ...]
    ) -> None:
        self._label, self._names, self._rotated, self._tables = label, names, rotated, tables
        self._tensors = rotated + tables
        self._variants: dict[Hashable, Variant | None] = {}

    def __call__(self, guard: Guard, original: Callable[..., Output], args: Args, kwargs: Kwargs) -> Output:
        given = dict(zip(self._names, args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs):
            return None
        tensors = [given.pop(name, None) for name in self._tensors]
        if not (_SIMPLE.issuperset(map(type, given.values())) and _PLAIN.issuperset(map(type, tensors))):
            guard.leave_alone(f"{self._label} takes the original path for these arguments")
            return None
        if tensors[-1].requires_grad or tensors[len(self._rotated)].requires_grad:
            guard.leave_alone("learned tables take the original path")
            return None
        key = *given.items(), shapes_and_dtypes(*tensors)
        if key not in self._variants:
            if not is_plain(tensors):
                return None
            call = Bound(original, self._rotated, self._tables, tuple(given.items()))
            self._variants[key] = probe.in_thread(lambda: _identify(call, tensors))
            if self._variants[key] is None:
                guard.leave_alone(f"left alone: {self._label} (unknown variant)")
        variant = self._variants[key]
        return guard.run(variant, None, *tensors) if variant else None


def _identify(call: Bound, real: list[Tensor]) -> Variant | None:
    count, rank, table = len(call.rotated), real[0].dim(), real[-1]
    if not (2 <= rank <= 4 and 1 <= table.dim() <= rank and all(t.is_floating_point() for t in real)):
        return None
    make, sizes = Maker(torch.float32), (2, 3, 5)[4 - rank :]
    with probe.isolated(), torch.autocast("cpu", enabled=False):
        # Distinct sizes tell the axes apart. The inputs are transposed, to show the results' layout.
        rotated = [
            make(*sizes[::-1], x.shape[-1], grad=False).permute(*range(rank - 2, -1, -1), -1)
            for x in real[:count]
        ]
        for axis in range(table.dim() if table.dim() < rank else 1):
            # The tables' leading axes: the last ones of x, without the one that `unsqueeze` adds.
            shape = list(sizes[rank - table.dim() - (1 if axis else 0) :])
            if axis:
                del shape[axis]
            tensors = rotated + [make(*shape, t.shape[-1], grad=False) for t in real[count:]]
            try:
                expected = probe.as_tuple(call(*(t.clone() for t in tensors)))
                as_real = [t.to(like.dtype) for t, like in zip(tensors, real, strict=True)]
                typed = probe.as_tuple(call(*as_real))
            except Exception:
                continue
            for choice in itertools.product(_PAIRINGS, _SPREADS, (False, True)):
                variant = Variant(call, axis, *choice)
                if not probe.disagreement(expected, probe.as_tuple(variant.fused(None, *tensors)), 1e-5):
                    dtypes = tuple(result.dtype for result in typed)
                    return replace(variant, dtypes=dtypes, keep_layout=not expected[0].is_contiguous())
    return None


@functools.lru_cache(maxsize=4096)
def _roles(function: Callable[..., object]) -> tuple[list[str], tuple[str, ...], tuple[str, ...]] | None:
    """All the parameters, those that are rotated and the tables, if the function looks like a rotation."""
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    tables = [name for word in ("cos", "sin") for name in names if word in name.lower().split("_")]
    if not tables and "rot" in function.__name__ and names[1:2] == ["emb"]:
        tables = ["emb"]
    elif len(set(tables)) != 2:
        return None
    rotated = names[: min(map(names.index, tables))]
    return (names, tuple(rotated), tuple(tables)) if len(rotated) in (1, 2) else None


def find(model: nn.Module, policy: Policy) -> Iterator[FunctionSite]:
    owner: ModuleType | nn.Module
    for owner, name, function in inspection.globals_used(model):
        attribute, inner = name, [function]
        if isinstance(function, nn.Module) and inspect.isfunction(type(function).forward):
            # With the `kernels` package, transformers turns the function into a module that closes over it.
            owner, attribute = function, "forward"
            inner = list(inspect.getclosurevars(type(function).forward).nonlocals.values())
        for worker in filter(inspect.isfunction, inner):
            if roles := _roles(inspect.unwrap(worker)):
                yield FunctionSite(owner, attribute, _Function(name, *roles), name, inner=worker)


FUSION = Fusion("function that applies rotary embeddings", find)
