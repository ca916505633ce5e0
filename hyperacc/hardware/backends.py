"""Kernel dispatch: whether the C++ kernels, Triton or the PyTorch reference serves a call."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from hyperacc.compat.torch.compiler import COMPILER
from hyperacc.compat.torch.modes import is_transformed
from hyperacc.hardware import native
from hyperacc.hardware.devices import REFERENCE, adapter
from hyperacc.runtime.imports import when_imported

_PLAIN = (Tensor, nn.Parameter)
_forced: list[str] = []


@contextlib.contextmanager
def use_backend(backend: str) -> Iterator[None]:
    """Force a backend in all threads, for tests and benchmarks. Triton on CPU needs TRITON_INTERPRET=1."""
    _forced.append(backend)
    try:
        yield
    finally:
        _forced.pop()


def is_plain(tensors: Sequence[Tensor | None]) -> bool:
    """True for ordinary dense, non-empty tensors on one device, outside any transform."""
    first = tensors[0]
    if first is None or type(first) not in _PLAIN or first.is_meta or is_transformed():
        return False
    device = first.device
    for t in tensors:
        if t is not None and (
            type(t) not in _PLAIN
            or t.layout is not torch.strided
            or t.is_nested
            or not t.numel()
            or (t is not first and t.device != device)
        ):
            return False
    return True


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast computes in on this tensor's device, if it is on."""
    kind = "cpu" if x.is_cpu else x.device.type
    # The compiler of older releases breaks its graph at `is_autocast_available`.
    has_autocast = kind in ("cpu", "cuda", "npu", "xpu") or torch.amp.is_autocast_available(kind)
    return torch.get_autocast_dtype(kind) if has_autocast and torch.is_autocast_enabled(kind) else None


def device_backend(device: torch.device) -> str:
    return _forced[-1] if _forced else adapter(device).backend()


# Not as a decorator, which would import the compiler.
when_imported(COMPILER, lambda _: torch.compiler.assume_constant_result(device_backend))


def backend_for(*tensors: Tensor | None) -> str:
    """Returns which implementation an operator would use for these `tensors`: "cpu", "triton" or "reference".

    "cpu" means the C++ kernels, and "reference" plain PyTorch. The reference serves what the kernels do not,
    such as float64, empty tensors, tensor subclasses and calls under `torch.compile`.
    """
    if torch.compiler.is_compiling() or not is_plain(tensors):
        return REFERENCE
    for t in tensors:
        if t is not None and t.dtype not in native.DTYPES and (t.is_floating_point() or t.is_complex()):
            return REFERENCE
    assert tensors[0] is not None
    return device_backend(tensors[0].device)
