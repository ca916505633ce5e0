"""Notices when other work on the host, or a change in its speed, makes the trials' timings unreliable."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import psutil

from hyperacc.hardware import limits

#: The host is busy if others take this many CPUs, and less than this share of ours is left idle.
_OTHERS_CPUS, _IDLE_SHARE = 0.3, 0.2
#: Over a shorter time, the kernel's counts are too coarse.
_LEAST_SECONDS = 2.0
#: Stock's slowest trial over its fastest, and the noise, beyond which a warning is due.
_DRIFT, _NOISE = 1.5, 0.1


class _Reading(NamedTuple):
    """Seconds: by the clock, that our CPUs were idle, that they worked or were taken away, and our own."""

    wall: float
    idle: float
    busy: float
    own: float


def _read() -> _Reading:
    allowed = limits.allowed_cpus()
    cpus = [times._asdict() for cpu, times in enumerate(psutil.cpu_times(percpu=True)) if cpu in allowed]
    idle, busy = (
        sum(times.get(state, 0.0) for times in cpus for state in states)
        for states in (("idle", "iowait"), ("user", "nice", "system", "steal"))
    )
    return _Reading(time.monotonic(), idle, busy, limits.cpu_seconds())


class HostLoad:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        #: The most CPUs that others have taken while none was spare.
        self._others = 0.0
        self._stock_steps: list[float] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around trials that are running. Their processes must be alive at the end, to count as ours."""
        before = _read()
        yield
        wall, idle, busy, own = (now - then for now, then in zip(_read(), before, strict=True))
        others = (busy - own) / wall
        if wall >= _LEAST_SECONDS and others >= _OTHERS_CPUS and idle < _IDLE_SHARE * (idle + busy):
            if not self._others:
                self._say("warning: the host is busy with other work, which distorts the timings")
            self._others = max(self._others, others)

    def stock_took(self, step_seconds: float) -> None:
        self._stock_steps.append(step_seconds)

    def warnings(self, noise: float) -> list[str]:
        found = []
        if self._others:
            cpus = len(limits.allowed_cpus())
            found.append(f"the host was busy: other work took up to {self._others:.1f} of its {cpus} CPUs")
        fastest, slowest = min(self._stock_steps, default=0.0), max(self._stock_steps, default=0.0)
        if slowest > _DRIFT * fastest:
            found.append(f"stock's own step varied from {1000 * fastest:.1f} to {1000 * slowest:.1f} ms")
        if noise > _NOISE:
            found.append(f"differences under {noise:.0%} are noise")
        advice = "Measure again on an idle host."
        return (
            [f"Warning: the timings are unreliable, because {', and '.join(found)}. {advice}"]
            if found
            else []
        )
