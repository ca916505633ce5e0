"""Decides, once for each kind of call, whether an operator's calls take its route or torch's kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperacc.compat.torch import dispatcher
from hyperacc.errors import summary
from hyperacc.guard import probe, timing
from hyperacc.guard.policy import Policy
from hyperacc.guard.route import Route
from hyperacc.hardware.devices import CPU

_CPU = torch.device("cpu")
#: A route must take no more than this share of torch's time.
_MAX_TIME_RATIO = 0.95
#: With lengths that vary, there is no end to the exact sizes.
_MOST_SIGNATURES = 1024
_UNKNOWN = object()


def _signature(args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
    """All that a decision may depend on. It is much quicker to make than a problem."""
    parts: list[Any] = [torch.are_deterministic_algorithms_enabled(), *kwargs]
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            is_dense = value.is_cpu and value.layout is torch.strided and not value.is_nested
            value = (value.shape, value.stride(), value.dtype) if is_dense else Tensor
        elif type(value) is list:
            value = tuple(value)
        elif type(value) is torch.Generator:
            value = value.device
        parts.append(value)
    return tuple(parts)


class _Disagrees(Exception):
    pass


class Router:
    """A verdict rests on a bounded sample, comes before the first result, and never changes."""

    def __init__(self, route: Route[Any], policy: Policy) -> None:
        self.route, self._policy = route, policy
        self.has_served = False
        #: For each signature, its problem if the route serves it.
        self._by_signature: dict[Hashable, Any] = {}
        self._by_representative: dict[Hashable, bool] = {}

    def __call__(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if probe.is_running():
            return stock(*args, **kwargs)
        signature = _signature(args, kwargs)
        if (problem := self._by_signature.get(signature, _UNKNOWN)) is _UNKNOWN:
            problem = self._admitted(self.route.describe(*args, **kwargs))
            if len(self._by_signature) >= _MOST_SIGNATURES:
                self._by_signature.clear()
            self._by_signature[signature] = problem
        if problem is None:
            return stock(*args, **kwargs)
        compares = self._policy.shift_compare and not self.route.is_exact
        expected = stock(*self._unshared(args), **kwargs) if compares else None
        result = self.route.run(problem, *args, **kwargs)
        if result is None:
            return stock(*args, **kwargs)
        self.has_served = True
        self._policy.outcome.calls += 1
        if compares:
            pairs = zip(probe.as_tuple(expected), probe.as_tuple(result), strict=True)
            self._policy.compared([probe.difference(want, got) for want, got in pairs if got is not None])
        return result

    def _admitted(self, problem: Any) -> Any:
        deterministic = torch.are_deterministic_algorithms_enabled()
        return problem if problem is not None and self._decide(problem, deterministic) else None

    def _decide(self, problem: Any, deterministic: bool) -> bool:
        route, outcome = self.route, self._policy.outcome
        must_win = not route.is_exact and (self._policy.auto or route.may_lose_badly(problem))
        if self._policy.auto and (reason := route.not_worth_trying(problem)):
            if outcome.backend is None:
                outcome.default_reason = reason
            return False
        if must_win and deterministic:
            outcome.note("chosen without timing, because deterministic algorithms are on")
            if not route.usually_wins(problem):
                return False
        key = route.representative(problem), must_win and not deterministic
        with probe.exclusively():
            if key not in self._by_representative:
                self._by_representative[key] = route.is_exact or self._proves_itself(*key)
        if self._by_representative[key]:
            outcome.backend = CPU
            outcome.default_reason = "in torch's dispatcher"
        return self._by_representative[key]

    def _proves_itself(self, problem: Any, timed: bool) -> bool:
        name = self.route.operator
        try:
            if not timed:
                return self._try(problem, timed)
            measure = functools.partial(self._try, problem, timed)
            if not (is_faster := timing.is_faster(self._policy, (name, problem), _CPU, measure)):
                self._policy.too_slow()
            return is_faster
        except _Disagrees as disagreement:
            self._policy.fault(f"kept torch's {name}: {disagreement}")
        except Exception as error:
            self._policy.fault(f"kept torch's {name}: trying the route raised {summary(error)}")
        return False

    def _try(self, problem: Any, timed: bool) -> bool:
        with probe.running():
            args, stock = self.route.sample(problem), dispatcher.operator(self.route.operator)
            theirs, ours = self._unshared(args), self._unshared(args)
            keywords = self.route.sample_keywords(problem)
            problem = self.route.describe(*args, **keywords)
            original = functools.partial(stock, *theirs, **keywords)
            replacement = functools.partial(self.route.run, problem, *ours, **keywords)
            self._compare(self._effects(original(), theirs), self._effects(replacement(), ours))
            return not timed or timing.time_share(original, replacement, _CPU) <= _MAX_TIME_RATIO

    def _compare(self, expected: list[Any], actual: list[Any]) -> None:
        # torch's kernels may also return gradients that nobody asked for.
        expected = [None if got is None else want for want, got in zip(expected, actual, strict=True)]
        if found := probe.disagreement(expected, actual, probe.tolerance(*actual)):
            raise _Disagrees(found)

    def _unshared(self, args: Sequence[Any]) -> list[Any]:
        return [
            a.clone() if i in self.route.mutates and isinstance(a, Tensor) else a for i, a in enumerate(args)
        ]

    def _effects(self, result: Any, args: Sequence[Any]) -> list[Any]:
        return [*probe.as_tuple(result), *(args[i] for i in self.route.mutates)]
