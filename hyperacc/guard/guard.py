"""Decides, once for each kind of input, whether a replacement may run."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperacc.compat.torch import modes
from hyperacc.compat.torch.tensors import copy_on_write
from hyperacc.errors import summary
from hyperacc.guard import probe, selftest, timing
from hyperacc.guard.policy import Policy
from hyperacc.guard.replacement import Rehearsal, Replacement
from hyperacc.hardware.backends import autocast_dtype, is_plain
from hyperacc.hardware.devices import REFERENCE, TRITON

#: The most values that are timed at first. A GPU needs more before its launches stop counting.
_TIMED_ON_CPU, _TIMED_ON_DEVICE = 1 << 19, 1 << 23
#: A call's fixed cost weighs more on a sample than on the input, so a loss is tried again on a larger one.
_RETRY_FACTOR = 4


def _most_timed(x: Tensor) -> int:
    return _TIMED_ON_CPU if x.is_cpu else _TIMED_ON_DEVICE


def _is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _with_copies(tensors: Sequence[Any], positions: Collection[int]) -> list[Any]:
    return [copy_on_write(t) if i in positions and t is not None else t for i, t in enumerate(tensors)]


class Guard:
    """Calls the replacement and returns its result, or returns None where the original must run.

    A decision is made before the first result and never changes, so that activation checkpointing
    recomputes the same graph. Errors after that are the job's own (out of memory) and pass through.
    """

    def __init__(self, replacement: Replacement | None, policy: Policy, label: str) -> None:
        self.replacement: Any = replacement
        self._policy, self._label = policy, label
        self._variants: dict[Replacement, Guard] = {}
        self._verified: dict[Hashable, bool] = {}
        self._admitted: dict[Hashable, bool] = {}
        self._writable: dict[Hashable, Collection[int]] = {}
        #: Whether compiled regions may use the replacement. None until it has been rehearsed.
        self.rehearsed: bool | None = None

    def of(self, replacement: Replacement) -> Guard:
        if (guard := self._variants.get(replacement)) is None:
            guard = self._variants[replacement] = Guard(replacement, self._policy, self._label)
        return guard

    def leave_alone(self, reason: str) -> None:
        if not probe.is_running():
            self._policy.outcome.note(reason)
            self._policy.outcome.waiting = False

    def rehearse(self, rehearsal: Rehearsal, device: torch.device) -> None:
        if self.rehearsed is None:
            self.rehearsed = self.of(rehearsal.replacement).admits(
                rehearsal.owner, *rehearsal.tensors(device)
            )
            if self.rehearsed:
                self._policy.outcome.done = True
                self._policy.outcome.note(
                    "verified beforehand for compiled regions, whose calls are not counted"
                )

    def admits(self, owner: Any, *tensors: Any) -> bool:
        return self._signature_if_admitted(owner, tensors) is not None

    def _signature_if_admitted(self, owner: Any, tensors: Sequence[Any]) -> Hashable | None:
        if probe.must_be_stock():
            return None
        if not is_plain(tensors):
            self.leave_alone("inputs that are not plain tensors take the original path")
            return None
        x = tensors[0]
        signature = (x.device, autocast_dtype(x), self.replacement.cache_key(*tensors))
        key = (signature, min(x.numel(), _RETRY_FACTOR * _most_timed(x)).bit_length())
        admitted = self._admitted.get(key)
        # A probe cannot run while the program captures a CUDA graph.
        if admitted is None and not _is_capturing(x):
            admitted = self._decide(key, owner, tensors)
        return signature if admitted else None

    def __call__(self, owner: Any, *tensors: Any) -> Any:
        if (signature := self._signature_if_admitted(owner, tensors)) is None:
            return None
        result = self.replacement.fused(owner, *self._protected(signature, owner, tensors))
        if result is None:
            return None
        self._policy.outcome.calls += 1
        if self._policy.shift_compare:
            self._compare(owner, tensors, result)
        return result

    def _protected(self, signature: Hashable, owner: Any, tensors: Sequence[Any]) -> Sequence[Any]:
        """Copies each tensor that only the replacement keeps for backward, as the caller may write to it."""
        needs = tuple([t is not None and t.requires_grad for t in tensors])
        if not (torch.is_grad_enabled() and any(needs)):
            return tensors
        writable = self._writable.get((signature, needs))
        if writable is None and _is_capturing(tensors[0]):
            writable = range(len(tensors))
        elif writable is None:
            writable = self._writable[signature, needs] = self._find_writable(owner, tensors, needs)
        return _with_copies(tensors, writable)

    def _find_writable(self, owner: Any, tensors: Sequence[Any], needs: Sequence[bool]) -> Collection[int]:
        replacement = self.replacement
        if (declared := replacement.writable(*tensors)) is not None:
            return declared
        with probe.isolated():
            constant = [i for i, needed in enumerate(needs) if not needed]
            inputs = probe.leaves(replacement.sample(*tensors), constant)
            theirs: set[int] = set()
            with contextlib.suppress(Exception):  # then nothing is known to be safe
                theirs = probe.saved_inputs(lambda *t: replacement.original(owner, *t), inputs)
            return probe.saved_inputs(lambda *t: replacement.fused(owner, *t), inputs) - theirs

    def _decide(self, key: tuple[Hashable, int], owner: Any, tensors: Sequence[Any]) -> bool:
        with probe.exclusively():
            if key not in self._admitted:
                self._admitted[key] = self._admits(key, owner, tensors)
                self._policy.outcome.waiting = False
            return self._admitted[key]

    def _admits(self, key: tuple[Hashable, int], owner: Any, tensors: Sequence[Any]) -> bool:
        replacement, outcome, x = self.replacement, self._policy.outcome, tensors[0]
        backend = replacement.backend(*tensors)
        signature, timed = key[0], self._policy.auto and not torch.are_deterministic_algorithms_enabled()
        where = f"{str(x.dtype).removeprefix('torch.')} on {x.device.type}"
        if backend is None or (backend == REFERENCE and self._policy.auto):
            outcome.note(f"no kernel for this input ({where})")
            return False
        if signature not in self._verified:
            problem = self._self_test(backend, x.device) or self._verify(owner, tensors)
            self._verified[signature] = problem is None
            if problem:
                self._policy.fault(f"kept the original {self._label} for {where}: {problem}")
        if not self._verified[signature] or (timed and not self._is_fast(key, owner, tensors)):
            return False
        outcome.backend, outcome.default_reason = backend, self._label
        return True

    def _self_test(self, backend: str, device: torch.device) -> str | None:
        if backend == TRITON and self._policy.auto and device.type != "cpu":
            names = self.replacement.operator, *self.replacement.companions
            return next(
                filter(None, (selftest.problem(name, device, self._policy.cache) for name in names)), None
            )
        return None

    def _verify(self, owner: Any, tensors: Sequence[Any]) -> str | None:
        """None if both agree, otherwise how they differ. Empty if the original itself fails."""
        replacement = self.replacement
        with probe.isolated():
            try:
                inputs = probe.leaves(replacement.sample(*tensors), replacement.constant)
                inputs = probe.leaves(probe.varied(inputs, replacement.constant), replacement.constant)
                original, fused = replacement.comparison_pair(owner, *inputs)
                with modes.NoRandomDraws():
                    expected = probe.evaluate(original, inputs)
            except Exception as error:
                # Most likely the user's own error, which the original path is about to raise.
                self._policy.outcome.note(f"the original could not be probed ({summary(error)})")
                return ""
            try:
                actual = probe.evaluate(fused, inputs)
            except Exception as error:
                return f"the replacement raised {summary(error)}"
            if actual[0] is None:
                self._policy.outcome.note(f"no kernel for these shapes in {self._label}")
                return ""
            tolerance = max(probe.tolerance(*inputs, *expected), replacement.least_tolerance(*inputs))
            return probe.disagreement(expected, actual, tolerance)

    def _is_fast(self, key: tuple[Any, int], owner: Any, tensors: Sequence[Any]) -> bool:
        (device, *form), size = key
        described = type(self.replacement).__qualname__, self._label, form, size
        try:
            fast = timing.is_faster(self._policy, described, device, lambda: self._measure(owner, tensors))
        except Exception as error:  # out of memory, as a rule, and the replacement needs less
            self._policy.outcome.note(f"used without timing, which failed ({summary(error)})")
            return True
        if not fast:
            self._policy.too_slow()
        return fast

    def _measure(self, owner: Any, tensors: Sequence[Any]) -> bool:
        most = _most_timed(tensors[0])
        if self._keeps_up(most, owner, tensors):
            return True
        return tensors[0].numel() > most and self._keeps_up(_RETRY_FACTOR * most, owner, tensors)

    def _keeps_up(self, most: int, owner: Any, tensors: Sequence[Any]) -> bool:
        """Forward plus backward, on a part of the input with no more than `most` values."""
        replacement = self.replacement
        with probe.isolated():
            part = replacement.timing_sample(most, *tensors) if tensors[0].numel() > most else tensors
            inputs = probe.leaves(part, replacement.constant)
            needs = [t is not None and t.requires_grad for t in inputs]
            writable = self._find_writable(owner, tensors, needs)

            def fused(*given: Any) -> Any:
                # A view is copied as lazily as an activation, and a leaf is not.
                views = [t.view_as(t) if needs[i] and i in writable else t for i, t in enumerate(given)]
                return replacement.fused(owner, *_with_copies(views, writable))

            def work(function: Any) -> timing.Work:
                return lambda: probe.evaluate(function, inputs, lambda ys: [*map(torch.ones_like, ys)])

            original = work(lambda *given: replacement.original(owner, *given))
            return timing.time_share(original, work(fused), tensors[0].device) <= replacement.max_time_ratio

    def _compare(self, owner: Any, tensors: Sequence[Any], result: Any) -> None:
        with probe.isolated(), torch.no_grad():
            expected = self.replacement.expected(owner, *tensors)
        if expected is not None:
            pairs = zip(probe.as_tuple(expected), probe.as_tuple(result), strict=True)
            with probe.isolated():
                gaps = [probe.difference(want, got) for want, got in pairs if isinstance(want, Tensor)]
            self._policy.compared(gaps)
