"""Keeps an override in torch's dispatcher only while it pays.

It costs every caller in the process a few microseconds. So on auto, one that has served no call is put in
only for single steps at ever longer intervals, in case the job's sizes have changed. One that serves few of
the calls in `generate` is taken out until that returns.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, Protocol

from hyperacc.compat.torch import dispatcher, modes
from hyperacc.forward_context import context
from hyperacc.options.table import RANKS
from hyperacc.runtime.backoff import BackOff


class Server(Protocol):
    def end_step(self) -> bool:
        """Returns whether it is worth its place in the dispatcher."""

    def __call__(self, stock: Callable[..., object], /, *args: Any, **kwargs: Any) -> object: ...


#: An operator, and for a composite one the backend on which it is overridden.
_Slot = tuple[str, str | None]
#: An override pauses once it has passed on this many more of `generate`'s calls than it has served.
_MOST_MISSES = 16


class _Chain:
    """The servers that want one operator. Each feature's newest gets the calls, the latest feature first."""

    def __init__(self, operator: str, composite_on: str | None) -> None:
        self.overrides: list[Override] = []
        #: Innermost first. It is replaced whole, because another thread may be reading it.
        self._servers: list[Server] = []
        self._slot = operator, composite_on
        self._remove: Callable[[], None] | None = None
        #: The threads that have called it. Pausing it would change the others' route in mid-step.
        self._threads: set[int] = set()
        #: Within `generate`, the calls passed on less those served. None where it may not pause.
        self.misses: int | None = None
        self.register()

    def register(self) -> None:
        operator, composite_on = self._slot
        if self._remove is None and composite_on:
            self._remove = dispatcher.override_composite(operator, self._serve, composite_on)
        elif self._remove is None:
            self._remove = dispatcher.override_below_autograd(operator, self._serve)

    def remove(self) -> None:
        remove, self._remove = self._remove, None
        if remove:
            remove()

    def link(self) -> None:
        newest = {RANKS[override.feature]: override.server for override in self.overrides}
        self._servers = [newest[rank] for rank in sorted(newest)]

    def _serve(self, stock: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        if not context.in_probe:
            self._threads.add(threading.get_ident())
            if self.misses is not None:
                stock = self._counting(stock)
        for server in self._servers:
            stock = functools.partial(server, stock)
        return stock(*args, **kwargs)

    def _counting(self, stock: Callable[..., object]) -> Callable[..., object]:
        """Counts the call as served. The result, torch's kernel, corrects that if the call reaches it."""
        if modes.may_lead_to_backward() or self._threads != _generating:
            self.misses = None  # a recomputation may follow, which must take the same route
            return stock
        before = self.misses or 0
        self.misses = max(0, before - 1)

        def missed(*args: Any, **kwargs: Any) -> object:
            self.misses = before + 1
            if self.misses >= _MOST_MISSES:
                self.remove()
            return stock(*args, **kwargs)

        return missed


_chains: dict[_Slot, _Chain] = {}
#: The thread that is in `generate`, if any.
_generating: set[int] = set()


def pausing_idle_ones(generate: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    """Call it, and meanwhile take out the overrides that pass most of its calls on."""
    if not dispatcher.HANDS_OUT_KERNELS or _generating:  # an outer call's, as a rule
        return generate(*args, **kwargs)
    try:
        _generating.add(threading.get_ident())
        for chain in list(_chains.values()):
            chain.misses = 0
        return generate(*args, **kwargs)
    finally:
        _generating.clear()
        for chain in list(_chains.values()):
            chain.misses = None
            chain.register()


class Override:
    """Below autograd on CPU, or with `composite_on` above it, for the backend with that dispatch key."""

    def __init__(self, feature: str, operator: str, server: Server, composite_on: str | None = None) -> None:
        self.feature, self.server, self._slot = feature, server, (operator, composite_on)
        self._back_off, self._is_looking = BackOff(), True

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
        if self._is_looking:
            self._back_off.record(has_paid=self.server.end_step())
        self._is_looking = self._back_off.is_due()
        if self._is_looking:
            self.install()
        elif dispatcher.HANDS_OUT_KERNELS:  # otherwise taking it out is unsafe while other threads compute
            self.remove()
