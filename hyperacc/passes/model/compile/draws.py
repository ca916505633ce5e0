"""Checks, before a compiled graph's first call, that it draws the random numbers that its eager form does.

The eager form may have to repeat a call for its backward pass. The compiler can change the layout or the
order of the draws, and that backward pass would then belong to other dropout masks than the forward pass.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperacc.compat.torch import modes
from hyperacc.guard import probe
from hyperacc.passes.model.capture.graph import Effects, Run
from hyperacc.passes.model.surroundings import Surroundings


class _Recorder(modes.OwnDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.draws: list[Tensor] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
            # Eager dropout draws its mask alone, and the compiler's operator returns it second.
            is_dropout = op is torch.ops.aten.native_dropout.default
            self.draws.append(probe.as_tuple(result)[is_dropout].detach().clone())
        return result


def are_alike(eager: Run, compiled: Run, inputs: Sequence[Any], effects: Effects) -> bool:
    """False also where that cannot be tried. It leaves the inputs and the generators as they were."""
    if effects.has_collective:  # ranks compile at different times, so an extra collective would hang
        return False
    with probe.isolated():
        expected, actual = (_draws(run, inputs, effects.written) for run in (eager, compiled))
    return len(expected) == len(actual) and all(map(_is_same_draw, expected, actual))


def _draws(run: Run, inputs: Sequence[Any], written: Collection[int]) -> list[Tensor]:
    """What each random operator drew, and then each generator's state."""
    surroundings, copies = (
        Surroundings(inputs),
        [x.clone() if i in written else x for i, x in enumerate(inputs)],
    )
    with surroundings.restored(surroundings.random_states()):
        with _Recorder() as recorder:
            run(*copies)
        return recorder.draws + surroundings.random_states()


def _is_same_draw(expected: Tensor, actual: Tensor) -> bool:
    """Attention returns no mask, only a result, which has the rounding errors of its input."""
    if expected.is_floating_point():
        actual = actual.to(expected.dtype)
    return probe.disagreement([expected], [actual], probe.TOLERANCE[torch.bfloat16]) is None
