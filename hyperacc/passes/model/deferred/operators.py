"""What torch's functions do to a tensor's axes. The proof and the deferred tensor both rely on this table.

Each function here is pure: it reads only its arguments and, if it is random, the device's generator.
"""

from __future__ import annotations

import enum
import inspect
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperacc.compat.torch import functions


class Kind(enum.Enum):
    #: Each value of the result follows from the values at the same index, after broadcasting.
    POINTWISE = enum.auto()
    #: Gives the same values, perhaps in another dtype or layout, and perhaps the tensor itself.
    CAST = enum.auto()
    #: Acts along the axes that its `dim` names, and treats each index of the others alike.
    ALONG = enum.auto()
    #: Acts on the last axes, with weights.
    LAYER = enum.auto()
    PRODUCT = enum.auto()
    #: Keeps the order of the values.
    RESHAPE = enum.auto()
    PERMUTE = enum.auto()
    RANDOM = enum.auto()
    #: Has a rule of its own, or may only be used on values that are not packed.
    OTHER = enum.auto()


_NAMES = {
    Kind.POINTWISE: """
        add sub rsub mul div truediv true_divide floordiv floor_divide remainder mod neg pow rsqrt sqrt square
        reciprocal exp expm1 log log1p log2 sin cos tanh sigmoid erf abs sign floor ceil round clamp clip
        clamp_min clamp_max minimum maximum lerp addcmul addcdiv nan_to_num where masked_fill eq ne lt le gt
        ge and or xor invert logical_and logical_or logical_not isinf isnan isfinite relu relu6 leaky_relu elu
        selu gelu silu mish softplus logsigmoid hardtanh hardswish hardsigmoid clone zeros_like ones_like
        full_like""",
    Kind.CAST: "to type_as float double half bfloat16 long int bool contiguous detach alias",
    Kind.ALONG: """
        sum mean var std prod amax amin max min argmax argmin any all logsumexp softmax log_softmax cumsum
        normalize glu topk sort argsort gather scatter cat concat stack split chunk unbind narrow select
        repeat_interleave""",
    Kind.LAYER: "linear layer_norm rms_norm",
    Kind.PRODUCT: "matmul mm bmm addmm baddbmm",
    Kind.RESHAPE: "view reshape flatten unflatten squeeze unsqueeze view_as reshape_as",
    Kind.PERMUTE: "transpose permute movedim swapaxes t",
    Kind.RANDOM: "dropout rand randn rand_like randn_like bernoulli uniform normal",
    Kind.OTHER: """
        scaled_dot_product_attention getitem getattr expand expand_as size Size index_select cross_entropy
        nll_loss embedding arange zeros ones full empty empty_like tensor scalar_tensor new_zeros new_ones
        new_full new_empty tril triu repeat pad outer flip roll histc index_copy one_hot
        grouped_mm""",
}
#: Where `dim` stands among the arguments, if it is not the second.
_DIM_POSITIONS = dict.fromkeys(("split", "chunk", "topk", "repeat_interleave", "normalize"), 2)
#: Without a `dim`, these act on this one. The others then act on all axes, or guess.
_DEFAULT_DIMS = dict.fromkeys(("topk", "sort", "argsort", "glu"), -1) | {"normalize": 1}
_DEFAULT_DIMS |= dict.fromkeys(("cat", "concat", "stack", "split", "chunk", "unbind"), 0)


class Operator(NamedTuple):
    kind: Kind
    name: str
    #: It writes to its first argument.
    is_in_place: bool = False


def _table() -> dict[object, Operator]:
    """By identity, so that somebody's own function called `add` is unknown."""
    table: dict[object, Operator] = {getattr: Operator(Kind.OTHER, "getattr")}
    if grouped := functions.GROUPED_PRODUCT.get():
        table[grouped] = Operator(Kind.OTHER, "grouped_mm")
    for kind, names in _NAMES.items():
        for name in names.split():
            spellings = dict.fromkeys((name, f"__{name}__", f"__r{name}__"), False)
            spellings |= dict.fromkeys((f"{name}_", f"__i{name}__"), True)
            for space in (torch, torch.nn.functional, functions.NATIVE, Tensor, operator):
                for spelling, is_in_place in spellings.items():
                    if callable(function := getattr(space, spelling, None)):
                        table.setdefault(inspect.unwrap(function), Operator(kind, name, is_in_place))
    return table


_OPERATORS = _table()
#: Operators of `torch.ops`, some of which exist only once their library is imported.
_REGISTERED = {
    "aten::alias": Operator(Kind.CAST, "alias"),
    "aten::numpy_T": Operator(Kind.PERMUTE, "T"),
    "aten::mT": Operator(Kind.PERMUTE, "mT"),
    "transformers::grouped_mm_fallback": Operator(Kind.OTHER, "grouped_mm"),
    "bitsandbytes::gemm_4bit": Operator(Kind.PRODUCT, "gemm_4bit"),
    "bitsandbytes::dequantize_4bit": Operator(Kind.OTHER, "dequantize"),
    "bitsandbytes::dequantize_blockwise": Operator(Kind.OTHER, "dequantize"),
}


def operator_of(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Operator | None:
    """None for a function that is not known, and for a call with `out` or a generator of its own."""
    try:
        found = _OPERATORS.get(function) or _OPERATORS.get(inspect.unwrap(function))
    except TypeError:  # it has no hash
        return None
    found = found or _REGISTERED.get(functions.registered_name(function) or "")
    if found is None or "out" in kwargs or kwargs.get("generator") is not None:
        return None
    if found.name in ("max", "min") and len(args) == 2 and not isinstance(args[1], int):
        return found._replace(kind=Kind.POINTWISE)
    # With `max_norm` an embedding writes to its table, and with `scale_grad_by_freq` it counts the positions.
    if found.name == "embedding" and (
        argument(args, kwargs, 3, "max_norm") or argument(args, kwargs, 5, "scale_grad_by_freq")
    ):
        return None
    if found.name == "where" and len(args) + len(kwargs) == 1:  # that is `nonzero`
        return None
    return found._replace(is_in_place=True) if _asks_for_in_place(function, args, kwargs) else found


def _asks_for_in_place(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    names = code.co_varnames[: code.co_argcount] if code else ()
    return "inplace" in names and bool(argument(args, kwargs, names.index("inplace"), "inplace"))


def argument(args: Sequence[Any], kwargs: Any, position: int, name: str, default: Any = None) -> Any:
    return args[position] if position < len(args) else kwargs.get(name, default)


def dims_of(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[int] | None:
    """The axes on which an `ALONG` operator acts. None if that may be any."""
    dims = argument(
        args, kwargs, _DIM_POSITIONS.get(name, 1), "dim", kwargs.get("axis", _DEFAULT_DIMS.get(name))
    )
    dims = list(dims) if isinstance(dims, list | tuple) else [dims]
    return dims if dims and all(type(dim) is int for dim in dims) else None


def dropout_rate(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """0 where the call drops nothing."""
    is_training = argument(args, kwargs, 2, "training", kwargs.get("train", True))
    return argument(args, kwargs, 1, "p", 0.5) if is_training else 0
