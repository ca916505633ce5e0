"""Who refers to a tensor, copies that cost nothing, and the calls through which one leaves Python unseen."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_LARGE = 1 << 18


def _references(reference: weakref.ref[Tensor]) -> int:
    tensor: Any = reference()
    if hasattr(tensor, "_fix_weakref"):
        tensor._fix_weakref()  # older releases need this after a tensor has been kept alive by C++ alone
    return sys.getrefcount(tensor)


@functools.cache
def _references_of_autograd() -> int | None:
    """The count where only autograd keeps a tensor. None if Python's references cannot be told apart."""
    if not hasattr(Tensor, "_use_count"):
        return None
    factor = torch.ones(1, device="cpu", requires_grad=True)
    saved = factor + 1
    reference, graph = weakref.ref(saved), saved * factor
    held = _references(reference)
    del saved
    unheld = held - 1 if reference() is None else _references(reference)
    return unheld if unheld < held and graph.grad_fn else None


def can_count_references() -> bool:
    """Call it outside inference mode, tracing and saved-tensor hooks."""
    return _references_of_autograd() is not None


def held_by_python(reference: weakref.ref[Tensor]) -> Tensor | None:
    """The tensor, unless it has died or only autograd keeps it. The caller must not hold it."""
    if reference() is None:
        return None
    count = _references(reference)
    tensor: Any = reference()
    is_shared_with_cpp = tensor is not None and tensor._use_count() > 1
    return None if is_shared_with_cpp and count <= (_references_of_autograd() or 0) else tensor


#: A tensor's address, for reading. `data_ptr` would make a copy that has been put off.
read_address: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", Tensor.data_ptr)
_lazy_clone = getattr(torch, "_lazy_clone", None) if hasattr(Tensor, "const_data_ptr") else None


def copy_on_write(tensor: Tensor) -> Tensor:
    """A clone. That of a large activation on CPU is put off until either of the two is written to."""
    if _lazy_clone and tensor.is_cpu and tensor.grad_fn is not None and tensor.nbytes >= _LARGE:
        storage = tensor.untyped_storage()
        # NumPy, which fixes a storage's size, and other processes would write unnoticed.
        if storage.nbytes() == tensor.nbytes and storage.resizable() and not storage.is_shared():
            return _lazy_clone(tensor)
    return tensor.clone()


def script_callables() -> list[type]:
    """TorchScript's functions and methods, whose calls no function mode sees."""
    return [cls for name in ("ScriptFunction", "ScriptMethod") if (cls := getattr(torch._C, name, None))]


def is_compiled_function(value: Any) -> bool:
    return "_torchdynamo_orig_callable" in getattr(value, "__dict__", ())


def before_compiling(callback: Callable[..., None]) -> Callable[[], None]:
    """Have the imported compiler call this before it looks at a frame. Returns the inverse."""
    handler = sys.modules["torch._dynamo.callback"].callback_handler
    handler.register_start_callback(callback)
    return lambda: handler.remove_start_callback(callback) if callback in handler.start_callbacks else None


def version_counter(tensor: torch.Tensor) -> int:
    """A number that in-place operations raise."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)


def mt19937_state(state: torch.Tensor) -> torch.Tensor | None:
    """The Mersenne Twister within the CPU generator's state, as csrc/layers/bernoulli.cpp reads it."""
    return state[8:] if state.shape == (5056,) else None
