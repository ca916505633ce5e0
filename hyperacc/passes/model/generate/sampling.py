"""`torch.multinomial` for the rows that still run, with the noise that they get in stock's batch."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from hyperacc.compat.torch.tensors import mt19937_state
from hyperacc.hardware import native

_kernel = native.Kernel("ha_sample")


def sample(probabilities: Tensor, rows: Tensor, batch: int) -> Tensor:
    """`rows` gives the place of each row of `probabilities` in stock's batch of so many rows."""
    if probabilities.is_cpu and _draws_as_torch():
        chosen = _drawn(probabilities, rows, batch, torch.default_generator)
        if chosen is not None:
            return chosen
    return _by_torch(probabilities, rows, batch)


def _by_torch(
    probabilities: Tensor, rows: Tensor, batch: int, generator: torch.Generator | None = None
) -> Tensor:
    if len(rows) == batch:
        return torch.multinomial(probabilities, 1, generator=generator)[:, 0]
    whole = probabilities.new_ones((batch, probabilities.shape[1])).index_copy_(0, rows, probabilities)
    return torch.multinomial(whole, 1, generator=generator)[:, 0].index_select(0, rows)


def _drawn(probabilities: Tensor, rows: Tensor, batch: int, generator: torch.Generator) -> Tensor | None:
    """None, with the generator as it was, if torch must do it."""
    before, places, chosen = generator.get_state(), [-1] * batch, torch.empty_like(rows)
    for place, row in enumerate(rows.tolist()):
        places[row] = place
    state = before.clone()
    if (mt19937 := mt19937_state(state)) is None or probabilities.dtype != torch.float32:
        return None
    try:
        _kernel(
            mt19937, probabilities.contiguous(), native.struct(*places), chosen, batch, *probabilities.shape
        )
    except ValueError:  # torch has its own error for such probabilities
        return None
    if not torch.equal(before, generator.get_state()):
        return None  # another thread has drawn meanwhile, and its numbers would be repeated
    generator.set_state(state)
    return chosen


@functools.cache
def _draws_as_torch() -> bool:
    """Some builds of torch take their noise from MKL."""
    if not native.available():
        return False
    ours, theirs = torch.Generator().manual_seed(0), torch.Generator().manual_seed(0)
    rows = torch.tensor([4, 0, 1, 6, 5], device="cpu")
    for width in (7, 20011):
        weights = torch.arange(len(rows) * width, dtype=torch.float32, device="cpu").sin().view(-1, width)
        chosen, expected = _drawn(weights.abs(), rows, 8, ours), _by_torch(weights.abs(), rows, 8, theirs)
        if chosen is None or not (
            torch.equal(chosen, expected) and ours.get_state().equal(theirs.get_state())
        ):
            return False
    return True
