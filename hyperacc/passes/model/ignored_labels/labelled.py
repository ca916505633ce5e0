"""Finds the rows that have a label. On an accelerator, that makes the host wait for their number."""

from __future__ import annotations

import torch
from torch import Tensor

from hyperacc.hardware.devices import Device
from hyperacc.passes.model.ignored_labels.losses import Labelled

#: A larger share of labelled rows does not repay a wait for the device.
_WORTH_WAITING = 0.9
_LONGEST_PAUSE = 256


def _exactly(has_label: Tensor) -> Tensor | None:
    rows = has_label.nonzero().flatten()
    return rows if len(rows) < len(has_label) else None


def _all(has_label: Tensor) -> None:
    return None


class LabelledRows:
    """Where waiting keeps gaining nothing, it is tried at ever longer intervals."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._misses = self._pause = 0

    def finder(self, x: Tensor) -> Labelled:
        """For the losses of the output layer that is being called on x. Only the first of them may wait."""
        if x.is_meta:
            return _all
        if self._device.is_host:
            return _exactly
        self._pause = max(0, self._pause - 1)
        # Under deterministic algorithms, a step must compute alike whether or not the job was resumed.
        if self._pause and not torch.are_deterministic_algorithms_enabled():
            return _all
        finders: list[Labelled] = [self._by_waiting]
        return lambda has_label: (finders.pop() if finders else _all)(has_label)

    def _by_waiting(self, has_label: Tensor) -> Tensor | None:
        rows = _exactly(has_label)
        has_gained = rows is not None and len(rows) < _WORTH_WAITING * len(has_label)
        self._misses = 0 if has_gained else self._misses + 1
        self._pause = min(4 ** (self._misses - 1), _LONGEST_PAUSE) if self._misses else 0
        return rows
