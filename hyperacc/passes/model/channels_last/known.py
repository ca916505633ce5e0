"""The values that the audit takes as safe without looking into them."""

import builtins
import collections
import functools
import itertools
import numbers
import operator
import typing
import warnings
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from hyperacc.compat.torch import functions

CONSTANTS = frozenset(
    {bool, int, float, complex, str, bytes, type(None), type(...), range, slice}
    | {torch.dtype, torch.device, torch.Size, torch.memory_format}
)
MODULE_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
MUTABLE = (list, set, dict, collections.OrderedDict)
_READING_METHODS = {"get", "items", "keys", "values", "index", "count", "copy", "pop"}
#: The methods that may put a value into one of those.
FILLING_METHODS = {name for cls in MUTABLE for name in dir(cls)} - _READING_METHODS
#: Methods of nn.Module that a model's code names because tensors have them too.
CONVERSIONS = frozenset({"to", "type", "float", "double", "half", "bfloat16", "cpu", "cuda"})

_BUILTINS = """abs all any bool callable dict divmod enumerate filter float hasattr int isinstance iter len
    list map max min next pow print range reversed round set slice sorted str sum super tuple zip"""
_CALLABLES = [
    *(getattr(builtins, name) for name in _BUILTINS.split()),
    *(cls for cls in vars(builtins).values() if isinstance(cls, type) and issubclass(cls, Exception)),
    *(collections.OrderedDict, functools.partial, functools.reduce, itertools.chain, itertools.repeat),
    *(getattr(typing, name) for name in ("List", "Dict", "Tuple", "Optional", "cast")),
    *(operator.add, operator.mul, warnings.warn),
    *(torch.no_grad, torch.enable_grad, torch.autocast, torch.Size, torch.device, torch.finfo),
]
#: By id. These keep no argument beyond their result, and call nothing that they are not given. torch's
#: functions join them as `is_safe_function` meets them, since every audit meets dozens.
safe_callables: dict[int, object] = {id(function): function for function in _CALLABLES}

#: Special methods that no operator and none of those callables hands a tensor to.
_UNCALLED = """init new post_init init_subclass class_getitem setattr delattr dir repr getstate setstate
    reduce reduce_ex copy deepcopy replace prepare_scriptable torch_dispatch""".split()  # noqa: SIM905


@functools.lru_cache(maxsize=1024)
def special_methods(names: tuple[str, ...]) -> list[str]:
    """Those of a class's members that code can call without naming them."""
    return [name for name in names if name[:2] == name[-2:] == "__" and name[2:-2] not in _UNCALLED]


def unwrapped(value: Any) -> Any:
    """Without the wrappers that are known to hand a tensor only to torch's operators or to the function."""
    while type(value) is FunctionType and "__wrapped__" in vars(value):
        if functions.home(value) not in functions.FORWARDING_HOMES:
            break
        value = vars(value)["__wrapped__"]
    return value


def is_container_method(function: FunctionType | BuiltinFunctionType) -> bool:
    return functions.home(function) == nn.Sequential.__module__


def is_safe_function(function: FunctionType | BuiltinFunctionType) -> bool:
    home = functions.home(function)
    is_helper = home == "math" or f"{home}.{function.__name__}" in functions.HARMLESS_HELPERS
    is_safe = is_helper or functions.is_seen_by_modes(function) or is_container_method(function)
    if is_safe and "<locals>" not in function.__qualname__:  # a closure may hold anything alive
        safe_callables[id(function)] = function
    return is_safe


def is_torchs_layer(module_name: str) -> bool:
    return module_name.startswith("torch.nn.modules.")


def is_number(value: object) -> bool:
    return type(value).__module__ == "numpy" and isinstance(value, numbers.Number)


def is_namespace(cls: type) -> bool:
    """True if its instances only hold their attributes."""
    return cls is SimpleNamespace or _is_of_transformers(cls, "PretrainedConfig", "PreTrainedConfig")


def is_model_output(cls: type) -> bool:
    return _is_of_transformers(cls, "ModelOutput")


def _is_of_transformers(cls: type, *bases: str) -> bool:
    return cls.__module__.startswith("transformers.") and any(c.__name__ in bases for c in cls.__mro__)
