"""Answers `Tensor.to(device)` while a framework moves a batch. Its code and its users' hooks run as ever.

The next batch is copied while this one runs, if a loader's workers have it ready. It stays in their queue,
so no sampler advances early.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperacc.compat.torch import dataloader, modes
from hyperacc.compat.torch.tensors import version_counter
from hyperacc.forward_context import needs_original_ops
from hyperacc.hardware import devices
from hyperacc.outcomes import Outcome
from hyperacc.runtime.edits import Edits


class _Early(NamedTuple):
    original: Tensor
    version: int
    finish: devices.Upload


def _is_sendable(value: object) -> bool:
    if type(value) is not Tensor or value.requires_grad or value.is_nested:
        return False
    return value.is_cpu and value.layout is torch.strided


def _tensors_in(batch: object, depth: int = 4) -> Iterator[Any]:
    if _is_sendable(batch):
        yield batch
    elif depth and isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _tensors_in(part, depth - 1)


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
        tensors = [t for t in _tensors_in(self._upcoming()) if not any(id(t) in sent for sent in self._early)]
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
        if function is not Tensor.to or len(args) != 2 or kwargs.keys() - {"non_blocking"}:
            return function(*args, **kwargs)
        original, target = args
        if not (_is_sendable(original) and isinstance(target, str | torch.device) and self._is_ours(target)):
            return function(*args, **kwargs)
        found = [sent.pop(id(original)) for sent in self._early if id(original) in sent]
        if found and found[0].version == version_counter(original):
            finish = found[0].finish
            self._outcome.count("copied_early")
        else:
            finish = self._device.upload(original)
        self._has_sent = True
        return finish(not kwargs.get("non_blocking"))

    def _is_ours(self, target: str | torch.device) -> bool:
        target = torch.device(target)
        return target.type == self._device.kind and target.index in (None, self._device.index)
