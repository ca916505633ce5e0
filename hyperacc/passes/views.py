"""Keeps `Tensor.view` working on activations that channels_last has reordered.

A model's `.view` can stand anywhere, also in a loss or in a branch that first runs after a day, so the
method itself is patched. It acts only after torch has refused, and repeats nothing that already ran.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from hyperacc import compat
from hyperacc.patching import Edits, Shared

_STRIDE_ERRORS = ("view size is not compatible", "Cannot view a tensor with shape")


class Watcher(Protocol):
    #: Channel counts of the convolutions whose activations are converted.
    channels: set[int]

    def repaired(self, aliased: bool) -> None:
        """A view was repaired. If not `aliased`, the result is a copy and writes to it are lost."""


_watchers: list[Watcher] = []


def watch(watcher: Watcher, edits: Edits) -> None:
    _watchers.append(watcher)
    edits.on_undo(lambda: _watchers.remove(watcher))
    _patch.acquire(edits)


def _is_reordered(tensor: Tensor, channels: set[int]) -> bool:
    """Tells our layouts from the user's own transposes, whose error must pass."""
    base = compat.view_base(tensor)
    if any(t is not None and t.dim() == 4 and t.stride(1) == 1 for t in (tensor, base)):
        return bool(channels)
    return any(isinstance(stride, int) and stride in channels for stride in tensor.stride())


def _contained(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def view(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        try:
            return original(self, *args, **kwargs)
        except (RuntimeError, ValueError) as error:
            ours = any(text in str(error) for text in _STRIDE_ERRORS)
            watchers = [w for w in _watchers if ours and _is_reordered(self, w.channels)]
            if not watchers:
                raise
        # Reordering the tensor's own memory keeps the view an alias, so that writes through it arrive.
        aliased = type(self) is Tensor and compat.view_base(self) is None and compat.is_sole_reference(self)
        for watcher in watchers:
            watcher.repaired(aliased)
        if not aliased:
            return original(self.contiguous(), *args, **kwargs)
        with torch.inference_mode(self.is_inference()):
            self.data = self.data.contiguous()
        return original(self, *args, **kwargs)

    view.__name__, view.__doc__ = original.__name__, original.__doc__
    return view


def _install(edits: Edits) -> None:
    for name in ("view", "view_as"):
        edits.set_attribute(torch.Tensor, name, _contained(getattr(torch.Tensor, name)))


_patch = Shared(_install)
