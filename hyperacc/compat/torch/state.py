"""The settings that choose torch's kernels and dtypes, which a job may set around its forward pass alone."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from hyperacc.compat import Private

_FLAGS = "flash_sdp mem_efficient_sdp math_sdp cudnn_sdp cudnn mkldnn"
_SETTERS = "sdp_use_flash sdp_use_mem_efficient sdp_use_math sdp_use_cudnn cudnn_enabled mkldnn_enabled"


def _accessors(getter: str, setter: str, since: str | None = None) -> tuple[Any, Any]:
    return Private("torch._C", getter, since=since).get(), Private("torch._C", setter, since=since).get()


_ACCESSORS = [
    *(
        _accessors(f"_get_{g}_enabled", f"_set_{s}")
        for g, s in zip(_FLAGS.split(), _SETTERS.split(), strict=True)
    ),
    _accessors("_get_sdp_priority_order", "_set_sdp_priority_order", since="2.7"),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
]
_SETTINGS: list[tuple[Any, Any]] = [(read, write) for read, write in _ACCESSORS if read and write]


def _hashable(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


class ComputeState(NamedTuple):
    #: For each kind of device: its name, autocast's dtype, and whether autocast is on.
    autocast: tuple[tuple[str, torch.dtype, bool], ...]
    settings: tuple[Any, ...]

    @classmethod
    def now(cls, devices: Iterable[torch.device]) -> ComputeState:
        kinds = sorted({"cpu", *(device.type for device in devices)} - {"meta"})
        autocast = [(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in kinds]
        return cls(tuple(autocast), tuple(_hashable(read()) for read, _ in _SETTINGS))

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for kind, dtype, enabled in self.autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            for (read, write), value in zip(_SETTINGS, self.settings, strict=True):
                if _hashable(present := read()) != value:  # they hold for all threads, so most stay untouched
                    stack.callback(write, present)
                    write(value)
            yield
