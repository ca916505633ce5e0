"""Who refers to a tensor, its version counter, and copies that cost nothing."""

import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyperacc.compat import Private

_LARGE = 1 << 18

_USE_COUNT = Private("torch", "Tensor._use_count")
_FIX_WEAKREF = Private("torch", "Tensor._fix_weakref")
_VERSION = Private("torch", "Tensor._version", "model", "optimizer", "dataloader")
BASE = Private("torch", "Tensor._base", "compile")
_STORAGE_ID = Private("torch", "UntypedStorage._cdata")
_storage_holders = Private("torch._C", "_storage_Use_Count").get()
_flatten = Private("torch._utils", "_flatten_dense_tensors").get()
#: `mapped(function, value)` gives a copy of the containers with the function applied to each leaf.
mapped = Private("torch.utils._pytree", "tree_map", "keep_activations").get()
_ever_rising = itertools.count()


def _dereferenced(reference: weakref.ref[Tensor]) -> Any:
    tensor: Any = reference()
    # Older releases need this after C++ alone kept it alive: https://github.com/pytorch/pytorch/pull/56017
    if tensor is not None and _FIX_WEAKREF.exists:
        tensor._fix_weakref()
    return tensor


def _references(reference: weakref.ref[Tensor]) -> int:
    tensor = _dereferenced(reference)
    return sys.getrefcount(tensor)


@functools.cache
def _references_of_autograd() -> int | None:
    """The count where only autograd keeps a tensor. None if Python's references cannot be told apart."""
    if not _USE_COUNT.exists:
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
    tensor = _dereferenced(reference)
    is_shared_with_cpp = tensor is not None and tensor._use_count() > 1
    return None if is_shared_with_cpp and count <= (_references_of_autograd() or 0) else tensor


#: A tensor's address, for reading. `data_ptr` would make a copy that has been put off.
read_address: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", Tensor.data_ptr)
_lazy_clone: Any = Private("torch", "_lazy_clone").get() if hasattr(Tensor, "const_data_ptr") else None


def can_put_off_copy(tensor: Tensor) -> bool:
    if not (_lazy_clone and tensor.is_cpu):  # a GPU's kernels ask for write access even to read
        return False
    storage = tensor.untyped_storage()
    # NumPy, which fixes a storage's size, and other processes would write unnoticed.
    return storage.nbytes() == tensor.nbytes and storage.resizable() and not storage.is_shared()


def put_off_copy(tensor: Tensor) -> Tensor | None:
    """A copy that is made only once either of the two is written to. None where that cannot be relied on."""
    return _lazy_clone(tensor) if can_put_off_copy(tensor) else None


@functools.cache
def _copies_on_write(device: torch.device) -> bool:
    try:
        with torch.inference_mode(False):
            written = torch.empty(1, device=device)
            witness = _lazy_clone(written)
            written.data.zero_()
    except RuntimeError:  # its allocator cannot share
        return False
    return not is_same_view(written, witness)


def witness_of(tensor: Tensor) -> Tensor | None:
    """For a new tensor on any device: one that has its address until anything asks to write to it."""
    return _lazy_clone(tensor) if _lazy_clone and _copies_on_write(tensor.device) else None


def has_other_holders(weight: Any) -> bool:
    """True if another tensor or a DLPack capsule may refer to its memory.

    autograd and DDP hold a trained weight itself, which DLPack accepts only once it is detached.
    """
    storage = weight.untyped_storage()
    is_alone = _storage_holders and _storage_holders(_STORAGE_ID.of(storage)) == 2  # the weight and `storage`
    return not (is_alone and (weight.requires_grad or weight._use_count() == 1))


def is_same_view(a: Tensor, b: Tensor) -> bool:
    return read_address(a) == read_address(b) and (a.dtype, a.shape, a.stride()) == (
        b.dtype,
        b.shape,
        b.stride(),
    )


def joined_copy(tensors: list[Tensor]) -> Tensor:
    """Their values, one after the other."""
    return _flatten(tensors) if len(tensors) > 1 and _flatten else torch.cat([x.flatten() for x in tensors])


def copy_on_write(tensor: Tensor) -> Tensor:
    """A clone. That of a large activation on CPU is put off until either of the two is written to."""
    is_large_activation = tensor.grad_fn is not None and tensor.numel() * tensor.itemsize >= _LARGE
    copy = put_off_copy(tensor) if is_large_activation else None
    return tensor.clone() if copy is None else copy


def base_of(view: Tensor) -> Tensor | None:
    return BASE.of(view)


def version_counter(tensor: torch.Tensor) -> int:
    """A number that in-place operations raise. Where torch does not tell, every call does."""
    if not _VERSION.exists:
        return next(_ever_rising)
    return 0 if tensor.is_inference() else tensor._version


def mt19937_state(state: torch.Tensor) -> torch.Tensor | None:
    """The Mersenne Twister within the CPU generator's state, as csrc/layers/bernoulli.cpp reads it."""
    return state[8:] if state.shape == (5056,) else None
