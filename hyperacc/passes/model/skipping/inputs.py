"""The tensors among a call's arguments, by name, and what their values say about them."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MOST_ITEMS = 32
#: An additive mask hides a position with this value or a lower one.
_HIDDEN = -1e4
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


@functools.lru_cache(maxsize=1024)
def _parameter_names(method: Callable[..., Any]) -> list[str]:
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def named_tensors(
    method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Tensor]:
    """The arguments that are tensors, and those within a batch that is passed as one container."""
    names = itertools.chain(_parameter_names(method), map(str, itertools.count()))
    found = {}
    for name, value in itertools.chain(zip(names, args, strict=False), kwargs.items()):
        if isinstance(value, Tensor):
            found[name] = value
        elif isinstance(value, Mapping | list | tuple):
            found.update((f"{name}.{key}", item) for key, item in _items(value) if isinstance(item, Tensor))
    return found


def _items(container: Any) -> Iterator[tuple[object, object]]:
    pairs = container.items() if isinstance(container, Mapping) else enumerate(container)
    return itertools.islice(pairs, _MOST_ITEMS)


def is_grid(t: Tensor) -> bool:
    """Whether it has one constant for each slot: [B, T], or a mask's [B, 1, T] or [B, 1, 1, T]."""
    if type(t) is not Tensor or t.requires_grad or t.is_nested or t.is_meta or t.layout is not torch.strided:
        return False
    has_shape = 2 <= t.dim() <= 4 and t.shape[-1] > 1 and t.numel() == t.shape[0] * t.shape[-1] > 0
    return has_shape and (t.dtype in _INTEGERS or t.is_floating_point())


def as_integers(t: Tensor) -> Tensor:
    """A grid as [B, T] integers. Floats become 0, 1 for a mask's other value, and 2 for the rest."""
    t = t.reshape(t.shape[0], t.shape[-1])
    if not t.is_floating_point():
        return t
    return (t != 0).long() + ((t != 0) & (t != 1) & (t > _HIDDEN))


def is_named_as_labels(name: str) -> bool:
    """Labels of which none is ignored look like tokens, so only their name can tell."""
    return "label" in name or "target" in name


class Grid(NamedTuple):
    """The host's copy of a grid, as int64."""

    values: Tensor
    least: int
    most: int

    @classmethod
    def of(cls, values: Tensor) -> Grid:
        values = values.long()
        least, most = values.aminmax()
        return cls(values, int(least), int(most))

    @property
    def is_binary(self) -> bool:
        return self.least >= 0 and self.most <= 1
