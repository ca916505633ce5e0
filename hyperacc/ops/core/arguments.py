"""Checks and conversions of the arguments that users give to operators."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from hyperacc.compat.torch.modes import has_mode, is_transformed
from hyperacc.hardware.devices import adapter

PerAxis = int | Sequence[int]


def described(x: Tensor) -> str:
    """For error messages, as in "torch.float32[2, 3]"."""
    return f"{x.dtype}{list(x.shape)}"


def widened(x: Tensor) -> Tensor:
    """In float32, unless it is float64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def sent_to(x: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`x.to(device, dtype)` for a small tensor. From the host, that would wait for every queued kernel."""
    if x.is_cpu and x.device != device and not (torch.compiler.is_compiling() or is_transformed()):
        target = adapter(device)
        if target.pins_memory and not (has_mode() or target.is_capturing()):
            # The copy is ours alone, so the caller may write to x while the upload is queued.
            return x.to(dtype or x.dtype, copy=True).pin_memory().to(device, non_blocking=True)
    return x.to(device, dtype)


def constant(values: Sequence[object], device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.tensor`, without its wait for the device."""
    return sent_to(torch.tensor(values, dtype=dtype, device="cpu"), device)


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
