"""How an operator stands in for a piece of someone's model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hyperacc.hardware.backends import backend_for

SAMPLE_ELEMENTS = 1 << 18


def leading_index(x: Tensor, keep: int = 1, elements: int = SAMPLE_ELEMENTS) -> tuple[slice, ...]:
    """An index that cuts `x` down to about `elements` values, leaving its last `keep` axes whole."""
    sizes = list(x.shape[: max(0, x.dim() - keep)])
    total = x.numel()
    while total > elements and sizes and max(sizes) > 2:
        axis = sizes.index(max(sizes))
        half = (sizes[axis] + 1) // 2
        total, sizes[axis] = total // sizes[axis] * half, half
    return tuple(slice(size) for size in sizes)


def leading_rows(tensors: Sequence[Any], elements: int, keep: int = 1) -> list[Any]:
    """Cuts the first tensor as `leading_index` does, and the others that have its leading axes."""
    index = leading_index(tensors[0], keep, elements)
    leading = tensors[0].shape[: len(index)]
    return [t[index] if t is not None and t.shape[: len(index)] == leading else t for t in tensors]


class Replacement(ABC):
    """One variant of one operator. `owner` is the module or settings that a call belongs to."""

    #: The operator's name, for its self-test.
    operator: str = ""
    #: Further operators that it runs, which are self-tested too.
    companions: tuple[str, ...] = ()
    #: Auto keeps the original where the replacement takes more than this share of its time.
    max_time_ratio: float = 1.1
    #: Positions of the floating-point tensors that get no gradient.
    constant: tuple[int, ...] = ()

    @abstractmethod
    def original(self, owner: Any, *tensors: Any) -> Any:
        """The stock computation on these tensors, without side effects on `owner`."""

    @abstractmethod
    def fused(self, owner: Any, *tensors: Any) -> Any:
        """The same through our operator, or None if the owner has changed so that it no longer applies."""

    def cache_key(self, *tensors: Any) -> Hashable:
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

    def sample(self, *tensors: Any) -> Sequence[Tensor | None]:
        """A bounded part of a real input, on which the two are compared."""
        return tensors[0][leading_index(tensors[0])], *tensors[1:]

    def timing_sample(self, elements: int, *tensors: Any) -> Sequence[Tensor | None]:
        """The part that is timed, of an input whose first tensor has more than `elements` values."""
        return self.sample(*tensors)

    def expected(self, owner: Any, *tensors: Any) -> Any:
        """What `shift_compare` holds a result against, or None if calls cannot be compared."""
        return self.original(owner, *tensors)

    def comparison_pair(self, owner: Any, *tensors: Any) -> tuple[Any, Any]:
        """The two functions of the tensors that must agree. Random operators put their mask here."""
        return (lambda *t: self.original(owner, *t)), (lambda *t: self.fused(owner, *t))


@dataclass(frozen=True)
class Rehearsal:
    """A call that proves a replacement beforehand, for a compiled region, in which nothing can be probed."""

    replacement: Replacement
    owner: Any
    tensors: Callable[[torch.device], Sequence[Tensor]]
