"""How much memory may be taken: half of what stock's step would leave free."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

from hyperacc.hardware.devices import Device
from hyperacc.hardware.limits import Gauge

#: On the host, tracing a block takes memory too.
_FOR_TRACING = 64 << 20


class _Size(NamedTuple):
    """Of a block's input. Attention's memory grows with its values times their length."""

    values: int
    pairs: int


class _Peak:
    """Stock's peak by one gauge, such as the resident set or the address space."""

    def __init__(self, gauge: Gauge, outside: int) -> None:
        """`outside` is what the gauge counts besides tensors, such as libraries."""
        self._seen, self._live, self._outside = gauge.peak, gauge.live, outside
        self._stock, self._capacity = gauge.peak, gauge.used + gauge.free

    def update(self, gauge: Gauge, held: int, most_held: int, growth: float) -> None:
        """The other arguments tell of the time since the last reading."""
        live = max(self._live, gauge.live - held)
        # Tensors that have come to stay, such as another model's, add to the peak.
        added = live - self._live
        if gauge.peak > self._seen:
            measured = gauge.peak - most_held
        else:  # kept activations may have set the mark, and a larger batch then passes below it
            measured = min(gauge.peak, int(self._needed(growth)))
        self._stock = max(self._stock + added, measured)
        self._seen, self._live, self._capacity = gauge.peak, live, gauge.used + gauge.free

    def _needed(self, growth: float) -> float:
        return self._stock + (growth - 1) * max(0, self._stock - self._live - self._outside)

    def spare(self, growth: float) -> float:
        return self._capacity - self._needed(growth)


class Room:
    """It thinks in rounds. A round lasts from a forward pass to the next one that follows a backward pass."""

    def __init__(self, device: Device, budget: float) -> None:
        self._device, self._budget = device, budget
        self._peaks: list[_Peak] = []
        self._outside = [gauge.used - gauge.live for gauge in device.memory_gauges()]
        self._highest = 0
        #: The largest input of each kind of block: in the rounds that have ended, and in all.
        self._known: dict[Hashable, _Size] = {}
        self._largest: dict[Hashable, _Size] = {}
        #: The most values that the checkpoints of an earlier round took in, and those of this one.
        self._known_total = self._total = 0
        #: How many times the memory of the largest earlier round the present one may need.
        self._growth = 1.0
        self._most_held = 0
        #: The bytes that may be kept now.
        self.allowance = 0.0

    def close_round(self, held: int) -> None:
        """`held` are the bytes that are kept now."""
        self._read(held)
        self._known, self._known_total = dict(self._largest), max(self._known_total, self._total)
        self._total, self._growth = 0, 1.0
        self._update()

    def _read(self, held: int) -> None:
        first, *others = self._device.memory_gauges()
        gauges = [first._replace(peak=max(first.peak, self._highest)), *others]
        if len(gauges) != len(self._peaks):  # a job may set a limit on itself at any time
            self._peaks = [
                _Peak(gauge, outside) for gauge, outside in zip(gauges, [*self._outside, 0, 0], strict=False)
            ]
        for peak, gauge in zip(self._peaks, gauges, strict=True):
            peak.update(gauge, held, self._most_held, self._growth)
        self._most_held = held

    @property
    def has_measured(self) -> bool:
        return bool(self._peaks)

    def note_peak(self) -> None:
        """Many jobs reset their accelerator's own record of it in every step."""
        if not self._device.is_host:
            self._highest = max(self._highest, self._device.peak_bytes())

    def meet(self, kind: Hashable, shape: tuple[int, ...], adds_up: bool) -> None:
        """A block is about to run on an input of this shape. With `adds_up`, that stays until backward."""
        values = math.prod(shape)
        size = _Size(values, values * max(shape[:-1], default=1))
        self._largest[kind] = _Size(*map(max, size, self._largest.get(kind, size)))
        self._total += values * adds_up
        if (known := self._known.get(kind)) is None:
            return self.measure_again()
        growth = max((values / known.values) ** 2, size.pairs / known.pairs, self._total / self._known_total)
        if growth > self._growth:
            self._growth = growth
            self._update()

    def measure_again(self) -> None:
        """Something runs whose memory is not known, so the rest of the round keeps nothing."""
        self._growth, self.allowance = 1e9, 0.0

    def now_holds(self, held: int) -> None:
        self._most_held = max(self._most_held, held)

    def _update(self) -> None:
        spare = min((peak.spare(self._growth) for peak in self._peaks), default=0.0)
        self.allowance = max(0.0, min(self._budget, (spare - self._device.is_host * _FOR_TRACING) / 2))
