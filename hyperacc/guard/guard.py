"""Decides, once for each kind of input, whether a replacement may run."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hyperacc.errors import summary
from hyperacc.guard import selftest, timing
from hyperacc.ops import probe
from hyperacc.ops.operator import REFERENCE, TRITON, autocast_dtype, is_plain
from hyperacc.ops.replacement import Rehearsal, Replacement
from hyperacc.outcomes import Outcome

_deciding = threading.RLock()


@dataclass(frozen=True)
class Policy:
    outcome: Outcome
    #: The feature is on auto, so that speed matters as well as correctness.
    auto: bool
    shift_compare: bool
    #: Records a fallback, or raises under `strict`.
    fault: Callable[[str], None]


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
        #: Whether compiled regions may use the replacement. None until it has been rehearsed.
        self.rehearsed: bool | None = None

    def __deepcopy__(self, memo: Any) -> Guard:
        return self  # parametrized modules copy their attributes themselves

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
        if probe.is_running():
            return False
        if not is_plain(tensors):
            self.leave_alone("inputs that are not plain tensors take the original path")
            return False
        x = tensors[0]
        signature = (x.device, autocast_dtype(x), self.replacement.form(*tensors))
        key = (signature, x.numel().bit_length())
        admitted = self._admitted.get(key)
        # A probe cannot run while the program captures a CUDA graph.
        if admitted is None and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            admitted = self._decide(key, owner, tensors)
        return bool(admitted)

    def __call__(self, owner: Any, *tensors: Any) -> Any:
        if not self.admits(owner, *tensors):
            return None
        result = self.replacement.fused(owner, *tensors)
        if result is None:
            return None
        self._policy.outcome.calls += 1
        if self._policy.shift_compare:
            self._compare(owner, tensors, result)
        return result

    def _decide(self, key: tuple[Hashable, int], owner: Any, tensors: Sequence[Any]) -> bool:
        with _deciding:
            if key not in self._admitted:
                self._admitted[key] = self._admits(key[0], owner, tensors)
                self._policy.outcome.waiting = False
            return self._admitted[key]

    def _admits(self, signature: Hashable, owner: Any, tensors: Sequence[Any]) -> bool:
        replacement, outcome, x = self.replacement, self._policy.outcome, tensors[0]
        backend = replacement.backend(*tensors)
        timed = self._policy.auto or replacement.is_always_timed(*tensors)
        where = f"{str(x.dtype).removeprefix('torch.')} on {x.device.type}"
        if backend is None or (backend == REFERENCE and self._policy.auto):
            outcome.note(f"no kernel for this input ({where})")
            return False
        if timed and torch.are_deterministic_algorithms_enabled():
            if replacement.slowest < 1:
                outcome.note("only timing can choose it, which deterministic algorithms rule out")
                return False
            timed = False
        if signature not in self._verified:
            problem = self._self_test(backend, x.device) or self._verify(owner, tensors)
            self._verified[signature] = problem is None
            if problem:
                self._policy.fault(f"kept the original {self._label} for {where}: {problem}")
        if not self._verified[signature] or (timed and not self._is_fast(owner, tensors)):
            return False
        outcome.backend = backend
        return True

    def _self_test(self, backend: str, device: torch.device) -> str | None:
        if backend == TRITON and self._policy.auto and device.type != "cpu":
            names = self.replacement.operator, *self.replacement.companions
            return next(filter(None, (selftest.problem(name, device) for name in names)), None)
        return None

    def _verify(self, owner: Any, tensors: Sequence[Any]) -> str | None:
        """None if both agree, otherwise how they differ. Empty if the original itself fails."""
        replacement = self.replacement
        with probe.aside(tensors[0].device):
            try:
                inputs = probe.leaves(replacement.excerpt(*tensors), replacement.constant)
                original, fused = replacement.check(owner, *inputs)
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

    def _is_fast(self, owner: Any, tensors: Sequence[Any]) -> bool:
        outcome = self._policy.outcome
        try:
            share = timing.time_share(self.replacement, owner, tensors)
        except Exception as error:  # out of memory, as a rule
            outcome.note(f"could not be timed at full size ({summary(error)})")
            return False
        if share > self.replacement.slowest:
            outcome.count("sizes_left_to_original")
            outcome.note("kept the original at sizes where the replacement measured no faster")
        return share <= self.replacement.slowest

    def _compare(self, owner: Any, tensors: Sequence[Any], result: Any) -> None:
        with probe.aside(tensors[0].device), torch.no_grad():
            expected = self.replacement.expected(owner, *tensors)
        if expected is not None:
            pairs = zip(probe.as_tuple(expected), probe.as_tuple(result), strict=True)
            with probe.aside():
                gaps = [probe.difference(want, got) for want, got in pairs if isinstance(want, Tensor)]
            details = self._policy.outcome.details
            details["max_difference"] = max(details.get("max_difference", 0.0), *gaps)
