"""What a tensor subclass without storage needs."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from hyperacc.compat import Private

_MAKE = Private("torch", "Tensor._make_wrapper_subclass", "ignored_labels")
_SCHEMA = Private("torch._ops", "OpOverload._schema", "ignored_labels", "padding", "shared_prefix")
_GUARD_POINTER = Private("torch._C", "_set_throw_on_mutable_data_ptr").get(lambda tensor: None)
_SET_STORAGE = Private("torch", "_functionalize_unsafe_set", since="2.5").get(lambda tensor, source: None)

#: A context in which torch's functions treat a subclass as a plain tensor, down to the dispatcher.
as_base_class = Private("torch._C", "DisableTorchFunctionSubclass", "ignored_labels").get(nullcontext)
#: The operators behind `log_softmax`, `to` and a copying `reshape`.
LOG_SOFTMAX, TO_COPY, UNSAFE_VIEW = (
    Private("torch", f"ops.aten.{name}.default", "ignored_labels").get()
    for name in ("_log_softmax", "_to_copy", "_unsafe_view")
)
_PRIVATE_OPERATORS = {"_softmax", "_log_softmax", "_to_copy", "_unsafe_view", "_fused_rms_norm"}
for _name in _PRIVATE_OPERATORS:  # without one, a layer that uses its successor only counts as mixing rows
    Private("torch", f"ops.aten.{_name}", since="2.9")


def name_of(op: Any) -> str:
    """An ATen operator's name, without the underscore of those private ones that we know."""
    name = op.overloadpacket.__name__
    return name[1:] if name in _PRIVATE_OPERATORS else name


def without_storage(cls: type, like: Tensor, dtype: torch.dtype, device: torch.device) -> Any:
    """An instance with the shape and strides of `like`. Compiled code that asks for its address raises."""
    geometry = {"strides": like.stride(), "storage_offset": like.storage_offset()}
    tensor = _MAKE.require()(cls, like.shape, dtype=dtype, device=device, **geometry)
    _GUARD_POINTER(tensor)
    return tensor


def lend_storage(tensor: Tensor, values: Tensor) -> None:
    """Gives such an instance the memory of real values, if they are laid out as it is."""
    with as_base_class():
        is_alike = (tensor.stride(), tensor.storage_offset()) == (values.stride(), values.storage_offset())
        if type(values) is Tensor and is_alike:
            _SET_STORAGE(tensor, values)


def written(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that this call of an ATen operator writes to."""
    schema = _SCHEMA.of(op)
    if not schema.is_mutable:
        return []
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False), **kwargs)
    return [given.get(a.name) for a in schema.arguments if a.alias_info and a.alias_info.is_write]


def argument(op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The value of an ATen operator's argument in this call, or None if it has no such argument."""
    for position, declared in enumerate(_SCHEMA.of(op).arguments):
        if declared.name == name:
            return args[position] if position < len(args) else kwargs.get(name, declared.default_value)
    return None
