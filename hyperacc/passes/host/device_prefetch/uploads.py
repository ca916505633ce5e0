"""Serves each copy to the device while a framework moves a batch. Its code and the user's hooks run as ever.

The next batch is copied while this one runs, if a loader's workers have it ready. It stays in their queue,
so no sampler advances early.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperacc.compat.torch import dataloader, modes
from hyperacc.compat.torch.tensors import version_counter
from hyperacc.forward_context import needs_original_ops
from hyperacc.hardware import devices
from hyperacc.outcomes import Outcome
from hyperacc.passes import host_copies
from hyperacc.runtime import nested
from hyperacc.runtime.edits import Edits

_MOVES = (Tensor.to, Tensor.type_as, torch.as_tensor)


class _Early(NamedTuple):
    original: Tensor
    version: int
    finish: devices.Upload


def _is_sendable(value: object) -> bool:
    if type(value) is not Tensor or value.requires_grad or value.is_nested:
        return False
    return value.is_cpu and value.layout is torch.strided


class Uploads(modes.OwnMode):
    def __init__(self, device: devices.Device, outcome: Outcome, edits: Edits) -> None:
        super().__init__()
        self._device, self._outcome = device.numbered(), outcome
        self._upcoming = dataloader.follow_ready_batches(edits.wrap)
        #: By the ids of their tensors. A framework may itself be one batch ahead of what it moves.
        self._early: collections.deque[dict[int, _Early]] = collections.deque(maxlen=2)
        self._has_sent, self._has_room = False, True
        edits.on_undo(self._early.clear)

    def run(self, transfer: Callable[[], Any], looks_ahead: bool) -> Any:
        if needs_original_ops() or self._device.is_capturing():
            return transfer()
        self._has_sent = False
        with self:
            batch = transfer()
        self._outcome.calls += self._has_sent
        if self._has_sent and looks_ahead and self._has_room:
            self._send_upcoming()
        return batch

    def _send_upcoming(self) -> None:
        sendable = filter(_is_sendable, nested.leaves(self._upcoming()))
        tensors = [t for t in sendable if not any(id(t) in sent for sent in self._early)]
        try:
            self._early.append(
                {id(t): _Early(t, version_counter(t), self._device.upload(t)) for t in tensors}
            )
        except RuntimeError as error:
            if not devices.is_out_of_memory(error):
                raise
            self._has_room = False
            self._outcome.note("the device has no room for a second batch")

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (args and _is_sendable(args[0]) and self._moves_to_us(function, args[1:], kwargs)):
            return function(*args, **kwargs)
        original, *settings = args
        found = [sent.pop(id(original)) for sent in self._early if id(original) in sent]
        if found and found[0].version == version_counter(original):
            finish = found[0].finish
            self._outcome.count("copied_early")
        else:
            finish = self._device.upload(original)
        self._has_sent = True
        # In every signature, `non_blocking` is the first of the flags.
        non_blocking = kwargs.get("non_blocking", next((s for s in settings if isinstance(s, bool)), False))
        # On the device's copy, the same call has only the dtype left to change, and checks its arguments.
        moved = function(finish(not non_blocking), *settings, **kwargs)
        # Within one device, `to` may keep strides that a copy from the host would not have.
        moved = moved.clone(memory_format=kwargs["memory_format"]) if "memory_format" in kwargs else moved
        host_copies.remember_upload(moved, original)
        return moved

    def _moves_to_us(self, function: Any, settings: Any, kwargs: Any) -> bool:
        kind = self._device.kind
        is_shorthand = function is getattr(Tensor, kind, None)  # such as `Tensor.cuda`
        if not (is_shorthand or function in _MOVES):
            return False
        named = [kwargs[name] for name in ("device", "tensor", "other") if kwargs.get(name) is not None]
        target: Any = next(iter([*named, *settings]), None)
        if isinstance(target, Tensor):
            target = target.device
        elif is_shorthand and target is None:
            target = kind
        if type(target) not in (str, int, torch.device):
            return False
        device = devices.adapter(torch.device(target))
        return device.kind == kind and device.numbered().index == self._device.index
