"""Runs a captured graph so that backward gets its activations from a second run of the same graph.

torch's checkpoint drops the activations and asks for them again. The second run reads the inputs, weights,
random numbers and settings of the first. It writes only to copies, and none of the user's Python is in it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from hyperacc.compat.torch.tensors import put_off_copy, version_counter
from hyperacc.passes.model.capture import Graph, Run
from hyperacc.passes.model.capture.repeatable import Repeatable
from hyperacc.passes.model.deferred.snapshots import copy_of, is_dense, shared_copy
from hyperacc.passes.model.surroundings import Surroundings

_SMALL_BYTES = 1 << 16


class Replayer:
    """For one graph. Raises `NotRepeatable` unless a second run is known to only repeat the first."""

    def __init__(self, graph: Graph, inputs: Sequence[Any]) -> None:
        self._effects = Repeatable(graph, inputs)

    def run(self, run: Run, inputs: Sequence[Any], arguments: Collection[int]) -> Any:
        """`arguments` has the ids of the tensors that the block was called with."""
        written, surroundings = self._effects.written, Surroundings(inputs)
        states = surroundings.random_states() if self._effects.is_random else []
        kept = [_Kept(x, i in written, id(x) in arguments) for i, x in enumerate(inputs)]
        # The checkpoint holds `forward` until backward, and must not hold the real inputs through it.
        first = [inputs]

        def forward(_: Tensor) -> Any:
            if first:
                return run(*first.pop())
            with surroundings.restored(states):
                return run(*[x.for_replay() for x in kept])

        with set_checkpoint_early_stop(self._effects.may_stop_early):
            outputs = checkpoint(forward, torch.empty(0), use_reentrant=False, preserve_rng_state=False)
        for x in kept:
            x.protect()
        return outputs


class _Kept:
    """One input of a graph, with the value that it has as the forward pass begins."""

    def __init__(self, x: Any, is_written: bool, is_argument: bool) -> None:
        self._value, self._is_written = x, is_written
        self._requires_grad = isinstance(x, Tensor) and x.requires_grad
        #: For a tensor that is not copied: its version, by which a later write shows.
        self._version: int | None = None
        if not isinstance(x, Tensor):
            return
        if is_cheap_to_copy(x) or (is_dense(x) and is_written):
            self._value = copy_of(x.detach())
        elif is_dense(x) and is_argument:
            self._value = shared_copy(x)
        else:
            self._value, self._version = x.detach() if is_dense(x) else x, version_counter(x)

    def protect(self) -> None:
        """Has a weight copied if anything writes to it before backward, where torch can do that.

        FSDP frees and refills its weights' memory in between, and a copy would keep them whole.
        """
        has_peers = torch.distributed.is_available() and torch.distributed.is_initialized()
        may_copy = self._version is not None and is_dense(self._value) and not has_peers
        if may_copy and (copy := put_off_copy(self._value)) is not None:
            self._value, self._version = copy, None

    def for_replay(self) -> Any:
        x = self._value
        if self._version is not None and version_counter(x) != self._version:
            raise RuntimeError(
                f"recompute: a weight of shape {list(x.shape)} was modified in place between a block's "
                "forward and backward passes. Modify it after backward, or set recompute=False."
            )
        if not (isinstance(x, Tensor) and is_dense(x)):
            return x
        x = x.detach().requires_grad_(self._requires_grad)
        return copy_of(x) if self._is_written else x


def is_cheap_to_copy(x: Tensor) -> bool:
    """True for biases, statistics and the like. Copied matrices would take the memory that is short."""
    return is_dense(x) and x.nbytes <= _SMALL_BYTES and not (x.requires_grad and x.dim() > 1)
