"""One run of a graph inside the job's checkpoint, kept so that it can answer the recomputation.

The checkpoint still runs its function again in backward, with all of its Python and hooks. Only when that
reaches the same graph with the same inputs is the graph's run left out. In every other case the graph runs.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointError

from hyperacc.compat.torch import checkpoint, modes
from hyperacc.compat.torch.tensors import version_counter
from hyperacc.forward_context import context
from hyperacc.passes.model.capture import Graph, Run
from hyperacc.passes.model.capture.repeatable import Repeatable
from hyperacc.passes.model.deferred.snapshots import Keeper, is_dense, linked
from hyperacc.passes.model.keep_activations.witness import Witness
from hyperacc.passes.model.surroundings import Surroundings

#: All that a non-reentrant checkpoint gets to save for a graph. Asking for it back starts the recomputation.
_TOKEN = torch.empty(0, device="cpu")


class _Holder:
    """One saved tensor. Autograd owns the holder, and frees it after the backward of its operator."""

    __slots__ = ("__weakref__", "form", "tensor", "version")

    def __init__(self, x: Tensor) -> None:
        self.tensor: Tensor | None = x.detach()
        self.version, self.form = version_counter(x), (x.dtype, x.shape)


def _hold(holders: list[weakref.ref[_Holder]], x: Tensor) -> _Holder:
    holder = _Holder(x)
    holders.append(weakref.ref(holder))
    return holder


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    return [x for x in values if isinstance(x, Tensor)]


def _need_grad(values: Sequence[Any]) -> list[bool]:
    return [isinstance(x, Tensor) and x.requires_grad for x in values]


class Kept:
    """`watched` are the values from which the graph's inputs follow. As a rule they are those inputs."""

    def __init__(
        self, graph: Graph, facts: Repeatable, watched: Sequence[Any], keeper: Keeper | None
    ) -> None:
        self._graph, self._surroundings = graph, Surroundings(watched) if facts.is_random else None
        self._witnesses = [Witness(x, keeper) for x in watched]
        self._input_needs = _need_grad(watched)
        self._random_before = self._random_states()
        self.holders: list[weakref.ref[_Holder]] = []
        #: None once they have been dropped or used.
        self._outputs: Sequence[Any] | None = None
        self.nbytes = 0

    def _random_states(self) -> list[Tensor]:
        return self._surroundings.random_states() if self._surroundings else []

    def _finish(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """After the first run. The outputs' autograd graph may refer to this object, so it is left out."""
        self._needs_grad = _need_grad(outputs)
        self._output_witnesses = [Witness(y, None) for y in outputs]
        self._outputs = [y.detach() if isinstance(y, Tensor) else y for y in outputs]
        self._random_after, self._tapes = self._random_states(), dict(context.tapes)
        copies = [witness.copied for witness in self._witnesses + self._output_witnesses]
        held = _tensors([*(holder.tensor for holder in self._living()), *outputs, *copies])
        storages = {x.untyped_storage() for x in held if is_dense(x)}
        # An input that has no history is a weight, a mask or the like, which is alive without us too.
        storages -= {x.untyped_storage() for x in _tensors(inputs) if is_dense(x) and x.grad_fn is None}
        self.nbytes = sum(storage.nbytes() for storage in storages)

    def _living(self) -> list[_Holder]:
        return [holder for reference in self.holders if (holder := reference())]

    def drop(self) -> None:
        self._forget()
        for holder in self._living():
            holder.tensor = None

    def _forget(self) -> None:
        self._outputs, self._witnesses, self._output_witnesses, self._tapes = None, [], [], {}

    def answers(self, graph: Graph, watched: Sequence[Any]) -> bool:
        """Whether running this graph now would give what has been kept."""
        if self._outputs is None or graph is not self._graph or _need_grad(watched) != self._input_needs:
            return False
        return (
            all(map(Witness.holds_for, self._witnesses, watched))
            and all(map(Witness.holds_for, self._output_witnesses, self._outputs))
            and all(h.tensor is not None and version_counter(h.tensor) == h.version for h in self._living())
            and all(map(torch.equal, self._random_before, self._random_states()))
        )

    def _skip_run(self) -> Sequence[Any]:
        """Leaves the generators and the tapes as the run would, and gives its outputs."""
        if self._surroundings:
            self._surroundings.set_random_states(self._random_after)
        context.tapes.update(self._tapes)
        outputs: Any = self._outputs
        self._forget()
        return outputs

    def run(self, run: Run, inputs: Sequence[Any]) -> Any:
        """The graph's first run."""
        raise NotImplementedError

    def reuse(self, inputs: Sequence[Any]) -> Any:
        """Stands for the second run, if it `answers` that."""
        raise NotImplementedError


class KeptInGraph(Kept):
    """For a non-reentrant checkpoint. The autograd graph is stock's, and finds its tensors in holders."""

    _asked_in: object = None

    def run(self, run: Run, inputs: Sequence[Any]) -> Any:
        pack, unpack = modes.saved_tensor_hooks()
        with saved_tensors_hooks(functools.partial(_hold, self.holders), self._unpack):
            outputs = run(*inputs)
        if self.holders:
            self._recompute = functools.partial(unpack, pack(_TOKEN))
        self._finish(inputs, outputs)
        return outputs

    def _unpack(self, holder: _Holder) -> Tensor:
        backward = checkpoint.present_backward()
        if backward is None or backward != self._asked_in or holder.tensor is None:
            self._recompute()
            self._asked_in = backward
        x, holder.tensor = holder.tensor, None
        if x is None:
            raise CheckpointError("a checkpoint's recomputation did not reach a block of its forward pass")
        return x

    def reuse(self, inputs: Sequence[Any]) -> Any:
        outputs = self._skip_run()
        _save_token(self.holders)
        root = torch.empty(0, device="cpu", requires_grad=True)
        return [linked(root, y) if needs else y for y, needs in zip(outputs, self._needs_grad, strict=True)]


def _save_token(holders: Sequence[object]) -> None:
    """torch ends the recomputation here, by an exception, if nothing was saved after it."""
    if holders:
        modes.saved_tensor_hooks()[0](_TOKEN)


def refill(holders: list[weakref.ref[_Holder]], run: Run, inputs: Sequence[Any], may_stop_early: bool) -> Any:
    """The second run of a `KeptInGraph`'s graph, as the checkpoint would do it."""
    checkpoints_pack, _ = modes.saved_tensor_hooks()
    waiting = holders[::-1]

    def pack(x: Tensor) -> Tensor:
        x = x.detach()
        if waiting:
            if holder := waiting.pop()():
                if holder.form != (x.dtype, x.shape):
                    raise CheckpointError(f"a tensor of {holder.form} was recomputed as {x.dtype, x.shape}")
                holder.tensor = x
            if may_stop_early and not waiting:
                checkpoints_pack(_TOKEN)
        return x

    with saved_tensors_hooks(pack, lambda x: x):
        outputs = run(*inputs)
    if waiting:
        raise CheckpointError("a block's recomputation saved fewer tensors than its forward pass")
    if not may_stop_early:
        _save_token(holders)
    return outputs


class KeptApart(Kept):
    """For a reentrant checkpoint, whose forward pass has no autograd graph. The run gets one of its own."""

    def run(self, run: Run, inputs: Sequence[Any]) -> Any:
        self._leaves = [_leaf(x) if isinstance(x, Tensor) and x.requires_grad else None for x in inputs]
        with saved_tensors_hooks(functools.partial(_hold, self.holders), _tensor_of):
            outputs = run(
                *[x if leaf is None else leaf for x, leaf in zip(inputs, self._leaves, strict=True)]
            )
        self._finish(inputs, outputs)
        self._roots = [y for y, needs in zip(outputs, self._needs_grad, strict=True) if needs]
        return [y.detach() if isinstance(y, Tensor) else y for y in outputs]

    def drop(self) -> None:
        super().drop()
        self._leaves, self._roots = [], []

    def answers(self, graph: Graph, watched: Sequence[Any]) -> bool:
        # A checkpoint within the recomputation would count what the graph saves.
        return not modes.has_saved_tensor_hooks() and super().answers(graph, watched)

    def reuse(self, inputs: Sequence[Any]) -> Any:
        sources = [x for x, leaf in zip(inputs, self._leaves, strict=True) if leaf is not None]
        attached = iter(_Attach.apply((self._roots, _tensors(self._leaves)), *sources) if self._roots else ())
        self._leaves, self._roots = [], []
        pairs = zip(self._skip_run(), self._needs_grad, strict=True)
        return [next(attached) if needs else y for y, needs in pairs]


def _leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_()


def _tensor_of(holder: _Holder) -> Any:
    return holder.tensor


class _Attach(torch.autograd.Function):
    """Gives the outputs of a separate autograd graph, and passes its leaves' gradients on to `sources`."""

    @staticmethod
    def forward(ctx: Any, own_graph: tuple[list[Tensor], list[Tensor]], *sources: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.outputs, ctx.leaves = own_graph
        return tuple(y.detach() for y in ctx.outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        given = [(y, grad) for y, grad in zip(ctx.outputs, grads, strict=True) if grad is not None]
        if not given:
            return None, *(None for _ in ctx.leaves)
        outputs, output_grads = zip(*given, strict=True)
        return None, *torch.autograd.grad(outputs, ctx.leaves, output_grads, allow_unused=True)
