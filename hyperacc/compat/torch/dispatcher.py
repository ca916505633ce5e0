"""Puts Python kernels into torch's dispatcher, and takes them out again."""

from __future__ import annotations

import collections
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.library import Library
from torch.nn.attention import SDPBackend

from hyperacc.compat import Private
from hyperacc.compat.torch.compiler import COMPILER, never_compiled, skip_frames
from hyperacc.compat.torch.modes import no_torch_function
from hyperacc.runtime.imports import when_imported

Kernel = Callable[..., Any]

_KEYS = Private("torch._C", "DispatchKey")
_DESTROY = Private("torch.library", "Library._destroy")
_CALL_AT_KEY = Private("torch._ops", "OpOverload._op_dk")
_ROUTES = Private("torch._ops", "OpOverload._dispatch_cache")
_choose_attention = Private("torch", "_fused_sdp_choice", "attention").get()
_Key = _KEYS.get()

#: For `operator`.
FLASH_ATTENTION = Private("torch", "ops.aten._scaled_dot_product_flash_attention_for_cpu").name
FLASH_ATTENTION_BACKWARD = Private("torch", f"ops.aten.{FLASH_ATTENTION}_backward").name

HANDS_OUT_KERNELS = hasattr(torch.library, "get_kernel")
#: Another thread may be waiting for the GIL inside a kernel that is taken out, so each is kept until
#: thousands of later ones have come. There is one for each operator and each call of `generate`.
_kept_alive: collections.deque[Any] = collections.deque(maxlen=10_000)
#: For each operator and dispatch key, the override and the kernel that it displaced.
_newest: dict[tuple[str, str], tuple[Kernel, Kernel]] = {}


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
        # https://github.com/pytorch/pytorch/pull/158393
        key, stock = "BackendSelect", functools.partial(_redispatch, op)
    return _register(name, key, around, stock)


def _redispatch(op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    return op.redispatch(keys.remove(_Key.BackendSelect), *args, **kwargs)


def override_composite(name: str, around: Kernel, backend: str = "CPU") -> Callable[[], None]:
    """The same for an operator that torch decomposes above autograd. `around` must record its own graph."""
    return _register(name, f"Autograd{backend}", around, functools.partial(_decompose, operator(name)))


def override_for_subclasses(name: str, around: Kernel) -> Callable[[], None]:
    """The same on every device, and only for calls in which a subclass or a mode dispatches in Python."""
    return _register(name, "PythonTLSSnapshot", around, functools.partial(_decompose, operator(name)))


def _decompose(op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


@functools.cache
def _entry(name: str, key: str) -> Kernel:
    """One function serves all of an operator's registrations, because they are freed late."""

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        around, stock = _newest[name, key]
        with no_torch_function():
            return around(functools.partial(stock, keys), *args, **kwargs)

    return never_compiled(kernel)


def _register(name: str, key: str, around: Kernel, stock: Kernel) -> Callable[[], None]:
    for needed in (_KEYS, _DESTROY, _CALL_AT_KEY, _ROUTES):
        needed.require()
    _newest[name, key], entry = (around, stock), _entry(name, key)
    stop_waiting = when_imported(COMPILER, lambda _: skip_frames(entry))
    library = Library("aten", "IMPL")
    with warnings.catch_warnings():  # torch 2.11 warns that one of its own kernels is replaced
        warnings.filterwarnings("ignore", "Warning only once for all operators")
        library.impl(name, entry, key, with_keyset=True)
    if HANDS_OUT_KERNELS:
        _kept_alive.append(torch.library.get_kernel(operator(name), key))

    def remove() -> None:
        stop_waiting()
        library._destroy()
        # The compiler remembers at which key it found a kernel. It would go on calling that key, which then
        # holds a fallback that drops gradients.
        _ROUTES.of(operator(name)).clear()

    return remove


def attention_is_decomposed(*args: Any, **kwargs: Any) -> bool:
    """True if torch would compute this call of scaled_dot_product_attention from plain operators."""
    return _choose_attention is not None and _choose_attention(*args, **kwargs) == SDPBackend.MATH.value
