"""A faster CPU kernel for one of torch's operators. It runs below autograd, in place of torch's."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable
from typing import ClassVar, Generic, TypeVar

import torch
from torch import Tensor

#: Everything about a call but its values: a tuple of sizes, layouts and settings.
Problem = TypeVar("Problem", bound=Hashable)
#: What an ATen operator returns.
Result = Tensor | tuple[Tensor | None, ...]


class Route(Generic[Problem]):
    """An exact route needs only `describe` and `run`. Any other is first tried on a sample."""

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
    run: Callable[..., Result | None]

    def representative(self, problem: Problem) -> Problem:
        """A problem of bounded size that stands for this one and those like it."""
        return problem

    def sample(self, problem: Problem) -> tuple[object, ...]:
        """The arguments of a call with this problem."""
        raise NotImplementedError

    def sample_keywords(self, problem: Problem) -> dict[str, object]:
        return {}

    def usually_wins(self, problem: Problem) -> bool:
        """The choice under deterministic algorithms, where no timing may decide."""
        return False

    def is_small(self, problem: Problem) -> bool:
        """True where the Python around a call costs more than any kernel saves."""
        return False

    def not_worth_trying(self, problem: Problem) -> str | None:
        """Why auto leaves this problem to torch without a timing."""
        return "its calls are too small to gain" if self.is_small(problem) else None

    def may_lose_badly(self, problem: Problem) -> bool:
        """True where the kernel must be faster even when its feature is on."""
        return False


def bucket(size: int) -> int:
    """Rounds up to a power of two. Above 64 it takes 3/4 of that, to keep rows in different cache sets."""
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


def randn(*shape: int, dtype: torch.dtype = torch.float32, seed: int = 0) -> Tensor:
    """Values for samples, much faster than `torch.randn`. It leaves the global generator alone."""
    count, pool = math.prod(shape), _pool().roll(seed * 7919).to(dtype)
    return pool.repeat(-(-count // len(pool)))[:count].view(shape)
