"""Finds the rows that have a label, on an accelerator without a second synchronisation in the batch."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from hyperacc.passes.base import Pass
from hyperacc.passes.model.ignored_labels.losses import Labelled
from hyperacc.passes.model.skipping.batch import thread
from hyperacc.passes.model.skipping.readback import Readback, take_back


def _exactly(has_label: Tensor) -> Tensor | None:
    rows = has_label.nonzero().flatten()
    return rows if len(rows) < len(has_label) else None


def _all(has_label: Tensor) -> None:
    return None


class LabelledRows:
    """Where the batch's labels are on the host already, their number bounds that of the loss's rows."""

    def __init__(self, work: Pass) -> None:
        self._work = work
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
                return functools.partial(self._at_most, bound, batch.readback, batch.step)
            if batch.has_read or batch.readback.has_pending:
                return _all
            batch.has_read = True
        finders: list[Labelled] = [_exactly]
        return lambda has_label: (finders.pop() if finders else _all)(has_label)

    def _at_most(self, bound: int, readback: Readback, step: int, has_label: Tensor) -> Tensor | None:
        if bound >= len(has_label):
            return None
        is_trusted = self._bound_holds

        def receive(holds: Tensor) -> None:
            self._bound_holds = bool(holds) and self._bound_holds is not False
            if is_trusted and not holds:
                take_back(self._work, step, "the loss had more labels than the model was given")

        readback.later(has_label.sum() <= bound, receive)
        return (~has_label).byte().argsort(stable=True)[:bound] if is_trusted else None
