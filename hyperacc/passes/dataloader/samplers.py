"""Which samplers may be read ahead, and how to learn a sampler's next indices without advancing it."""

import copy
import inspect
from typing import Any

import torch
from torch.utils import data

from hyperacc.passes.dataloader import known

_SEQUENCES = (list, tuple, range)
_DRAWN_AT_ONCE = (data.DistributedSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def has_fixed_order(sampler: Any, trusting: bool = False) -> bool:
    """True if the sampler's order is fixed at its first index, so that reading further changes nothing.

    `trusting` is for workers that the user has asked for. It also admits torch's samplers with a generator
    of their own, and a sampler of the user's whose `__iter__` returns its order instead of yielding it.
    """
    cls = type(sampler)
    if cls is data.BatchSampler:
        return has_fixed_order(sampler.sampler, trusting)
    if cls is data.RandomSampler:
        return trusting or sampler.generator is None  # it draws from a given one until its end
    if cls in (data.SequentialSampler, *_DRAWN_AT_ONCE, *_SEQUENCES):
        return True
    if not trusting or hasattr(cls, "__next__") or hasattr(cls, "state_dict"):
        return False
    method = getattr(cls, "__iter__", None)
    is_torchs = any(method is base.__iter__ for base in (data.RandomSampler, *_DRAWN_AT_ONCE))
    return is_torchs or not inspect.isgeneratorfunction(method)


def copy_of(sampler: Any, dataset: object) -> Any:
    """A sampler that shares no state with this one. Raises UnknownError unless all of it is listed."""
    if isinstance(sampler, torch.Generator):
        return torch.Generator(sampler.device).set_state(sampler.get_state())
    is_value = sampler is None or type(sampler) in (bool, int, float, torch.Tensor, *_SEQUENCES)
    if is_value or sampler is dataset or type(sampler).__module__ == "numpy":
        return sampler  # the listed samplers only read these
    known.require(known.SAMPLERS, sampler)
    twin = copy.copy(sampler)
    # Lightning leaves the constructor's arguments on a sampler, under names that begin with two underscores.
    parts = {name: part for name, part in vars(sampler).items() if not name.startswith("__")}
    vars(twin).update({name: copy_of(part, dataset) for name, part in parts.items()})
    return twin
