"""Decides, once for each kind of input, whether a replacement may run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Unpack

from hyperacc import forward_context
from hyperacc.compat.torch import modes
from hyperacc.compat.torch.tensors import copy_on_write
from hyperacc.errors import summary
from hyperacc.guard import probe, selftest, timing
from hyperacc.guard.policy import Policy
from hyperacc.guard.replacement import AnyReplacement, Context, Inputs, Output, Replacement, Tensors
from hyperacc.hardware.backends import autocast_dtype, is_plain
from hyperacc.hardware.devices import REFERENCE, TRITON, adapter
from hyperacc.runtime.timing import Work

#: The most values that are timed at first. A GPU needs more before its launches stop counting.
_TIMED_ON_CPU, _TIMED_ON_DEVICE = 1 << 19, 1 << 23
#: A call's fixed cost weighs more on a sample than on the input, so a loss is tried again on a larger one.
_RETRY_FACTOR = 4


#: A replacement, the device, the autocast dtype, and the replacement's own `cache_key`.
Signature = tuple[AnyReplacement, torch.device, torch.dtype | None, Hashable]


class _Mismatch(Exception):
    """The replacement is at fault, and the message says how."""


def _most_timed(x: Tensor) -> int:
    return _TIMED_ON_CPU if x.is_cpu else _TIMED_ON_DEVICE


def _with_copies(tensors: Tensors, positions: Collection[int]) -> Tensors:
    return [copy_on_write(t) if i in positions and t is not None else t for i, t in enumerate(tensors)]


def _needs_grad(tensors: Tensors) -> tuple[bool, ...]:
    return tuple([t is not None and t.requires_grad for t in tensors])


class Call(NamedTuple):
    """A replacement with one call's context and tensors, and what can be found out by running them."""

    replacement: AnyReplacement
    context: object
    tensors: Sequence[Any]

    def original(self, *tensors: Tensor | None) -> Output:
        return self.replacement.original(self.context, *tensors)

    def fused(self, *tensors: Tensor | None) -> Output:
        return self.replacement.fused(self.context, *tensors)

    def find_inputs_to_clone(self, needs: Sequence[bool]) -> Collection[int]:
        """The positions of the tensors that the replacement keeps for backward, and the original does not."""
        if (declared := self.replacement.inputs_to_clone(*self.tensors)) is not None:
            return declared
        with probe.isolated():
            constant = [i for i, needed in enumerate(needs) if not needed]
            inputs = probe.leaves(self.replacement.sample(*self.tensors), constant)
            theirs: set[int] = set()
            with contextlib.suppress(Exception):  # then nothing is known to be safe
                theirs = probe.saved_inputs(self.original, inputs)
            return probe.saved_inputs(self.fused, inputs) - theirs

    def is_fast(self) -> bool:
        x, most = self.tensors[0], _most_timed(self.tensors[0])
        return self._keeps_up(most) or (x.numel() > most and self._keeps_up(_RETRY_FACTOR * most))

    def _keeps_up(self, most: int) -> bool:
        """Forward plus backward, on a part of the input with no more than `most` values."""
        replacement, x = self.replacement, self.tensors[0]
        with probe.isolated():
            part = replacement.timing_sample(most, *self.tensors) if x.numel() > most else self.tensors
            inputs = probe.leaves(part, replacement.constant)
            needs = _needs_grad(inputs)
            to_clone = self.find_inputs_to_clone(needs)

            def fused(*given: Tensor) -> Output:
                # Copying an activation is put off. So is copying a view, but not copying a leaf.
                views = [t.view_as(t) if needs[i] and i in to_clone else t for i, t in enumerate(given)]
                return self.fused(*_with_copies(views, to_clone))

            def work(function: Callable[..., Output]) -> Work:
                return lambda: probe.evaluate(function, inputs, lambda ys: [*map(torch.ones_like, ys)])

            return timing.time_share(work(self.original), work(fused), x.device) <= replacement.max_time_ratio


