"""Keeps replacements out of the way while a model generates.

Decoding makes many tiny calls and no backward pass. A replacement's Python then costs more than its kernel
saves, although it wins the timing of forward and backward that admitted it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc.compat.torch import modes
from hyperacc.passes.model import overrides
from hyperacc.runtime import interception
from hyperacc.runtime.edits import Edits
from hyperacc.runtime.interception import Around

#: The fewest values in a call's first tensor that repay a replacement's Python without a backward pass.
_LEAST_ON_CPU, _LEAST_ON_DEVICE = 1 << 18, 1 << 23


def is_small(args: tuple[Any, ...]) -> bool:
    """True for a small call that no backward pass follows."""
    if torch.is_grad_enabled() or not args or type(x := args[0]) is not Tensor:
        return False
    # A reentrant checkpoint runs without gradients, and its recomputation must take the same route.
    return x.numel() < (_LEAST_ON_CPU if x.is_cpu else _LEAST_ON_DEVICE) and not modes.in_custom_function()


def unless_small(around: Around) -> Around:
    def choose(proceed: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_small(args):
            return proceed(module, *args, **kwargs)
        return around(proceed, module, *args, **kwargs)

    return choose


def follow_generate(
    model: nn.Module, feature: str, edits: Edits, around: Around = overrides.pausing_idle_ones
) -> None:
    """Surrounds each `generate` method of the model or its parts. By default, idle overrides pause there."""
    for module in model.modules():
        has_method = hasattr(type(module), "generate") and interception.can_intercept(module, "generate")
        if has_method and not interception.is_intercepted(module, feature, "generate"):
            interception.intercept(module, "generate", feature, around, edits)
