"""How much memory a call keeps until backward."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperacc.compat.torch.optim import graph_nodes_made
from hyperacc.compat.torch.saved import saved_tensors
from hyperacc.passes.model.recompute.arguments import tensors_in


class Cost(NamedTuple):
    """In bytes, for a block's input of `size` bytes."""

    size: int
    #: What it keeps when it runs as it is, and when it is recomputed.
    kept: float
    dropped: float
    #: The part of `kept` that does not grow with the input: autocast's copies of the weights.
    fixed: float = 0

    def at(self, size: float) -> Cost:
        scale = size / self.size
        return Cost(
            int(size), self.fixed + (self.kept - self.fixed) * scale, self.dropped * scale, self.fixed
        )


def _is_plain(t: Tensor) -> bool:
    return type(t) in (Tensor, nn.Parameter) and t.layout is torch.strided and not t.is_nested


def _storages(tensors: Iterable[Tensor]) -> dict[torch.UntypedStorage, Tensor]:
    return {t.untyped_storage(): t for t in tensors if _is_plain(t)}


def _state_of(module: nn.Module) -> Iterable[Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def measured(call: Callable[[], Any], block: nn.Module, x: Tensor, arguments: object) -> tuple[Any, Cost]:
    """The call's result and its cost. Arguments other than x, such as a mask, serve all the blocks."""
    given, first = _storages(tensors_in(arguments)), graph_nodes_made()
    result = call()
    cached = _storages(tensors_in(arguments)).keys() - given.keys()
    shared = (given.keys() | _storages(_state_of(block)).keys()) - _storages([x]).keys()
    saved = _storages(saved_tensors(tensors_in(result), first, lambda _: True))
    own = (saved.keys() | cached) - shared
    shapes = {shape for p in block.parameters() if p.dim() > 1 for shape in (p.shape, p.shape[::-1])}
    casts = [s for s in own & saved.keys() if saved[s].shape in shapes and saved[s].itemsize == 2]
    kept, held, fixed = (sum(storage.nbytes() for storage in some) for some in (own, cached, casts))
    return result, Cost(x.nbytes, kept, x.nbytes + held, fixed)


def around_blocks(model: nn.Module, result: object, first: int, block_nodes: list[range]) -> int:
    """What a model's call keeps outside its blocks. A loss on its results will keep about as much again."""
    outputs = [y for y in tensors_in(result, 3) if y.requires_grad]
    saved = saved_tensors(outputs, first, lambda number: not any(number in nodes for nodes in block_nodes))
    own = _storages(saved).keys() - _storages(_state_of(model)).keys()
    return sum(storage.nbytes() for storage in own) + 2 * sum(y.nbytes for y in outputs if _is_plain(y))
