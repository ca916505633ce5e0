"""What an autograd graph keeps for backward, read without running any hook."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from hyperacc.compat import Private
from hyperacc.compat.torch import modes
from hyperacc.runtime import nested

Private("torch._C", "_autograd.SavedTensor.data", "recompute", since="2.8")
_NUMBER = Private("torch.autograd.function", "BackwardCFunction._sequence_nr", "recompute").name


@functools.lru_cache(maxsize=4096)
def _slots(node_class: type) -> list[str]:
    return [name for name in dir(node_class) if name.startswith("_raw_saved_")]


def saved_tensors(outputs: Iterable[Tensor], first: int, counts: Callable[[int], bool]) -> Iterator[Tensor]:
    """Of the nodes behind the outputs, back to number `first`, whose numbers `counts` accepts.

    `optim.graph_nodes_made` gives such numbers. What a checkpoint or an offload has packed is left out.
    """
    with modes.no_torch_function():  # or a deferred tensor would expect a hook on that node
        waiting: list[Any] = [y.grad_fn for y in outputs]
    seen = {None}
    while waiting:
        node = waiting.pop()
        if node in seen or (number := getattr(node, _NUMBER)()) < first:
            continue
        seen.add(node)
        waiting += [before for before, _ in node.next_functions]
        if not counts(number):
            continue
        # An `autograd.Function` may also keep tensors as attributes of its `ctx`, which is the node.
        yield from nested.tensors(getattr(node, "__dict__", None))
        for name in _slots(type(node)):  # type: ignore[arg-type]
            try:
                found = getattr(node, name)
                kept = [slot.data for slot in (found if isinstance(found, tuple) else [found]) if slot]
            except RuntimeError:  # a backward pass inside forward has freed them
                continue
            yield from (tensor for tensor in kept if isinstance(tensor, Tensor))
