"""Checks, before a compiled graph's first call, that it draws the random numbers that its eager form does.

The eager form may have to repeat a call for its backward pass. The compiler can change the layout or the
order of the draws, and that backward pass would then belong to other dropout masks than the forward pass.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperacc.compat.torch import aot, modes
from hyperacc.compat.torch.tensors import version_counter
from hyperacc.guard import probe
from hyperacc.hardware.devices import Device


class _Recorder(modes.OwnDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.draws: list[Tensor] = []
        self.has_collective = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        self.has_collective |= "c10d" in op.namespace
        if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
            # Eager dropout draws its mask alone, and the compiler's operator returns it second.
            is_dropout = op is torch.ops.aten.native_dropout.default
            self.draws.append(probe.as_tuple(result)[is_dropout].detach().clone())
        return result


def are_alike(
    eager: Callable[..., Any],
    compiled: Callable[..., Any],
    inputs: Sequence[Any],
    statistics: Collection[int],
    generators: Sequence[Device],
) -> bool:
    """False also where that cannot be tried. It leaves the inputs and the generators as they were."""
    with probe.isolated():
        with aot.without_data(inputs) as stand_ins, _Recorder() as dry:
            versions = {i: version_counter(x) for i, x in enumerate(stand_ins) if isinstance(x, Tensor)}
            eager(*stand_ins)
        if not dry.draws:
            return True
        if dry.has_collective:  # ranks compile at different times, so an extra collective would hang
            return False
        changing = {i for i, version in versions.items() if version_counter(stand_ins[i]) != version}
        expected, actual = (
            _draws(f, inputs, {*changing, *statistics}, generators) for f in (eager, compiled)
        )
    return len(expected) == len(actual) and all(map(_is_same_draw, expected, actual))


def _draws(
    function: Callable[..., Any], inputs: Sequence[Any], changing: set[int], generators: Sequence[Device]
) -> list[Tensor]:
    """What each random operator drew, and then each generator's state."""
    before = [device.random_state() for device in generators]
    copies = [x.clone() if i in changing else x for i, x in enumerate(inputs)]
    try:
        with _Recorder() as recorder:
            function(*copies)
        return recorder.draws + [device.random_state() for device in generators]
    finally:
        for device, state in zip(generators, before, strict=True):
            device.set_random_state(state)


def _is_same_draw(expected: Tensor, actual: Tensor) -> bool:
    """Attention returns no mask, only a result, which has the rounding errors of its input."""
    if expected.is_floating_point():
        actual = actual.to(expected.dtype)
    return probe.disagreement([expected], [actual], probe.TOLERANCE[torch.bfloat16]) is None
