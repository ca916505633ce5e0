"""Keeps an override in torch's dispatcher only while it pays.

It costs every caller in the process a few microseconds. So on auto, one that has served no call is taken out
when a step ends, and looks again at ever longer intervals, in case the job's sizes have changed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch

from hyperacc.compat.torch import dispatcher
from hyperacc.options import FEATURES


class Server(Protocol):
    has_served: bool

    def __call__(self, stock: Callable[..., object], /, *args: Any, **kwargs: Any) -> object: ...


#: An operator, and for a composite one the backend on which it is overridden.
_Slot = tuple[str, str | None]
_RANKS = {feature.name: rank for rank, feature in enumerate(FEATURES)}


class _Chain:
    """The servers that want one operator. Each feature's newest gets the calls, the latest feature first."""

    def __init__(self, operator: str, composite_on: str | None) -> None:
        self.overrides: list[Override] = []
        #: Innermost first. It is replaced whole, because another thread may be reading it.
        self._servers: list[Server] = []
        if composite_on:
            self.remove = dispatcher.override_composite(operator, self._serve, composite_on)
        else:
            self.remove = dispatcher.override_below_autograd(operator, self._serve)

    def link(self) -> None:
        newest = {_RANKS[override.feature]: override.server for override in self.overrides}
        self._servers = [newest[rank] for rank in sorted(newest)]

    def _serve(self, stock: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        for server in self._servers:
            stock = functools.partial(server, stock)
        return stock(*args, **kwargs)


_chains: dict[_Slot, _Chain] = {}


class Override:
    """Below autograd on CPU, or with `composite_on` above it, for the backend with that dispatch key."""

    def __init__(self, feature: str, operator: str, server: Server, composite_on: str | None = None) -> None:
        self.feature, self.server, self._slot = feature, server, (operator, composite_on)
        self._steps = 0

    def install(self) -> None:
        chain = _chains.get(self._slot) or _chains.setdefault(self._slot, _Chain(*self._slot))
        if self not in chain.overrides:
            chain.overrides.append(self)
            chain.link()

    def remove(self) -> None:
        if (chain := _chains.get(self._slot)) and self in chain.overrides:
            chain.overrides.remove(self)
            chain.link()
            if not chain.overrides:
                _chains.pop(self._slot).remove()

    def after_step(self) -> None:
        # Under deterministic algorithms, a step must compute alike whether or not the job was resumed.
        if self.server.has_served or torch.are_deterministic_algorithms_enabled():
            return self.install()
        if not dispatcher.HANDS_OUT_KERNELS:  # then taking one out is unsafe while other threads compute
            return None
        self._steps += 1
        looks_again = self._steps > 1 and self._steps.bit_count() == 1  # after steps 2, 4, 8 ...
        return self.install() if looks_again else self.remove()
