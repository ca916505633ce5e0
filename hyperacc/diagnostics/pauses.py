"""Adds up the time in validation and in checkpoints, which belongs to no step."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from hyperacc.outcomes import CHECKPOINT, VALIDATION


class Pauses:
    """A framework announces its pauses. In other loops, validation is a pass over a loader.

    Batches that are fetched without gradients or in eval mode begin a *candidate* for such a pass. It is
    validation if the loop goes on to another loader or to this one's end, and training if a backward pass or
    an optimizer's step comes first.
    """

    def __init__(self) -> None:
        self._seconds = {VALIDATION: 0.0, CHECKPOINT: 0.0}
        #: The kind of pause that has been announced, and when.
        self.announced: str | None = None
        self._announced_at = 0.0
        #: The candidate's iterator, and the times of its first and its latest fetch.
        self._candidate: Callable[[], object] | None = None
        self._first = self._latest = 0.0
        #: The iterator of the latest candidate that turned out to be training.
        self._trains_on: Callable[[], object] = lambda: None

    @property
    def has_candidate(self) -> bool:
        return self._candidate is not None

    def seconds(self) -> dict[str, float]:
        so_far = self._latest - self._first if self._candidate else 0.0
        return self._seconds | {VALIDATION: self._seconds[VALIDATION] + so_far}

    def announce(self, kind: str | None, now: float) -> None:
        """None ends the pause."""
        if self.announced:
            self._seconds[self.announced] += now - self._announced_at
        self.announced, self._announced_at = kind, now

    def is_candidate(self, iterator: object) -> bool:
        return self._candidate is not None and self._candidate() is iterator

    def suspect(self, iterator: object, now: float) -> bool:
        """Begins or continues a candidate. False if the job is known to train on this iterator."""
        if self._trains_on() is iterator:
            return False
        if self._candidate is None:
            self._candidate, self._first = weakref.ref(iterator), now
        self._latest = now
        return True

    def confirm(self, now: float) -> None:
        """The candidate was validation, and has ended."""
        if self._candidate:
            self._seconds[VALIDATION] += now - self._first
            self._candidate = None

    def loader_ended(self) -> None:
        """With persistent workers, the same iterator serves the next pass, which may be validation."""
        self._trains_on = lambda: None

    def reject(self) -> None:
        """The candidate was training."""
        if self._candidate:
            self._trains_on, self._candidate = self._candidate, None