class Guard:
    """Runs a replacement where it has proved itself, for one class of module or for one function.

    A decision is made before the first result and never changes, so that activation checkpointing
    recomputes the same graph. Errors after that are the job's own (out of memory) and pass through.
    """

    def __init__(self, policy: Policy, label: str) -> None:
        self._policy, self._label = policy, label
        self._verified: dict[Signature, bool] = {}
        #: For each signature and power of two of the input's size.
        self._admitted: dict[tuple[Signature, int], bool] = {}
        self._to_clone: dict[tuple[Signature, tuple[bool, ...]], Collection[int]] = {}
        self._rehearsed: bool | None = None
        #: That of the replacement that it admitted last.
        self.backend: str | None = None

    def run(
        self, replacement: Replacement[Context, Unpack[Inputs]], context: Context, /, *tensors: Unpack[Inputs]
    ) -> Any:
        """The result of the replacement's `fused`, or None if this call must take the original path."""
        call = Call(replacement, context, tensors)  # type: ignore[arg-type]
        if (signature := self._signature_if_admitted(call)) is None:
            return None
        if (result := call.replacement.fused(context, *self._protected(signature, call))) is None:
            return None
        self._policy.outcome.calls += 1
        if self._policy.shift_compare and replacement.is_repeatable:
            self._compare(call, result)
        return result

    def admits(self, call: Call) -> bool:
        return self._signature_if_admitted(call) is not None

    def lets_run(self, call: Call) -> bool:
        """Whether the caller may run the replacement's kernels itself, which then counts as a call."""
        allowed = not self._policy.shift_compare and self.admits(call)
        self._policy.outcome.calls += allowed
        return allowed

    def leave_alone(self, reason: str) -> None:
        """Report why calls take the original path."""
        if not forward_context.context.in_probe:
            self._policy.outcome.note(reason)
            self._policy.outcome.waiting = False

    def rehearse(self, usual_call: Callable[[torch.device], Call]) -> bool:
        """Whether compiled regions, in which nothing can be probed, may use the replacement."""
        if self._rehearsed is None:
            self._rehearsed = self.admits(usual_call(self._policy.device.device))
            if self._rehearsed:
                self._policy.outcome.done = True
                self._policy.outcome.note(
                    "verified beforehand for compiled regions, whose calls are not counted"
                )
        return self._rehearsed

    def _signature_if_admitted(self, call: Call) -> Signature | None:
        if forward_context.needs_original_ops():
            return None
        if not is_plain(call.tensors):
            self.leave_alone("inputs that are not plain tensors take the original path")
            return None
        x = call.tensors[0]
        signature = call.replacement, x.device, autocast_dtype(x), call.replacement.cache_key(*call.tensors)
        size = min(x.numel(), _RETRY_FACTOR * _most_timed(x)).bit_length()
        admitted = self._admitted.get((signature, size))
        if admitted is None and not adapter(x.device).is_capturing():
            with probe.exclusively():
                if (admitted := self._admitted.get((signature, size))) is None:
                    admitted = self._admitted[signature, size] = self._decide(signature, size, call)
                    self._policy.outcome.waiting = False
        return signature if admitted else None

    def _protected(self, signature: Signature, call: Call) -> Tensors:
        """Copies each tensor that only the replacement keeps for backward, as the caller may write to it."""
        needs = _needs_grad(call.tensors)
        if not (torch.is_grad_enabled() and any(needs)):
            return call.tensors
        to_clone = self._to_clone.get((signature, needs))
        if to_clone is None and adapter(call.tensors[0].device).is_capturing():
            to_clone = range(len(needs))
        elif to_clone is None:
            to_clone = self._to_clone[signature, needs] = call.find_inputs_to_clone(needs)
        return _with_copies(call.tensors, to_clone) if to_clone else call.tensors

    def _decide(self, signature: Signature, size: int, call: Call) -> bool:
        policy, x = self._policy, call.tensors[0]
        backend = call.replacement.backend(*call.tensors)
        where = f"{str(x.dtype).removeprefix('torch.')} on {x.device.type}"
        if backend is None or (backend == REFERENCE and policy.auto):
            policy.outcome.note(f"no kernel for this input ({where})")
            return False
        if signature not in self._verified:
            try:
                if backend == TRITON and policy.auto and not x.is_cpu:
                    self._self_test(call)
                self._verified[signature] = self._verify(call)
            except _Mismatch as mismatch:
                self._verified[signature] = False
                policy.fault(f"kept the original {self._label} for {where}: {mismatch}")
        timed = policy.auto and not torch.are_deterministic_algorithms_enabled()
        # Varying batches bring ever new sizes, so a win also counts for those within a factor of four.
        has_won_nearby = any(self._admitted.get((signature, other)) for other in range(size - 2, size + 3))
        if not self._verified[signature] or (
            timed and not has_won_nearby and not self._is_fast(signature, size, call)
        ):
            return False
        self.backend = policy.outcome.backend = backend
        policy.outcome.default_reason = self._label
        return True

    def _self_test(self, call: Call) -> None:
        for name in call.replacement.operators:
            if problem := selftest.problem(name, call.tensors[0].device, self._policy.cache):
                raise _Mismatch(problem)

    def _verify(self, call: Call) -> bool:
        """True if both agree, and False if they cannot be compared. Raises if the replacement is wrong."""
        replacement = call.replacement
        with probe.isolated():
            try:
                inputs = probe.leaves(replacement.sample(*call.tensors), replacement.constant)
                inputs = probe.leaves(probe.varied(inputs, replacement.constant), replacement.constant)
                original, fused = replacement.comparison_pair(call.context, *inputs)
                with modes.NoRandomDraws():
                    expected = probe.evaluate(original, inputs)
            except Exception as error:
                # Most likely the user's own error, which the original path is about to raise.
                self._policy.outcome.note(f"the original could not be probed ({summary(error)})")
                return False
            try:
                actual = probe.evaluate(fused, inputs)
            except Exception as error:
                raise _Mismatch(f"the replacement raised {summary(error)}") from error
            if actual[0] is None:
                self._policy.outcome.note(f"no kernel for these shapes in {self._label}")
                return False
            tolerance = max(probe.tolerance(*inputs, *expected), replacement.least_tolerance(*inputs))
            if problem := probe.disagreement(expected, actual, tolerance):
                raise _Mismatch(problem)
            return True

    def _is_fast(self, signature: Signature, size: int, call: Call) -> bool:
        replacement, device, *inputs = signature
        key = type(replacement).__qualname__, self._label, inputs, size
        try:
            fast = timing.is_faster(self._policy, key, device, call.is_fast)
        except Exception as error:  # out of memory, as a rule, and the replacement needs less
            self._policy.outcome.note(f"used without timing, which failed ({summary(error)})")
            return True
        if not fast:
            self._policy.too_slow()
        return fast

    def _compare(self, call: Call, result: Output) -> None:
        with probe.isolated(), torch.no_grad():
            if (expected := call.replacement.expected(call.context, *call.tensors)) is None:
                return
            pairs = zip(probe.as_tuple(expected), probe.as_tuple(result), strict=True)
            gaps = [probe.difference(want, got) for want, got in pairs if isinstance(want, Tensor)]
        self._policy.compared(gaps)
