"""Finds the rows that have a label, on an accelerator without a second synchronisation in the batch."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from hyperacc.passes.base import Pass
from hyperacc.passes.model.ignored_labels.losses import Labelled
from hyperacc.passes.model.skipping.batch import Batch, thread
from hyperacc.passes.model.skipping.readback import Patience, take_back

#: A larger share of labelled rows does not repay a wait for the device.
_WORTH_WAITING = 0.9


def _exactly(has_label: Tensor) -> Tensor | None:
    rows = has_label.nonzero().flatten()
    return rows if len(rows) < len(has_label) else None


def _all(has_label: Tensor) -> None:
    return None


class LabelledRows:
    """Where the batch's labels are on the host already, their number bounds that of the loss's rows."""

    def __init__(self, work: Pass) -> None:
        self._work, self._patience = work, Patience()
        #: Whether that bound has always held. None until the first check has come back.
        self._bound_holds: bool | None = None

    def finder(self, x: Tensor) -> Labelled:
        """For the losses of the output layer that is being called on x."""
        if x.is_meta:
            return _all
        if self._work.device.is_host:
            return _exactly
        if (context := thread.context) is not None:
            batch = context.batch
            # Under deterministic algorithms, a step must compute alike whether or not the job was resumed.
            may_learn = self._bound_holds is not False and not torch.are_deterministic_algorithms_enabled()
            if may_learn and (labels := batch.labels()):
                bound = max(int((grid.values >= 0).sum()) for grid in labels.values())
                return functools.partial(self._at_most, bound, batch)
            if batch.has_read or batch.has_collected or batch.readback.has_pending:
                return _all
        finders: list[Labelled] = [self._by_waiting] if self._patience.may_wait() else []
        return lambda has_label: (finders.pop() if finders else _all)(has_label)

    def _by_waiting(self, has_label: Tensor) -> Tensor | None:
        rows = _exactly(has_label)
        self._patience.waited(rows is not None and len(rows) < _WORTH_WAITING * len(has_label))
        return rows

    def _at_most(self, bound: int, batch: Batch, has_label: Tensor) -> Tensor | None:
        batch.has_gained |= bound < _WORTH_WAITING * len(has_label)
        readback, step = batch.readback, batch.step
        if bound >= len(has_label):
            return None
        is_trusted = self._bound_holds

        def receive(holds: Tensor) -> None:
            self._bound_holds = bool(holds) and self._bound_holds is not False
            if is_trusted and not holds:
                take_back(self._work, step, "the loss had more labels than the model was given")

        readback.later(has_label.sum() <= bound, receive)
        return (~has_label).byte().argsort(stable=True)[:bound] if is_trusted else None
