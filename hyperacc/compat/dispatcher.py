"""Puts Python kernels into torch's dispatcher, and takes them out again."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.library import Library
from torch.nn.attention import SDPBackend

from hyperacc import compat
from hyperacc.importing import when_imported

Kernel = Callable[..., Any]

_Key = torch._C.DispatchKey
_NoTorchFunction = torch._C.DisableTorchFunction

HANDS_OUT_KERNELS = hasattr(torch.library, "get_kernel")
#: Another thread may be waiting for the GIL inside a kernel that is taken out, so none is ever freed.
_kept_alive: list[Any] = []


def operator(name: str) -> Any:
    """An ATen overload such as "bernoulli_.float", or None if this torch lacks it."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)


def override_below_autograd(name: str, around: Kernel) -> Callable[[], None]:
    """Send the operator's CPU calls through `around(stock, *args, **kwargs)`. Returns the inverse."""
    op = operator(name)
    if HANDS_OUT_KERNELS:
        key, stock = "CPU", torch.library.get_kernel(op, "CPU").call_boxed
    else:
        # An older torch cannot hand out its kernel, so ours takes the free key just above every backend.
        key, stock = "BackendSelect", functools.partial(_redispatch, op)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        with _NoTorchFunction():
            return around(functools.partial(stock, keys), *args, **kwargs)

    return _register(name, key, kernel)


def _redispatch(op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    return op.redispatch(keys.remove(_Key.BackendSelect), *args, **kwargs)


def override_composite(name: str, around: Kernel) -> Callable[[], None]:
    """The same for an operator that torch decomposes above autograd. `around` must record its own graph."""
    stock = functools.partial(operator(name)._op_dk, _Key.CompositeImplicitAutograd)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        with _NoTorchFunction():
            return around(stock, *args, **kwargs)

    return _register(name, "AutogradCPU", kernel)


def _register(name: str, key: str, kernel: Kernel) -> Callable[[], None]:
    entry = compat.never_compiled(kernel)
    stop_waiting = when_imported(compat.COMPILER, lambda _: compat.skip_frames(entry))
    library = Library("aten", "IMPL")
    library.impl(name, entry, key, with_keyset=True)
    if HANDS_OUT_KERNELS:
        _kept_alive.append(torch.library.get_kernel(operator(name), key))

    def remove() -> None:
        stop_waiting()
        library._destroy()

    return remove


def attention_is_decomposed(*args: Any, **kwargs: Any) -> bool:
    """True if torch would compute this call of scaled_dot_product_attention from plain operators."""
    choose = getattr(torch, "_fused_sdp_choice", None)
    return choose is not None and choose(*args, **kwargs) == SDPBackend.MATH.value
