"""What the deferred tensors of one forward pass share."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from hyperacc.compat.torch.tensors import is_same_view, put_off_copy, version_counter
from hyperacc.forward_context import context
from hyperacc.outcomes import Outcome
from hyperacc.passes.model.deferred.snapshots import Keeper, Snapshot, copy_of, have_same_bytes
from hyperacc.passes.model.deferred.tensor import Deferred, Family
from hyperacc.runtime.backoff import BackOff
from hyperacc.runtime.weak import WeakIdDict, WeakIdSet

#: torch's files and ours.
_PLUMBING = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[3]}/"


class Unchanged:
    """Tells whether a tensor still has the values that it had. It holds a copy of them."""

    def __init__(self, x: Tensor, is_new: bool = False) -> None:
        """Nobody has the address of a new tensor yet, so on CPU its copy can be put off."""
        with torch.no_grad():
            shared = put_off_copy(x) if is_new and not x.is_inference() else None
            self.copy, self._version = copy_of(x) if shared is None else shared, version_counter(x)

    def holds_for(self, x: Tensor) -> bool:
        # Only values show every write. A device would have to be waited for, so there the version must do.
        if x.is_cpu or x.is_inference():
            return is_same_view(x, self.copy) or have_same_bytes(x, self.copy)
        return version_counter(x) == self._version


class Saving:
    """One feature's attempt to spare one forward pass some rows."""

    def __init__(self, outcome: Outcome, rows: str, deed: str, back_off: BackOff) -> None:
        """For the report, `rows` is their name and `deed` what the feature does once it acts."""
        self.outcome, self._rows, self._deed, self._back_off = outcome, rows, deed, back_off
        self.has_acted = self.has_failed = False

    def count(self, offered: int, skipped: int) -> None:
        """For one call of a block."""
        self.outcome.calls += not self.has_acted
        self.has_acted, self.outcome.default_reason = True, self._deed
        self.outcome.count_rows(offered, skipped)

    def filled(self, cause: str) -> None:
        if self.has_acted:
            self.outcome.count("fills")
            self.outcome.note(f"{self._rows} were computed, because {cause}")
            self.fail()

    def fail(self) -> None:
        if not self.has_failed:
            self.has_failed = True
            self._back_off.record(has_paid=False)

    def succeed(self) -> None:
        if self.has_acted and not self.has_failed:
            self._back_off.record(has_paid=True)


class Batch:
    def __init__(self, keeper: Keeper, on_fill: Callable[[], None] = lambda: None) -> None:
        self.keeper, self._on_fill = keeper, on_fill
        #: Those of `padding` and of `shared_prefix`, where these take part.
        self.padding: Saving | None = None
        self.sharing: Saving | None = None
        self.was_filled = False
        self.families: WeakIdSet[Family] = WeakIdSet()
        #: The tensors that all its blocks get, such as the mask, are copied once.
        self._arguments: WeakIdDict[Tensor, Unchanged] = WeakIdDict()

    def adopt(self, x: Tensor, unchanged: Unchanged) -> None:
        self._arguments[x] = unchanged

    def copy_of(self, x: Tensor) -> Tensor:
        """The same object for as long as the tensor keeps its values. Nobody may write to it."""
        known = self._arguments.get(x)
        if known is None or not known.holds_for(x):
            known = self._arguments[x] = Unchanged(x)
        return known.copy

    def snapshot(self, x: Tensor) -> Snapshot:
        """Will give the tensor as it is now."""
        if isinstance(x, Deferred) and (promised := x.family.snapshot(x)):
            return promised
        x = x.plain if isinstance(x, Deferred) else x
        # What a recomputation makes lives only while its backward pass runs.
        return (x if context.is_recomputing else self.copy_of(x)).detach

    def replayed(self, skipped: Sequence[tuple[Saving, int]] = (), cause: str | None = None) -> None:
        """A call has been repeated on all its rows."""
        for saving, count in skipped:
            saving.outcome.count_rows(0, -count)
        if not self.was_filled:
            self.was_filled, cause = True, cause or f"{_reader()} read them"
            for saving in filter(None, (self.padding, self.sharing)):
                saving.filled(cause)
            self._on_fill()

    def gradient_was_read(self) -> None:
        """That of a merged row's copies. Their padding has not been read, so that is still worth skipping."""
        if self.sharing and not self.was_filled:
            self.was_filled = True
            self.sharing.filled(f"{_reader()} read each copy's gradient")

    def is_deferred(self) -> bool:
        return not all(family.was_read for family in self.families)

    def compute_survivors(self, cause: str) -> None:
        for family in list(self.families):
            if not family.was_read:
                self.replayed(cause=cause)
                family.compute()

    def stop_reporting(self) -> None:
        self._on_fill = lambda: None
        for saving in filter(None, (self.padding, self.sharing)):
            saving.outcome = Outcome(saving.outcome.name)


def _reader() -> str:
    frames = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(_PLUMBING)]
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "a gradient"
