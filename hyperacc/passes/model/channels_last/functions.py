"""What a region knows of torch's functions, by the arguments that a function mode sees."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperacc.passes.model.channels_last.known import CONSTANTS
from hyperacc.passes.model.channels_last.layouts import SEQUENCES
from hyperacc.runtime import nested

Function = Callable[..., Any]
Kwargs = dict[str, Any]
PLAIN = (Tensor, nn.Parameter)


def _functions(owners: tuple[object, ...], names: str) -> frozenset[Function]:
    pairs = ((owner, name) for owner in owners for name in names.split())
    return frozenset(getattr(owner, name) for owner, name in pairs if hasattr(owner, name))


# The layout-agnostic functions. Each gives the same values in either layout and draws no random numbers.
CONVOLUTIONS = _functions((torch,), "conv2d conv_transpose2d")

#: They read neither values nor strides. Our other features call them too, on each block's arguments.
METADATA = _functions(
    (Tensor,),
    "dim size numel nelement ndimension element_size is_floating_point is_complex is_inference __len__ "
    "new_empty new_zeros new_ones",
)
_PROPERTIES = "shape ndim dtype itemsize nbytes device requires_grad layout is_cpu is_cuda is_meta is_nested"
METADATA |= {getattr(Tensor, name).__get__ for name in _PROPERTIES.split()}

_ACTIVATIONS = "relu relu6 leaky_relu elu gelu silu mish hardswish hardsigmoid hardtanh sigmoid tanh clamp"
_ARITHMETIC = "add sub mul div"
_POOLS = "max_pool2d avg_pool2d adaptive_avg_pool2d mean"

#: They return a new tensor and no alias, or with `inplace=True` their first argument.
OUT_OF_PLACE = _functions(
    (torch, F, Tensor), f"{_ACTIVATIONS} {_ARITHMETIC} {_POOLS} batch_norm interpolate cat"
)

#: They write to their first argument.
IN_PLACE = _functions(
    (torch, F, Tensor), " ".join(f"{name}_" for name in f"{_ACTIVATIONS} {_ARITHMETIC}".split())
)

#: They return parts of their first argument.
SPLITS = _functions((torch, Tensor), "chunk split")

_DROPOUTS = _functions((F,), "dropout dropout2d")


def is_inactive_dropout(function: Function, kwargs: Kwargs) -> bool:
    """Such a dropout returns its input."""
    return function in _DROPOUTS and not (kwargs.get("training", True) and kwargs.get("p", 0.5))


def writes_to_no_float(function: Function, args: Any, kwargs: Kwargs) -> bool:
    """Apart from BatchNorm's running statistics."""
    if "out" in kwargs or kwargs.get("inplace"):
        return False
    is_count = function is Tensor.add_ and args[0].dtype is torch.int64 and not args[0].dim()
    return is_count or function in CONVOLUTIONS or function in OUT_OF_PLACE


def tensors_among(values: tuple[Any, ...]) -> list[Tensor]:
    """`nested.tensors`, but quick for an operator's usual arguments."""
    found = []
    for value in values:
        if (cls := type(value)) in PLAIN:
            found.append(value)
        elif cls not in CONSTANTS and not (cls is tuple and CONSTANTS.issuperset(map(type, value))):
            found += nested.tensors(value)
    return found


def is_global_mean(function: Function, args: Any, kwargs: Kwargs) -> bool:
    if function is F.adaptive_avg_pool2d:
        return args[1] in (1, (1, 1), [1, 1])
    axes = args[1] if len(args) > 1 else kwargs.get("dim")
    is_mean = function in (torch.mean, Tensor.mean) and kwargs.keys() <= {"dim", "keepdim"}
    return is_mean and isinstance(axes, SEQUENCES) and sorted(axes) in ([2, 3], [-2, -1])
