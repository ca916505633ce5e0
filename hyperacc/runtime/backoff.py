"""Spaces out the attempts at something that has stopped paying."""

import torch

_FACTOR, _LONGEST_INTERVAL = 4, 256


class BackOff:
    """Each attempt in a row that does not pay lengthens the interval to the next one: 1, 4, 16, 64, 256."""

    def __init__(self) -> None:
        self._interval = self._wait = 0

    def is_due(self) -> bool:
        """Whether to make an attempt at this occasion. Ask once for each occasion."""
        self._wait = max(0, self._wait - 1)
        # Under deterministic algorithms a step must compute alike whether or not the job was resumed, so
        # nothing may depend on how earlier attempts went.
        return self._wait == 0 or torch.are_deterministic_algorithms_enabled()

    def record(self, has_paid: bool) -> None:
        self._interval = 0 if has_paid else min(_FACTOR * self._interval or 1, _LONGEST_INTERVAL)
        self._wait = self._interval
