"""Times batches that skip rows against those that do not. Where Python is the limit, skipping only costs."""

import statistics
from collections.abc import Callable

from hyperacc.guard import Policy, timing

#: Batches that skip before any is timed, and timed batches of each kind. A median of five outlasts compiling.
_WARM_UP, _SAMPLES = 8, 5
#: Only forward is timed, in which the Python weighs more than in the whole step.
_MAX_TIME_RATIO = 1.1
#: On the host, saving this many multiplications in each layer always pays.
_CLEAR_SAVING = 1 << 22


class Pace:
    """The verdict is remembered under `key`, which stands for the model, so that a seeded run repeats."""

    def __init__(self, policy: Policy, key: object) -> None:
        self._policy, self._key, self._device = policy, key, policy.device
        self._batches = 0
        #: By whether the batch skipped rows: its seconds, and its slots.
        self._samples: dict[bool, list[tuple[Callable[[], float], int]]] = {True: [], False: []}
        #: Whether skipping pays, once that is known.
        self.verdict: bool | None = None

    @property
    def is_timing(self) -> bool:
        return self.verdict is None and self._batches >= _WARM_UP

    def allows(self) -> bool:
        """Call it once for each batch that could skip rows."""
        if self.verdict is None and min(map(len, self._samples.values())) >= _SAMPLES:
            key = self._key, self._samples[True][0][1].bit_length()
            self.verdict = timing.is_faster(self._policy, key, self._device.device, self._pays)
            self._samples.clear()
        self._batches += 1
        if self.verdict is None:
            return self._batches <= _WARM_UP or self._batches % 2 == 0
        return self.verdict

    def _pays(self) -> bool:
        return self._median(True) <= _MAX_TIME_RATIO * self._median(False)

    def _median(self, skipped: bool) -> float:
        return statistics.median(seconds() / slots for seconds, slots in self._samples[skipped])

    def record(self, skipped: bool, seconds: Callable[[], float], slots: int) -> None:
        if self.verdict is None:
            self._samples[skipped].append((seconds, slots))

    def layer_saves(self, multiplications: int) -> None:
        if self.verdict is None and self._device.is_host and multiplications >= _CLEAR_SAVING:
            self.verdict = True
