"""Finds the rows that have a label. On an accelerator, that makes the host wait for their number."""

from __future__ import annotations

from torch import Tensor

from hyperacc.hardware.devices import Device
from hyperacc.passes.model.ignored_labels.losses import Labelled
from hyperacc.runtime.backoff import BackOff

#: A larger share of labelled rows does not repay a wait for the device.
_WORTH_WAITING = 0.9


def _exactly(has_label: Tensor) -> Tensor | None:
    rows = has_label.nonzero().flatten()
    return rows if len(rows) < len(has_label) else None


def _all(has_label: Tensor) -> None:
    return None


class LabelledRows:
    """Where waiting keeps gaining nothing, it is tried at ever longer intervals."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._back_off = BackOff()

    def finder(self, x: Tensor) -> Labelled:
        """For the losses of the output layer that is being called on x. Only the first of them may wait."""
        if x.is_meta:
            return _all
        if self._device.is_host:
            return _exactly
        if not self._back_off.is_due():
            return _all
        finders: list[Labelled] = [self._by_waiting]
        return lambda has_label: (finders.pop() if finders else _all)(has_label)

    def _by_waiting(self, has_label: Tensor) -> Tensor | None:
        rows = _exactly(has_label)
        self._back_off.record(has_paid=rows is not None and len(rows) < _WORTH_WAITING * len(has_label))
        return rows
