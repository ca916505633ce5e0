"""Keeps an override in torch's dispatcher only while it pays.

It costs every caller in the process a few microseconds. So on auto, one that has served no call is taken out
when a step ends, and looks again at ever longer intervals, in case the job's sizes have changed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch

from hyperacc.compat.torch import dispatcher


class Server(Protocol):
    has_served: bool

    def __call__(self, stock: Callable[..., object], /, *args: Any, **kwargs: Any) -> object: ...


#: For each operator, the servers that want it, and how to take it out. The newest server gets the calls.
_servers: dict[str, list[Server]] = {}
_removers: dict[str, Callable[[], None]] = {}


class Override:
    def __init__(self, operator: str, server: Server, *, below_autograd: bool) -> None:
        self._operator, self._server, self._below_autograd = operator, server, below_autograd
        self._steps = 0

    def install(self) -> None:
        servers = _servers.setdefault(self._operator, [])
        if self._server in servers:
            return
        servers.append(self._server)
        if self._operator not in _removers:
            override = (
                dispatcher.override_below_autograd if self._below_autograd else dispatcher.override_composite
            )

            def serve(stock: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
                newest = servers[-1:]  # another thread may be taking the last one out
                return newest[0](stock, *args, **kwargs) if newest else stock(*args, **kwargs)

            _removers[self._operator] = override(self._operator, serve)

    def remove(self) -> None:
        servers = _servers.get(self._operator, [])
        if self._server in servers:
            servers.remove(self._server)
        if not servers and (remove := _removers.pop(self._operator, None)):
            remove()

    def after_step(self) -> None:
        # Under deterministic algorithms, a step must compute alike whether or not the job was resumed.
        if self._server.has_served or torch.are_deterministic_algorithms_enabled():
            return self.install()
        if not dispatcher.HANDS_OUT_KERNELS:  # then taking one out is unsafe while other threads compute
            return None
        self._steps += 1
        looks_again = self._steps > 1 and self._steps.bit_count() == 1  # after steps 2, 4, 8 ...
        return self.install() if looks_again else self.remove()
