"""All that is being kept on one device. It gives memory back when the job, or a neighbour, needs it."""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections.abc import Callable, Hashable
from time import monotonic
from typing import Any

from torch import nn

from hyperacc.compat.torch import module_calls
from hyperacc.compat.torch.modules import parameters_of
from hyperacc.hardware import heap
from hyperacc.hardware.devices import Device
from hyperacc.passes.model.keep_activations.kept import Kept
from hyperacc.passes.model.keep_activations.room import Room
from hyperacc.runtime.edits import Edits, Shared
from hyperacc.runtime.weak import WeakIdSet, popping_ref

#: No process is taken to fill memory faster, in bytes a second. That sets the time between two looks.
_FASTEST_GROWTH, _LEAST_SECONDS, _MOST_SECONDS = 8 << 30, 0.005, 0.5
#: Watching every module's calls costs time, so it begins once this share of the allowance is taken.
_LARGE_SHARE = 0.1
#: Seconds between two searches for a risk, which may have to ask NVML.
_RISK_SECONDS = 10


class Store:
    """Autograd owns what is kept, so this refers to it weakly."""

    def __init__(self, device: Device, budget: float, avoids_risks: bool, edits: Edits) -> None:
        self._device, self._edits, self.room = device, edits, Room(device, budget)
        #: Backward must not refill a run while another thread is still dropping it.
        self._lock = threading.RLock()
        #: By id, oldest first.
        self._entries: dict[int, tuple[weakref.ref[Kept], int]] = {}
        #: How many runs have been dropped for their memory.
        self.dropped = 0
        #: A checkpointed block has run, and no backward pass has followed yet.
        self.is_in_forward = False
        self._has_begun = self._watches_host = self._watches_modules = False
        #: The modules whose memory a round has measured.
        self.known: WeakIdSet[nn.Module] = WeakIdSet()
        #: Why auto keeps nothing at present.
        self.risk: str | None = None
        self._asks_at = 0.0 if avoids_risks else math.inf
        edits.on_undo(lambda: self._shrink_to(-1))

    @property
    def held(self) -> int:
        return sum([nbytes for _, nbytes in list(self._entries.values())])

    def block_begins(self, kind: Hashable, shape: tuple[int, ...], is_checkpointed: bool) -> None:
        if not self.is_in_forward:
            if self._has_begun:
                self.room.close_round(self.held)
            if monotonic() >= self._asks_at:
                self.risk, self._asks_at = self._find_risk(), monotonic() + _RISK_SECONDS
            self.is_in_forward = self._has_begun = True
        self.room.meet((kind, is_checkpointed), shape, is_checkpointed)
        self._shrink_to(self.room.allowance)

    def _find_risk(self) -> str | None:
        if self._device.is_shared():
            return "another process is computing on the device"
        # The heap's holes give their pages back, but keep their addresses.
        return "`ulimit` limits the address space" if len(self._device.memory_gauges()) > 1 else None

    def backward_runs(self) -> None:
        if self.is_in_forward:
            self.is_in_forward = False
            self.room.note_peak()

    def has_room_for(self, nbytes: float) -> bool:
        return not self.risk and self.held + nbytes < self.room.allowance

    def add(self, kept: Kept) -> int:
        """Drops it if it does not fit after all. Gives the bytes that are then held."""
        held = self.held
        if held + kept.nbytes > self.room.allowance:
            kept.drop()
            return held
        self._entries[id(kept)] = popping_ref(kept, self._entries), kept.nbytes
        held += kept.nbytes
        self.room.now_holds(held)
        if self._device.is_host and not self._watches_host:
            self._watch_host()
        if held >= _LARGE_SHARE * self.room.allowance and not self._watches_modules:
            self._watches_modules = True
            module_calls.intercept(self._edits, self._module_called)
        return held

    def claim(self, kept: Kept) -> bool:
        """Takes it out. False if it has been dropped."""
        with self._lock:
            return self._entries.pop(id(kept), None) is not None

    def _shrink_to(self, allowance: float) -> None:
        held = self.held
        for reference, nbytes in list(self._entries.values()) if held > allowance else ():
            with self._lock:
                if held > allowance and (kept := reference()) and self.claim(kept):
                    kept.drop()
                    held, self.dropped = held - nbytes, self.dropped + 1

    def _module_called(
        self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Another model gets all the memory for its first call, which is then measured."""
        if self._entries and module not in self.known and any(parameters_of(module)):
            self._shrink_to(0)
            self.room.measure_again()
        if self.is_in_forward or self._entries:
            self.known.add(module)
        return call(module, *args, **kwargs)

    def _watch_host(self) -> None:
        """Starts a thread that holds what is kept below what is still free, whoever has taken the rest."""
        self._watches_host, stopped = True, threading.Event()

        def watch() -> None:
            seconds = 0.0
            while not stopped.wait(seconds):
                try:
                    free = min(gauge.free for gauge in self._device.memory_gauges())
                except OSError:  # as when the process is out of file descriptors
                    free = 0
                if (held := self.held) > max(free, 0):
                    self._shrink_to((held + free) / 4)
                    self.room.measure_again()
                    if not heap.foreign_allocator():
                        heap.releaser()()
                seconds = min(max((free - held) / 2 / _FASTEST_GROWTH, _LEAST_SECONDS), _MOST_SECONDS)

        thread = threading.Thread(target=watch, name="hyperacc-keep-activations", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the job is at its limit of threads, so nobody could give memory back
            self._watches_host = False
            return self._shrink_to(0)
        self._edits.on_undo(thread.join)
        self._edits.on_undo(stopped.set)


_stores: dict[Hashable, Shared[Store]] = {}


def store_for(device: Device, budget: float, avoids_risks: bool, edits: Edits) -> Store:
    """The models on a device share one store, and so one half of its spare memory."""
    key = str(device), budget, avoids_risks
    if key not in _stores:
        _stores[key] = Shared(functools.partial(Store, device, budget, avoids_risks))
    return _stores[key].acquire(edits)
