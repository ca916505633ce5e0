"""transformers' private names, and the classes of it that we look for without importing it."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from hyperacc.compat import Private
from hyperacc.runtime.edits import Edits
from hyperacc.runtime.imports import module_name

#: Writes a checkpoint and deletes older ones.
SAVE_CHECKPOINT = Private("transformers.trainer", "Trainer._save_checkpoint")
_CHECKPOINT = Private("transformers.modeling_utils", "PreTrainedModel._gradient_checkpointing_func").name
_MASKING = "transformers.masking_utils"
#: Gives a tuple whose second item is the boolean form of the mask.
_CONVERT_MASK = Private(_MASKING, "_preprocess_mask_arguments", since="4.53")
_MASK_MAKERS = Private(_MASKING, "AttentionMaskInterface._global_mapping", since="4.53")
_ATTENTION = Private("transformers", "PreTrainedConfig._attn_implementation", since="5.0")
#: Its hooks only collect what a model returns besides its output.
OUTPUT_HOOKS = "transformers.utils.output_capturing"
_COLLECTOR = Private(OUTPUT_HOOKS, "_active_collector", since="5.2")


def collects_outputs(hook: object) -> bool:
    return module_name(hook) == OUTPUT_HOOKS


def is_collecting(hook: Any) -> bool:
    """For such a hook: False if the model's present call has not asked for its kind of output."""
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    if "key" not in cells or not _COLLECTOR.exists:
        return True
    return cells["key"].cell_contents in (_COLLECTOR.get().get() or ())


@contextlib.contextmanager
def collecting_nothing() -> Iterator[None]:
    collector = _COLLECTOR.require()
    token = collector.set(None)
    try:
        yield
    finally:
        collector.reset(token)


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


def is_own_model(module: Any) -> bool:
    """True for a model whose `forward` is transformers' own code."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(module, base) and type(module).forward.__module__.startswith("transformers.models.")


def has_own_loss(model: Any) -> bool:
    function = getattr(model, "loss_function", None)
    return function is not None and module_name(inspect.unwrap(function)).startswith("transformers.")


def predicts_next_token(model: Any) -> bool:
    return type(model).__name__.endswith(("CausalLM", "LMHeadModel"))


def expands_masks(model: Any) -> bool:
    return _ATTENTION.of(model.config) in ("sdpa", "eager")


def wrap_mask_making(edits: Edits, conversion: Callable[..., Any], expansion: Callable[..., Any]) -> None:
    """Each gets the original function first."""
    if _MASKING not in sys.modules or not (_CONVERT_MASK.exists and _MASK_MAKERS.exists):
        return
    edits.wrap(_CONVERT_MASK.owner(), _CONVERT_MASK.name, conversion)
    makers = _MASK_MAKERS.get()
    for name in ("sdpa", "eager"):
        if (original := makers[name]) is getattr(sys.modules[_MASKING], f"{name}_mask", None):
            makers[name] = ours = functools.partial(expansion, original)
            edits.on_undo(functools.partial(_put_back, makers, name, ours, original))


def _put_back(table: dict[str, Any], name: str, ours: object, original: object) -> None:
    if table[name] is ours:
        table[name] = original


def causality(keywords: dict[str, Any]) -> bool | None:
    """For a mask that is being made: whether it is causal. None unless it is plain self-attention's."""
    offsets = keywords.get("q_offset"), keywords.get("kv_offset")
    if any(type(n) is not int or n for n in offsets) or keywords.get("q_length") != keywords.get("kv_length"):
        return None
    masking, function = sys.modules[_MASKING], keywords.get("mask_function")
    return {masking.causal_mask_function: True, masking.bidirectional_mask_function: False}.get(function)


def is_cache(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()))


def dynamic_cache() -> type | None:
    """The default cache's class, in the releases in which it is a list of layers."""
    module = sys.modules.get("transformers.cache_utils")
    return module.DynamicCache if module and hasattr(module, "DynamicLayer") else None


_EXPERTS = Private("transformers", "PreTrainedConfig._experts_implementation", since="5.0")


def experts_implementation(experts: Any) -> str | None:
    return _EXPERTS.of(vars(experts).get("config"))
