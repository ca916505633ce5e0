"""Binds csrc/layers/bernoulli.cpp, which draws torch's own masks and leaves the generator as torch would."""

import functools
import math

import torch
from torch import Tensor

from hyperacc.compat.torch.modes import no_dispatch_modes
from hyperacc.compat.torch.tensors import mt19937_state
from hyperacc.hardware import native

_kernel = native.Kernel("ha_bernoulli")


def draw(mask: Tensor, p: float, kept: Tensor, generator: torch.Generator) -> bool:
    """Fill a dense tensor, in memory order, with `kept` at rate `p` and zeros. False if torch must."""
    before = generator.get_state()
    state = before.clone()
    if (mt19937 := mt19937_state(state)) is None:
        return False
    _kernel(mt19937, mask, kept, mask.element_size(), mask.numel(), math.ceil(p * 2**53))
    if not torch.equal(before, generator.get_state()):
        return False  # another thread has drawn meanwhile, and its numbers would be repeated
    generator.set_state(state)
    return True


@functools.cache
def obstacle() -> str | None:
    """Why we cannot draw torch's masks, or None if we can."""
    if not native.available():
        return f"it needs the C++ kernels: {native.describe()}"
    ours, theirs = torch.Generator().manual_seed(0), torch.Generator().manual_seed(0)
    for count in (7, 3001):
        mask, expected = torch.empty((2, count), dtype=torch.float32, device="cpu")
        expected.bernoulli_(0.7, generator=theirs)
        drawn = draw(mask, 0.7, mask.new_ones(()), ours)
        if not (drawn and torch.equal(mask, expected) and torch.equal(ours.get_state(), theirs.get_state())):
            return "this torch draws its masks in another way"
    return None


def dropout_factors(noise: Tensor, p: float, generator: torch.Generator) -> Tensor:
    """Fill a dense tensor with what torch's dropout would multiply by."""
    with no_dispatch_modes():  # selective checkpointing would hand back a state that has moved on
        if obstacle() or not draw(noise, 1 - p, noise.new_ones(()).div_(1 - p), generator):
            noise.bernoulli_(1 - p, generator=generator).div_(1 - p)
    return noise
