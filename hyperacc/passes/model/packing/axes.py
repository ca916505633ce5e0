"""The axes of a graph's tensors, as products of numbers and of the symbols for the batch and for lengths."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

#: A number, or the name of a symbol.
Factor = int | str
#: Outermost first: ("s0", 4) is a batch of s0 examples with 4 heads each, merged into one axis.
Axis = tuple[Factor, ...]
Axes = tuple[Axis, ...]


class Unproved(Exception):
    """Why a graph cannot be packed. The message follows the word "because"."""


def require(holds: object, reason: str) -> None:
    if not holds:
        raise Unproved(reason)


def factors_of(size: Any) -> Axis:
    """A size's factors in no particular order. A size that is no product counts as a symbol of its own."""
    if not isinstance(size, torch.SymInt):
        return (size,)
    if (expression := size.node.expr).is_number:
        return (int(expression),)
    number, symbols = expression.as_coeff_mul()
    if not (number.is_integer and all(symbol.is_Symbol for symbol in symbols)):
        return (str(expression),)
    return _unordered((int(number), *map(str, symbols)))


def _unordered(axis: Axis) -> Axis:
    number = math.prod(factor for factor in axis if isinstance(factor, int))
    symbols = sorted(factor for factor in axis if isinstance(factor, str))
    return (*symbols, number) if number != 1 or not symbols else tuple(symbols)


def sizes_of(value: Any) -> Axes:
    return tuple(map(factors_of, value.shape))


def is_fixed(axis: Axis) -> bool:
    return all(isinstance(factor, int) for factor in axis)


def symbols_in(axes: Iterable[Axis]) -> list[str]:
    return [factor for axis in axes for factor in axis if isinstance(factor, str)]


def in_order(axes: Iterable[Axis]) -> list[Factor]:
    """All the factors, with neighbouring numbers multiplied and without ones."""
    found: list[Factor] = []
    for factor in (factor for axis in axes for factor in axis if factor != 1):
        if found and isinstance(factor, int) and isinstance(found[-1], int):
            found[-1] *= factor
        else:
            found.append(factor)
    return found


def regrouped(axes: Axes, sizes: Axes) -> Axes | None:
    """The axes after a reshape to these sizes. None if it would cut through a symbol."""
    waiting, result = in_order(axes), []
    for size in sizes:
        symbols, number = symbols_in([size]), math.prod(f for f in size if isinstance(f, int))
        axis: list[Factor] = []
        while symbols or number != 1:
            factor = waiting.pop(0) if waiting else 0
            if factor in symbols:
                symbols.remove(factor)
            elif isinstance(factor, str) or not factor or not number:
                return None
            elif not symbols and factor > number and factor % number == 0:
                waiting.insert(0, factor // number)
                factor, number = number, 1
            elif number % factor == 0:
                number //= factor
            else:
                return None
            axis.append(factor)
        result.append(tuple(axis) or (1,))
    return None if waiting else tuple(result)


def carried(sources: Sequence[Axes], sizes: Axes) -> Axes | None:
    """The axes of a result that has its sources' symbolic axes, wherever they have moved.

    None if the sources order one axis differently, or the result has a product that they lack.
    """
    known: dict[Axis, Axis] = {}
    for axis in (axis for source in sources for axis in source if not is_fixed(axis)):
        if known.setdefault(_unordered(axis), axis) != axis:
            return None
    if not (known.keys() <= set(sizes) and all(size in known or len(size) == 1 for size in sizes)):
        return None
    return tuple(known.get(size, size) for size in sizes)
