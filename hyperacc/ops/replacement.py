"""How an operator stands in for a piece of someone's model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from hyperacc.ops.operator import backend_for

EXCERPT_ELEMENTS = 1 << 18


def leading_excerpt(x: Tensor, keep: int = 1, elements: int = EXCERPT_ELEMENTS) -> tuple[slice, ...]:
    """An index that cuts `x` down to about `elements` values, leaving its last `keep` axes whole."""
    sizes = list(x.shape[: max(0, x.dim() - keep)])
    total = x.numel()
    while total > elements and sizes and max(sizes) > 2:
        axis = sizes.index(max(sizes))
        half = (sizes[axis] + 1) // 2
        total, sizes[axis] = total // sizes[axis] * half, half
    return tuple(slice(size) for size in sizes)


def leading_rows(tensors: Sequence[Any], elements: int, keep: int = 1) -> list[Any]:
    """Cuts the first tensor as `leading_excerpt` does, and the others that have its leading axes."""
    index = leading_excerpt(tensors[0], keep, elements)
    leading = tensors[0].shape[: len(index)]
    return [t[index] if t is not None and t.shape[: len(index)] == leading else t for t in tensors]


class Replacement(ABC):
    """One variant of one operator. `owner` is the module or settings that a call belongs to."""

    #: The operator's name, for its self-test.
    operator: str = ""
    #: Further operators that it runs, which are self-tested too.
    companions: tuple[str, ...] = ()
    #: Auto keeps the original where the replacement takes more than this share of its time.
    slowest: float = 1.1
    #: Positions of the floating-point tensors that get no gradient.
    constant: tuple[int, ...] = ()

    @abstractmethod
    def original(self, owner: Any, *tensors: Any) -> Any:
        """The stock computation on these tensors, without side effects on `owner`."""

    @abstractmethod
    def fused(self, owner: Any, *tensors: Any) -> Any:
        """The same through our operator, or None if the owner has changed so that it no longer applies."""

    def form(self, *tensors: Any) -> Hashable:
        """What the verdicts of `backend` and of the comparison may depend on. Runs on every call."""
        return tuple([None if t is None else (t.dtype, t.dim(), t.shape[-1:]) for t in tensors])

    def backend(self, *tensors: Any) -> str | None:
        """The backend that `fused` will use, or None if it cannot serve these tensors."""
        return backend_for(*tensors)

    def least_tolerance(self, *tensors: Any) -> float:
        """For a computation that rounds more coarsely than its inputs and results show."""
        return 0.0

    def writable(self, *tensors: Any) -> Collection[int] | None:
        """The tensors that only `fused` keeps for backward. None has the guard find out."""
        return None

    def excerpt(self, *tensors: Any) -> Sequence[Tensor | None]:
        """A bounded part of a real input, on which the two are compared."""
        return tensors[0][leading_excerpt(tensors[0])], *tensors[1:]

    def timing_sample(self, elements: int, *tensors: Any) -> Sequence[Tensor | None]:
        """The part that is timed, of an input whose first tensor has more than `elements` values."""
        return self.excerpt(*tensors)

    def expected(self, owner: Any, *tensors: Any) -> Any:
        """What `shift_compare` holds a result against, or None if calls cannot be compared."""
        return self.original(owner, *tensors)

    def check(self, owner: Any, *tensors: Any) -> tuple[Any, Any]:
        """The two functions of the tensors that must agree. Random operators put their mask here."""
        return (lambda *t: self.original(owner, *t)), (lambda *t: self.fused(owner, *t))


class Gate(Protocol):
    """What an interceptor sees of the guard."""

    replacement: Any

    def __call__(self, owner: Any, *tensors: Any) -> Any:
        """The replacement's result, or None if this call must take the original path."""

    def admits(self, owner: Any, *tensors: Any) -> bool:
        """Whether a call with these tensors would be served."""

    def of(self, replacement: Replacement) -> Gate:
        """The gate of a variant that only a call reveals. Equal replacements share one."""

    def leave_alone(self, reason: str) -> None:
        """Report why calls take the original path."""


@dataclass(frozen=True)
class Interceptor:
    #: `around(gate, proceed, module, *args, **kwargs)`. The compiler never sees it.
    around: Callable[..., Any]
    method: str = "forward"
    #: The compiler sees `traced(module, args, kwargs)` instead, once the site's rehearsal has passed.
    traced: Callable[..., Any] | None = None


def interceptor(answer: Callable[..., Any], traced: Callable[..., Any] | None = None) -> Interceptor:
    """For an `answer(gate, module, args, kwargs)` to `forward`, which returns None to pass it on."""

    def around(
        gate: Gate, proceed: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        result = answer(gate, module, args, kwargs)
        return proceed(module, *args, **kwargs) if result is None else result

    return Interceptor(around, traced=traced)


@dataclass(frozen=True)
class Rehearsal:
    """A call that proves a replacement beforehand, for a compiled region, in which nothing can be probed."""

    replacement: Replacement
    owner: Any
    tensors: Callable[[torch.device], Sequence[Tensor]]


@dataclass(frozen=True)
class Site:
    """A module to intercept. Sites with equal `variant` share one guard and its decisions."""

    module: nn.Module
    interceptor: Interceptor
    #: None where the interceptor picks one for each call, through `Gate.of`.
    replacement: Replacement | None = None
    variant: object = None
    rehearsal: Rehearsal | None = None
    #: It rests on what the module's code was seen to compute, and so holds only until the module changes.
    expires: bool = True


@dataclass(frozen=True)
class OperatorSite:
    """An ATen operator that torch decomposes above autograd, for all its CPU calls."""

    name: str
    #: `intercept(gate, *args, **kwargs)` answers a call, or returns None to pass it on.
    intercept: Callable[..., Any]


@dataclass(frozen=True)
class FunctionSite:
    """A function to patch in a Python module, and so for every model that calls it."""

    owner: Any
    name: str
    #: `intercept(gate, original, args, kwargs)` answers a call, or returns None to pass it on.
    intercept: Callable[..., Any]
    #: Its name in the report, where that is not `name`.
    label: str = ""
    rehearsal: Rehearsal | None = None
    #: `traced(args, kwargs)` answers under the compiler, once the rehearsal has passed.
    traced: Callable[..., Any] | None = None


@dataclass(frozen=True)
class Unknown:
    """Something that looks like a target but behaves like no variant that we know."""

    name: str
