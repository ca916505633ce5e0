"""Measures how much memory a call keeps until backward, by reading what autograd has saved for it."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperacc.compat.torch.modes import no_torch_function
from hyperacc.compat.torch.optim import graph_nodes_made
from hyperacc.compat.torch.saved import saved_tensors
from hyperacc.hardware.backends import autocast_dtype
from hyperacc.passes.model.capture import Call
from hyperacc.passes.model.deferred import rows
from hyperacc.passes.model.deferred.snapshots import is_dense
from hyperacc.passes.model.recompute.replay import is_cheap_to_copy
from hyperacc.runtime import nested

#: One measurement serves for inputs whose lengths differ by less than this factor.
SIMILAR = 1.2


class Cost(NamedTuple):
    """In bytes, for a call whose tensor arguments have `size` values."""

    size: int
    kept: float
    kept_if_recomputed: float
    #: The part of `kept` that does not grow with the input: autocast's copies of the weights.
    fixed: float = 0

    def at(self, size: int) -> Cost:
        scale = size / self.size
        return Cost(
            size, self.fixed + (self.kept - self.fixed) * scale, self.kept_if_recomputed * scale, self.fixed
        )


def similarity(call: Call, inputs: list[Tensor]) -> Hashable:
    """Equal for calls that one measurement serves."""
    lengths = [round(math.log(length or 1, SIMILAR)) for x in inputs for length in x.shape]
    trained = [t.requires_grad for t in call.module.parameters()]
    return call.site.kind, call.module.training, autocast_dtype(inputs[0]), *lengths, *trained


def _storages(tensors: Iterable[Tensor]) -> dict[torch.UntypedStorage, Tensor]:
    with no_torch_function():
        return {t.untyped_storage(): t for t in tensors if is_dense(t)}


def _state_of(module: nn.Module) -> Iterable[Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def measured(proceed: Callable[[Call], Any], call: Call, inputs: list[Tensor]) -> tuple[Any, Cost]:
    """The call's result and its cost."""
    # The hidden state counts for this block. The other arguments, such as a mask, serve all the blocks.
    x = max(inputs, key=lambda t: (t.requires_grad, t.is_floating_point(), t.numel()))
    arguments, block = (call.args, call.kwargs), call.module
    given, first = _storages(nested.tensors(arguments, enters_objects=True)), graph_nodes_made()
    result = proceed(call)
    given |= _storages(inputs)  # `channels_last` may have given them other memory
    # What the block has put into an argument, such as a cache of keys, stays whether or not it is recomputed.
    cached = _storages(nested.tensors(arguments, enters_objects=True)).keys() - given.keys()
    shared = (given.keys() | _storages(_state_of(block)).keys()) - _storages([x]).keys()
    saved = _storages(saved_tensors(nested.tensors(result, enters_objects=True), first, lambda _: True))
    own = (saved.keys() | cached) - shared
    shapes = {shape for p in block.parameters() if p.dim() > 1 for shape in (p.shape, p.shape[::-1])}
    casts = [s for s in own & saved.keys() if saved[s].shape in shapes and saved[s].itemsize == 2]
    kept, held, fixed = (sum(storage.nbytes() for storage in some) for some in (own, cached, casts))
    copies = sum(t.nbytes for t in _state_of(block) if is_cheap_to_copy(t))
    # The cost must hold for a batch without padding too.
    packed = [found.layout for y in nested.tensors(result) if (found := rows.stored(y))]
    kept = fixed + int((kept - fixed) * max((layout.count / layout.capacity for layout in packed), default=1))
    return result, Cost(sum(map(Tensor.numel, inputs)), kept, x.numel() * x.itemsize + held + copies, fixed)


def around_blocks(model: nn.Module, result: object, first: int, block_edges: list[int]) -> int:
    """What a model's call keeps outside its blocks, and the room that its loss needs.

    Autograd numbers its nodes in order, and `block_edges` has the number at each block's start and end.
    """
    outputs = [y for y in nested.tensors(result, enters_objects=True) if y.requires_grad]
    state = _storages(_state_of(model)).keys()

    def kept_since(start: int) -> list[int]:
        saved = saved_tensors(outputs, start, lambda number: bisect.bisect(block_edges, number) % 2 == 0)
        return [storage.nbytes() for storage in _storages(saved).keys() - state]

    # A loss needs about twice the size of the results, or of the largest tensor kept after the last block.
    returned = sum(y.nbytes for y in nested.tensors(result) if y.requires_grad and is_dense(y))
    return sum(kept_since(first)) + 2 * max([returned, *kept_since(max(block_edges, default=first))])
