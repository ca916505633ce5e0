"""One of stock's calls, kept so that it can be made later with its own weights and random numbers."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperacc.compat.torch import subclass
from hyperacc.forward_context import context, outside_recomputation
from hyperacc.passes.model.deferred.batch import Batch, Saving
from hyperacc.passes.model.deferred.layout import dense_strides
from hyperacc.passes.model.surroundings import Surroundings


class Geometry:
    """A tensor's dtype, shape and strides, under the names that a tensor has for them."""

    __slots__ = ("_offset", "_strides", "dtype", "shape")

    def __init__(
        self, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], offset: int = 0
    ) -> None:
        self.dtype, self.shape, self._strides, self._offset = dtype, tuple(shape), tuple(strides), offset

    @classmethod
    def dense(cls, dtype: torch.dtype, shape: Sequence[int]) -> Geometry:
        return cls(dtype, shape, dense_strides(tuple(shape)))

    def stride(self) -> tuple[int, ...]:
        return self._strides

    def storage_offset(self) -> int:
        return self._offset


class Replay:
    """`function(*args)` gives a sequence of results. Make this before the call draws its random numbers.

    `weights` has the positions of the tensors that belong to the model, and not to the batch.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        args: Sequence[Any],
        batch: Batch,
        device: torch.device,
        weights: Collection[int] = (),
        is_random: bool = False,
        may_share: bool = True,
    ) -> None:
        self._function, self.batch, self.device = function, batch, device
        self._others = list(args)
        self._weights = [] if context.is_recomputing else list(weights)
        self._kept = batch.keeper.weights([args[i] for i in self._weights], may_share)
        for i in self._weights:
            self._others[i] = None
        self._snapshots = {i: batch.snapshot(x) for i, x in enumerate(self._others) if isinstance(x, Tensor)}
        for i in self._snapshots:
            self._others[i] = None
        #: torch chooses some kernels, and so their random numbers, by what needs a gradient.
        self._needs_grad = [isinstance(x, Tensor) and x.requires_grad for x in args]
        self._has_grad = torch.is_grad_enabled()
        self._surroundings = Surroundings([device])
        self._states = self._surroundings.random_states() if is_random else []
        #: The rows that the report has counted as skipped for this call.
        self.skipped: list[tuple[Saving, int]] = []
        self.promises: list[weakref.ref[Promise]] = []

    def unmet(self) -> list[Promise]:
        """The earlier results that it reads, and that have not been computed yet."""
        return [s.promise for s in self._snapshots.values() if isinstance(s, Reading) and s.promise.replay]

    def arguments(self) -> list[Any]:
        """Each tensor is a new leaf."""
        with _unseen():
            tensors = {i: snapshot() for i, snapshot in self._snapshots.items()}
            tensors.update(zip(self._weights, self._kept(), strict=True))
            return [
                _leaf(tensors[i], self._needs_grad[i]) if i in tensors else x
                for i, x in enumerate(self._others)
            ]

    def run(self, args: Sequence[Any]) -> Sequence[Any]:
        self.batch.replayed(self.skipped)
        self.skipped = []
        with _unseen(), torch.set_grad_enabled(self._has_grad), self._surroundings.restored(self._states):
            return self._function(*args)


def _leaf(x: Tensor, needs_grad: bool) -> Tensor:
    return (x.clone() if x.is_inference() else x.detach()).requires_grad_(needs_grad)


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    """The reader may be in any mode, or in a checkpoint that counts what is saved."""
    with (
        subclass.outside_the_job(torch.device("cpu")),
        outside_recomputation(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),
    ):
        yield


class Promise:
    """One result of a replay. Nobody may write to its values, because later replays read them."""

    def __init__(self, replay: Replay, position: int, geometry: Geometry) -> None:
        #: None once the values exist.
        self.replay: Replay | None = replay
        self._position, self._geometry = position, geometry
        replay.promises.append(weakref.ref(self))

    def values(self) -> Tensor:
        # A loop, because a deep model's chain of promises would exceed Python's recursion limit.
        waiting = [self]
        while waiting:
            replay = waiting[-1].replay
            if replay is None:
                waiting.pop()
            elif unmet := replay.unmet():
                waiting += unmet
            else:
                results = replay.run(replay.arguments())
                for promise in filter(None, [reference() for reference in replay.promises]):
                    promise._keep(results[promise._position])
        return self._values

    def _keep(self, values: Tensor) -> None:
        geometry = self._geometry
        with _unseen():
            values = values.detach()
            if values.stride() != geometry.stride() or values.storage_offset():
                values = values.new_empty_strided(geometry.shape, geometry.stride()).copy_(values)
        self._values, self.replay = values, None


class Reading:
    """The snapshot of a view of promised values."""

    def __init__(self, promise: Promise, view: Tensor) -> None:
        self.promise, self._view = promise, (view.shape, view.stride(), view.storage_offset())

    def __call__(self) -> Tensor:
        return self.promise.values().as_strided(*self._view)
