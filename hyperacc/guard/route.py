"""A faster CPU kernel for one of torch's operators. It runs below autograd, in place of torch's."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

#: Everything about a call but its values: a tuple of sizes, layouts and settings.
Problem = TypeVar("Problem", bound=tuple[Any, ...])


class Route(ABC, Generic[Problem]):
    #: The ATen operator, whose arguments `describe` and `run` take.
    operator: ClassVar[str]
    #: The positions of the arguments that it writes to.
    mutates: ClassVar[tuple[int, ...]] = ()
    #: It gives torch's result bit for bit and always sooner, and has checked that itself.
    is_exact: ClassVar[bool] = False

    #: Returns the call's problem, or None if the kernel cannot serve it. Kernels trust their sizes, so this
    #: must refuse whatever torch would raise for.
    describe: Callable[..., Problem | None]
    #: Takes the problem and the arguments. Returns torch's result, strides included, or None for values that
    #: torch must handle.
    run: Callable[..., Any]

    @abstractmethod
    def is_small(self, problem: Problem) -> bool:
        """True where the Python around a call costs more than any kernel saves."""

    @abstractmethod
    def representative(self, problem: Problem) -> Problem:
        """A problem of bounded size that stands for this one and those like it."""

    @abstractmethod
    def sample(self, problem: Problem) -> tuple[Any, ...]:
        """The arguments of a call with this problem."""

    def sample_keywords(self, problem: Problem) -> dict[str, Any]:
        return {}

    @abstractmethod
    def usually_wins(self, problem: Problem) -> bool:
        """The choice where no timing may decide."""

    def not_worth_trying(self, problem: Problem) -> str | None:
        """Why auto leaves this problem to torch without a timing."""
        return "its calls are too small to gain" if self.is_small(problem) else None

    def may_lose_badly(self, problem: Problem) -> bool:
        """True where the kernel must be faster even when its feature is on."""
        return False


def bucket(size: int) -> int:
    """One size for each power of two. Large ones are no power of two, whose rows would share cache sets."""
    upper = 1 << (size - 1).bit_length()
    return upper if upper <= 64 else upper * 3 // 4


def halved_until(sizes: list[int], is_enough: Callable[..., bool]) -> list[int]:
    """Halves the largest size until `is_enough(*sizes)`."""
    while not is_enough(*sizes) and max(sizes) > 1:
        largest = sizes.index(max(sizes))
        sizes[largest] = (sizes[largest] + 1) // 2
    return sizes


@functools.cache
def _pool() -> Tensor:
    """A prime number of values, so that no two rows of a sample are alike."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(65521, generator=generator, dtype=torch.float32, device="cpu")


def values(*shape: int, dtype: torch.dtype = torch.float32, salt: int = 0) -> Tensor:
    """Normal values, much sooner than a generator gives them. Tensors with another `salt` are unrelated."""
    count, pool = math.prod(shape), _pool().roll(salt * 7919).to(dtype)
    return pool.repeat(-(-count // len(pool)))[:count].view(shape)
