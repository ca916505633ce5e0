"""Checks and conversions of the arguments that users give to operators."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

PerAxis = int | Sequence[int]


def described(x: Tensor) -> str:
    """For error messages, as in "torch.float32[2, 3]"."""
    return f"{x.dtype}{list(x.shape)}"


def widened(x: Tensor) -> Tensor:
    """In float32, unless it is float64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def per_axis(name: str, value: PerAxis, axes: int, least: int) -> tuple[int, ...]:
    """A setting such as a stride, which is given once or for each axis."""
    values = tuple(map(operator.index, value if isinstance(value, Iterable) else [value] * axes))
    if len(values) != axes or min(values) < least:
        raise ValueError(f"{name} must be 1 or {axes} integers of at least {least}, got {value}")
    return values


@contextlib.contextmanager
def explained(check: Callable[..., object], *arguments: object) -> Iterator[None]:
    """A C++ kernel only refuses a bad index. The slower `check` then raises an error that says which."""
    try:
        yield
    except IndexError:
        check(*arguments)
        raise
