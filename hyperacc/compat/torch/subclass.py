"""What a tensor subclass needs whose memory comes later."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from hyperacc.compat import Private
from hyperacc.compat.torch import compiler, modes, profiler

T = TypeVar("T", bound=Tensor)


def _needed(module: str, path: str, since: str | None = None) -> Private:
    return Private(module, path, "ignored_labels", since=since)


_make: Any = _needed("torch", "Tensor._make_wrapper_subclass").get()
_SCHEMA = Private("torch._ops", "OpOverload._schema", "model")
_set_address_error: Any = _needed("torch._C", "_set_storage_data_ptr_access_error_msg", since="2.6").get()
_refuse_writable_address: Any = _needed("torch._C", "_set_throw_on_mutable_data_ptr").get()
_STORAGE_ID = _needed("torch", "UntypedStorage._cdata")
_NO_DISPATCH = _needed("torch._C", "_DisableTorchDispatch")
_make_alias: Any = _needed("torch", "Tensor._make_subclass").get()
_compile_context = _needed("torch._guards", "CompileContext.try_get").get(lambda: None)
_FIX_WEAKREF = Private("torch", "Tensor._fix_weakref")
_SCRIPTS = [_needed("torch._C", name) for name in ("ScriptFunction", "ScriptMethod")]

#: A context in which torch's functions treat a subclass as a plain tensor, down to the dispatcher.
as_base_class = _needed("torch._C", "DisableTorchFunctionSubclass").get(contextlib.nullcontext)
#: A context in which operators see a subclass's sizes and strides, and never ask it for its values.
no_subclass_dispatch = _NO_DISPATCH.get(contextlib.nullcontext)
#: The operators behind `log_softmax`, `to` and a copying `reshape`.
LOG_SOFTMAX, TO_COPY, UNSAFE_VIEW = (
    _needed("torch", f"ops.aten.{name}.default").get()
    for name in ("_log_softmax", "_to_copy", "_unsafe_view")
)
#: The operator with which `a.data = b` checks the two tensors, before it takes the memory of b.
DATA_CHECK = _needed("torch", "ops.aten._has_compatible_shallow_copy_type").name
#: `tree_map_only(cls, function, value)` copies nested containers, with `function` applied to each `cls`.
tree_map_only = _needed("torch.utils._pytree", "tree_map_only").get()
#: FSDP2 and version checks ask every output for these.
VIEW_PROPERTIES = [Private("torch", f"Tensor.{name}").name for name in ("_base", "_is_view", "_version")]


def is_compiling() -> bool:
    """Also in the compiler's own code, where an older `torch.compiler.is_compiling` is False."""
    return torch.compiler.is_compiling() or _compile_context() is not None


class NoViewToCompiler(Tensor):
    """The compiler fails on views of a subclass once their shapes vary, so it is not told of the base."""

    def _is_view(self) -> bool:
        return not (is_compiling() or compiler.in_dynamo()) and super()._is_view()


def without_memory(cls: type, like: Any, device: torch.device, address_error: str | None) -> Any:
    """An instance with the dtype, shape and strides of `like`. Asking for its address raises that error."""
    geometry = {"strides": like.stride(), "storage_offset": like.storage_offset()}
    tensor = _make(cls, like.shape, dtype=like.dtype, device=device, **geometry)
    if address_error:
        with as_base_class():
            # A profiler that records shapes reads every address, and with an error there it loses its trace.
            if profiler.is_profiling() and not profiler.is_recording_operators():
                _refuse_writable_address(tensor)
            else:
                _set_address_error(_STORAGE_ID.of(tensor.untyped_storage()), address_error)
    return tensor


def share_memory(tensor: Tensor, values: Tensor) -> None:
    """Gives such an instance the memory and geometry of real values. The compiler's fake ones have none."""
    if type(values) is Tensor and not values.is_meta:
        with as_base_class(), no_subclass_dispatch():
            # On a device that is not built into torch, both sides must be of the same kind.
            tensor.data = _make_alias(type(tensor), values)


def prepare_for_compiler(tensor: Tensor, values: Tensor) -> None:
    """Before 2.14, the compiler fails on an instance that has the same storage object as its values.

    A slice of that storage is another object on the same memory.
    """
    if torch.__version__ < "2.14" and type(values) is Tensor and not values.is_meta:
        with as_base_class(), no_subclass_dispatch():
            geometry = values.storage_offset(), values.shape, values.stride()
            tensor.data = values.new_empty(0).set_(values.untyped_storage()[:], *geometry)


def plain_alias(tensor: Tensor) -> Tensor:
    """A plain tensor on the memory of an instance that has some."""
    with as_base_class(), no_subclass_dispatch():
        return tensor.data


@contextlib.contextmanager
def outside_the_job(device: torch.device) -> Iterator[None]:
    """For a late computation on this device, which must not depend on the modes of its reader."""
    kind = "cpu" if device.type == "meta" else device.type
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(kind, enabled=False),
        modes.no_dispatch_modes(),
        modes.no_transforms(),
    ):
        yield


def revived(tensor: T) -> T:
    """For a tensor from a weak reference, which C++ alone may have kept alive.

    Older releases need this: https://github.com/pytorch/pytorch/pull/56017
    """
    if _FIX_WEAKREF.exists:
        with as_base_class():
            _FIX_WEAKREF.of(tensor)()
    return tensor


def script_callables() -> list[type]:
    """TorchScript's functions and methods."""
    return [cls.require() for cls in _SCRIPTS]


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
