"""The gradient of rows that were merged. Only the sum over each row's copies exists.

That sum is all that the block below needs, and all that an embedding does. Any other use computes each copy's
own gradient: stock's backward, from the last point at which the copies were apart.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperacc.compat.torch import modes, subclass
from hyperacc.compat.torch.tensors import version_counter
from hyperacc.passes.model.deferred import exchange, rows
from hyperacc.passes.model.deferred.batch import Batch
from hyperacc.passes.model.deferred.exchange import Source
from hyperacc.passes.model.deferred.layout import Layout, Merged, host_range
from hyperacc.passes.model.deferred.replay import Geometry, Promise, Replay
from hyperacc.passes.model.deferred.rows import Rows
from hyperacc.passes.model.deferred.tensor import Deferred, as_plain
from hyperacc.runtime.weak import WeakIdDict

aten = torch.ops.aten

#: Linear in their first argument. They are the backward of what may stand between an embedding and a block.
_SCALINGS = {
    *(aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar),
    *(aten.neg.default, aten.clone.default, subclass.TO_COPY),
}


#: What an embedding's forward pass was given: its version and its values on the host.
_tokens: WeakIdDict[Tensor, tuple[int, Tensor]] = WeakIdDict()


def note_tokens(tokens: Tensor, values: Tensor) -> None:
    """So that backward need not wait for the device to read them again."""
    _tokens[tokens] = version_counter(tokens), values


class Summed(Rows):
    """It stores no row of the gradient itself, so whatever `derive` does not answer reads the promise."""

    def __init__(self, sums: Tensor, merged: Merged, promise: Promise, batch: Batch) -> None:
        """`sums` is [capacity, width]. The gradient is zero at the rows that the layout lacks."""
        super().__init__(None, None, promise, batch)
        self._sums, self._merged = sums, merged

    def _is_whole(self, x: object) -> bool:
        return (
            isinstance(x, Deferred)
            and x.family is self
            and not self.was_read
            and x.is_contiguous()
            and x.numel() == self._merged.count * self._sums.shape[1]
        )

    def sums_for(self, member: Deferred, layout: Layout) -> Tensor | None:
        fits = self._is_whole(member) and self._merged.is_kept_by(layout)
        return rows.moved(self._sums, self._merged, layout) if fits else None

    def _fill(self) -> None:
        assert self.batch
        self.batch.gradient_was_read()
        super()._fill()
        del self._sums

    def derive(self, op: Any, args: Any, kwargs: dict[str, Any], function: str | None) -> Any:
        if op is aten.add.Tensor:
            return self._added(args) if not kwargs and any(map(self._is_whole, args)) else None
        if self._is_whole(x := args[0]) and x.dim() == 3 and x.shape[2] == self._sums.shape[1]:
            if op in _SCALINGS:
                return self._scaled(op, args, kwargs)
            if op is aten.embedding_dense_backward.default:
                return self._into_embedding(*args)
            if op is aten.sum.dim_IntList and not kwargs:
                return self._over_the_batch(*args)
        return super().derive(op, args, kwargs, function)

    def _after(self, op: Callable[..., Tensor], args: Sequence[Any], sums: Tensor) -> Deferred:
        """The result of `op(*args)`, which has these sums."""
        assert self.batch
        geometry = Geometry.dense(sums.dtype, args[0].shape)
        promise = Promise(Replay(lambda *values: [op(*values)], args, self.batch, sums.device), 0, geometry)
        return Summed(sums, self._merged, promise, self.batch).new_member(geometry, sums.device)

    def _scaled(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Deferred | None:
        is_for_all_rows = all(
            not isinstance(x, Tensor) or (type(x) is Tensor and x.dim() < 2) for x in args[1:]
        )
        is_contiguous = kwargs.get("memory_format") in (None, torch.preserve_format, torch.contiguous_format)
        if not (is_for_all_rows and is_contiguous):
            return None
        sums = op(self._sums, *args[1:], **kwargs)
        is_alike = (sums.shape, sums.device) == (self._sums.shape, self._sums.device)
        return (
            self._after(functools.partial(op, **kwargs), args, sums)
            if is_alike and sums.is_floating_point()
            else None
        )

    def _added(self, args: Any) -> Deferred | None:
        if not all(isinstance(x, Tensor) and x.shape == args[0].shape and x.is_contiguous() for x in args):
            return None
        first, second = (exchange.at_stored_rows(x, self._merged) for x in args)
        return None if first is None or second is None else self._after(torch.add, args, first + second)

    def _into_embedding(
        self, grad: Tensor, tokens: Tensor, size: int, padding: int, by_frequency: bool
    ) -> Tensor | None:
        """Copies with one token add to one row of the table."""
        if by_frequency or type(tokens) is not Tensor or tokens.shape != grad.shape[:2]:
            return None
        version, values = _tokens.get(tokens, (None, tokens))
        is_known = version == version_counter(tokens) and not tokens.is_cpu
        if not self._merged.agrees_with((values if is_known else tokens.cpu()).flatten()):
            return None
        tokens = tokens.flatten().index_select(0, self._merged.index)
        return aten.embedding_dense_backward(self._sums, tokens, size, padding, False)

    def _over_the_batch(self, grad: Tensor, dims: list[int] | None, keepdim: bool = False) -> Tensor | None:
        """As for a table of positions that was added to every example."""
        axes, length = {dim % 3 for dim in dims or range(3)}, grad.shape[1]
        if 0 not in axes or not (
            1 in axes or self._merged.agrees_with(host_range(self._merged.count) % length)
        ):
            return None
        return rows.spread(self._sums, self._merged).view(grad.shape).sum(dims, keepdim)


class MergedCall:
    """One call on merged rows. It connects its arguments' gradients with those of its results."""

    def __init__(self, layout: Merged, batch: Batch) -> None:
        self._layout, self._batch = layout, batch
        #: By position, for the arguments that need a gradient.
        self._geometries: dict[int, Geometry] = {}
        #: By backward pass and position: for each result that has a gradient, the argument's share of it.
        self._parts: dict[tuple[int, int], list[Promise]] = collections.defaultdict(list)

    def take(self, position: int, x: Tensor, leading: tuple[int, ...], edge: Tensor) -> Tensor:
        """The merged rows of an argument, as `exchange.take` gives them. Their gradient goes to `edge`."""
        if edge.requires_grad:
            self._geometries[position] = Geometry.dense(x.dtype, x.shape)
        return _TakeMerged.apply(edge, self, position, lambda: exchange.values_at(x, leading, self._layout))

    def result_got(self, replay: Replay, position: int, sources: list[Source], grad: Tensor) -> None:
        """Called as a result's gradient goes to its merged rows."""
        if wanted := [source.position for source in sources if source.position in self._geometries]:
            backward = functools.partial(_stocks_gradients, replay, position, wanted)
            later = Replay(backward, [grad], self._batch, replay.device)
            for i, argument in enumerate(wanted):
                self._parts[modes.graph_task_id(), argument].append(
                    Promise(later, i, self._geometries[argument])
                )

    def gradient(self, position: int, sums: Tensor) -> Tensor | None:
        """None if no result's gradient took this way, so that the sums are autograd's own zeros."""
        parts, geometry = self._parts.pop((modes.graph_task_id(), position), []), self._geometries[position]
        if len(parts) > 1:
            terms = [Rows(None, None, part).new_member(geometry, sums.device) for part in parts]
            parts = [
                Promise(Replay(lambda *terms: [sum(terms)], terms, self._batch, sums.device), 0, geometry)
            ]
        if not parts:
            return None
        sums = as_plain(sums).reshape(len(sums), -1)
        return Summed(sums, self._layout, parts[0], self._batch).new_member(geometry, sums.device)


def _stocks_gradients(replay: Replay, position: int, wanted: list[int], grad: Tensor) -> Sequence[Tensor]:
    args = replay.arguments()
    result = replay.run(args)[position]
    return torch.autograd.grad(result, [args[i] for i in wanted], grad, materialize_grads=True)


class _TakeMerged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: MergedCall, position: int, values: Callable[[], Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.position = call, position
        return values()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        with subclass.as_base_class():
            return None if grad is None else ctx.call.gradient(ctx.position, grad), None, None, None
