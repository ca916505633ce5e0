"""transformers' private names, and the classes of it that we look for without importing it."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from hyperacc.compat import Private

#: Writes a checkpoint and deletes older ones.
SAVE_CHECKPOINT = Private("transformers.trainer", "Trainer._save_checkpoint")
_CHECKPOINT = Private("transformers.modeling_utils", "PreTrainedModel._gradient_checkpointing_func").name
#: Its hooks only collect what a model returns besides its output.
OUTPUT_HOOKS = "transformers.utils.output_capturing"


def checkpoints_itself(layer: Any, owner: type, method: str) -> bool:
    """True if this call of the method, which `owner` defines, runs the layer's own activation checkpoint."""
    if not (vars(layer).get("gradient_checkpointing") and layer.training and _CHECKPOINT in vars(layer)):
        return False
    function = vars(owner)[method]
    return getattr(type(layer), method) is function and _names_checkpoint(function)


def _names_checkpoint(function: Any) -> bool:
    while function and _CHECKPOINT not in function.__code__.co_names:
        function = getattr(function, "__wrapped__", None)
    return function is not None


@contextlib.contextmanager
def around_checkpointed(layer: Any, around: Callable[..., Any]) -> Iterator[None]:
    """Within, the layer checkpoints `around(function, layer, ...)` in place of `function(layer, ...)`."""
    stock = vars(layer)[_CHECKPOINT]

    def checkpoint(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(function, functools.partial) and function.args and function.args[0] is layer:
            function = functools.partial(around, function.func, *function.args, **function.keywords)
        return stock(function, *args, **kwargs)

    vars(layer)[_CHECKPOINT] = checkpoint
    try:
        yield
    finally:
        vars(layer)[_CHECKPOINT] = stock


def is_cache(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()))


def dynamic_cache() -> type | None:
    """The default cache's class, in the releases in which it is a list of layers."""
    module = sys.modules.get("transformers.cache_utils")
    return module.DynamicCache if module and hasattr(module, "DynamicLayer") else None


_EXPERTS = Private("transformers", "PreTrainedConfig._experts_implementation", since="5.0")


def experts_implementation(experts: Any) -> str | None:
    return _EXPERTS.of(vars(experts).get("config"))
