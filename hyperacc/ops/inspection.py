"""What can be told about a module before running it."""

from __future__ import annotations

import inspect
from collections.abc import Hashable
from typing import Any

from torch import nn

from hyperacc.swapping import stock_class, stock_state

_IRRELEVANT = {*vars(nn.Module()), "layer_idx", "_is_hf_initialized"}


def _token(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_token, value))
    return value if isinstance(value, int | float | str | None) else (type(value), id(value))


def fingerprint(module: nn.Module) -> Hashable:
    """Equal for modules that compute the same function of their input and parameters."""
    settings = tuple(
        (name, _token(value)) for name, value in stock_state(module).items() if name not in _IRRELEVANT
    )
    shapes = tuple((name, p.shape) for name, p in module.named_parameters(recurse=False))
    return stock_class(module), settings, shapes


def required_arguments(function: Any) -> int | None:
    """How many arguments a call must pass, or None if the signature cannot be read."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return sum(p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)


def takes_one_input(module: nn.Module) -> bool:
    return required_arguments(getattr(stock_class(module), "forward", None)) == 2


def same_attributes(module: nn.Module, before: dict[str, Any]) -> bool:
    """False if running the module has set an attribute, which a replacement would not do."""
    after = vars(module)
    return after.keys() == before.keys() and all(after[name] is before[name] for name in before)
