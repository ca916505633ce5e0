"""Keeps a replacement only while its original is what it was proved to be."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from hyperacc.guard import probe
from hyperacc.guard.policy import Policy
from hyperacc.guard.premises import Premises
from hyperacc.runtime.interception import Around

#: A module whose settings follow a schedule is examined in this many states, and is stock in the others.
_MOST_STATES = 8


class Proof:
    """Stands before one module's `forward`. `examine` gives an interceptor for the module as it is now."""

    def __init__(
        self, module: nn.Module, around: Around, examine: Callable[[nn.Module], Around | None], policy: Policy
    ) -> None:
        self._examine, self._policy = examine, policy
        #: The state that held last comes first.
        self._states: list[tuple[Premises, Around | None]] = [(Premises(module), around)]

    def __call__(
        self, proceed: Callable[..., object], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> object:
        around = None if probe.must_be_stock() else self._interceptor(module)
        return (
            proceed(module, *args, **kwargs) if around is None else around(proceed, module, *args, **kwargs)
        )

    def _interceptor(self, module: nn.Module) -> Around | None:
        states = self._states
        for index, (premises, around) in enumerate(states):
            if premises.hold(module):
                if index:
                    self._states = [states[index], *states[:index], *states[index + 1 :]]
                return around
        around = self._examine(module) if len(states) < _MOST_STATES else None
        if len(states) < _MOST_STATES:
            self._states = [(Premises(module), around), *states]
        if around is None:
            self._policy.outcome.waiting = False
            self._policy.outcome.note(
                f"{type(module).__name__} is hooked or was changed, so it runs as it is"
            )
        return around


class FunctionProof:
    """A function is proved at its first call. It runs as it is whenever it would read anything else."""

    def __init__(self, label: str, policy: Policy) -> None:
        self._label, self._policy = label, policy
        self._premises: Premises | None = None

    def holds(self, function: Callable[..., object]) -> bool:
        if probe.must_be_stock():
            return False
        if self._premises is None:
            self._premises = Premises(function)
        elif not self._premises.hold(function):
            self._policy.outcome.note(f"{self._label} was changed, so it runs as it is")
            return False
        return True
