"""Adds up a recording's time by operator, and tells hyperacc's kernels from torch's."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from hyperacc.guard.route import Router
from hyperacc.hardware import native
from hyperacc.runtime.edits import Edits

_OURS, COMPILED = "hyperacc::", "compiled graphs"
_OPERATOR = re.compile(r"(?!autograd::|torch::|profiler::)\w+::")
_COMPILED = ("Torch-Compiled Region", "CompiledFunction", "## Call CompiledFxGraph", "triton_")
_PRODUCT = re.compile(r"aten::(linear|matmul|mm|addmm|bmm|baddbmm|einsum|conv)")
#: More threads shorten only calls that take at least this long.
_LARGE_SECONDS = 2e-4


@dataclass
class Operators:
    """Seconds, out of the `total` that so many whole `steps` took."""

    total: float = 0.0
    steps: int = 1
    #: The parts of `total` for which the profiler was on, and in backward. A device's trace lacks the latter.
    recorded: float = 0.0
    in_backward: float = 0.0
    #: By name and by whether a kernel of ours did the work.
    seconds: dict[tuple[str, bool], float] = field(default_factory=lambda: collections.defaultdict(float))
    in_large_calls: float = 0.0

    def add(self, name: str, is_ours: bool, seconds: float) -> None:
        if name.startswith(_COMPILED):
            name = COMPILED
        elif name.startswith(_OURS):
            name, is_ours = re.sub(r"(_forward|_backward|Backward)$", "", name), True
        self.seconds[name, is_ours] += seconds
        self.in_large_calls += seconds if seconds >= _LARGE_SECONDS else 0.0

    def share(self, counts: Callable[[str, bool], object]) -> float:
        return sum(seconds for key, seconds in self.seconds.items() if counts(*key)) / self.total

    @property
    def products(self) -> float:
        return self.share(lambda name, _: _PRODUCT.match(name))


def mark_our_kernels(edits: Edits) -> None:
    """Until undone, a recording shows the C++ kernels, and which of torch's operators a route has served."""

    def launch(call: Callable[..., None], kernel: native.Kernel, /, *args: Any) -> None:
        with torch.profiler.record_function(_OURS + kernel.name.removeprefix("ha_")):
            call(kernel, *args)

    def route(call: Callable[..., object], router: Router[Any], /, *args: Any, **kwargs: Any) -> object:
        before = router.outcome.calls
        result = call(router, *args, **kwargs)
        if router.outcome.calls > before:
            with torch.profiler.record_function(_OURS + router.outcome.name):
                pass
        return result

    edits.wrap(native.Kernel, "__call__", launch)
    edits.wrap(Router, "__call__", route)


@dataclass
class _Range:
    name: str
    handle: int
    start: float
    #: It is an operator or lies within one.
    is_inside: bool
    has_ours: bool
    children: float = 0.0


def add_on_host(found: Operators, events: Iterable[tuple[str | None, int, float]]) -> None:
    """An operator counts with all that it calls. An `autograd.Function` counts for the rest of its time."""
    stack = [_Range("", -1, 0.0, False, False)]
    for name, handle, now in events:
        if name is not None:
            is_operator = bool(_OPERATOR.match(name)) or name.startswith(_COMPILED)
            stack.append(
                _Range(name, handle, now, stack[-1].is_inside or is_operator, name.startswith(_OURS))
            )
        elif any(known.handle == handle for known in stack):
            while (ended := stack.pop()).handle != handle:
                pass  # an asynchronous range, such as a collective's
            parent, seconds = stack[-1], now - ended.start
            parent.children += seconds
            if parent.is_inside:
                parent.has_ours |= ended.has_ours
            elif ended.is_inside:
                found.add(ended.name, ended.has_ours, seconds)
            elif ended.name.isidentifier():
                found.add(ended.name, False, seconds - ended.children)


def on_device(profile: Any) -> Operators:
    """From a finished `torch.profiler.profile`: the device's time, by the operator that launched the work."""
    found = Operators()
    rows = [row for row in profile.key_averages() if row.device_type == torch.autograd.DeviceType.CPU]
    for row in rows:
        if row.self_device_time_total:
            found.add(row.key, False, row.self_device_time_total / 1e6)
    steps = [row for row in rows if row.key.startswith("ProfilerStep")]
    found.steps = max(1, sum(row.count for row in steps))
    if busy := sum(found.seconds.values()):
        found.total = found.recorded = max(busy, sum(row.cpu_time_total for row in steps) / 1e6)
    return found
