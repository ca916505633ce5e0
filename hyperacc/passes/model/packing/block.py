"""Runs a block's graph on the rows that a batch's plan keeps, and defers the others."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperacc.compat.torch import modes, subclass
from hyperacc.forward_context import context, updated
from hyperacc.passes.model.capture.inner import InnerGraph
from hyperacc.passes.model.deferred import exchange, rows
from hyperacc.passes.model.deferred.batch import Batch, Saving
from hyperacc.passes.model.deferred.exchange import Source
from hyperacc.passes.model.deferred.layout import Layout, Merged
from hyperacc.passes.model.deferred.replay import Replay
from hyperacc.passes.model.deferred.summed import MergedCall
from hyperacc.passes.model.deferred.tensor import as_plain
from hyperacc.passes.model.packing.kernels import Kernels
from hyperacc.passes.model.packing.masks import Sight
from hyperacc.passes.model.packing.operators import Kernel, Tiles
from hyperacc.passes.model.packing.plan import Packing, Planner
from hyperacc.passes.model.packing.program import Meeting, Program, RowsOf
from hyperacc.passes.model.packing.tree import Keys, KeysOf, columns

#: With a larger share of the rows in it, a tail is not worth gathering.
_MOST_IN_TAIL = 0.85
UNKNOWN_INPUT = "its input is not known to follow from the tokens alone"


@dataclass(frozen=True)
class Plan:
    """For one graph and one batch."""

    examples: int
    #: By the places of the lengths among the graph's, since a recomputation's graph may name them otherwise.
    packings: list[Packing]
    kernels: list[Kernel | Tiles | None]
    sizes: tuple[int, ...]
    #: Weak, because a checkpoint keeps the plan.
    batch: weakref.ref[Batch]
    #: Why no rows are merged, where that was asked for.
    unmerged: str = ""
    shortcuts: dict[object, Any] = field(default_factory=dict)
    #: For a model's last block: the rows of its result that are computed, if those are fewer.
    tail: Layout | None = None

    @functools.cached_property
    def merged(self) -> Merged | None:
        return layout if isinstance(layout := self.packings[0].layout, Merged) else None

    @functools.cached_property
    def skips_padding(self) -> bool:
        return any(packing.layout.apart.capacity < packing.layout.count for packing in self.packings)

    def rows_of(self, tensor: RowsOf) -> tuple[tuple[int, int], Layout]:
        packing = self.packings[tensor.length]
        if tensor.has_positions_first:
            return (packing.length, self.examples), packing.positions_first
        return (self.examples, packing.length), packing.layout


class _Spans(NamedTuple):
    """What the masks say: the packing of each length, and each attention's `Kernel.reach`."""

    packings: dict[str, Packing]
    reaches: list[tuple[int, int] | None]


class PackedBlock:
    def __init__(self, program: Program, kernels: Kernels) -> None:
        self._program, self._kernels, self.weights = program, kernels, program.weights
        self._packed, self._stock = InnerGraph(program.packed), InnerGraph(program.stock)
        is_eager = program.narrowed is not None and not self._packed.is_compiled
        self._narrowed = InnerGraph(program.narrowed) if is_eager else None  # type: ignore[arg-type]

    def plan(self, inputs: Sequence[Any], planner: Planner, keys_of: KeysOf | None) -> Plan | str:
        """The plan, or why this batch has none. Rows are merged only with `keys_of`."""
        program, sizes = self._program, self._program.sizes(inputs)
        examples = sizes[program.batch] if program.batch else 1
        sights = [
            m.read and planner.sight(m.how, m.read, [inputs[i] for i in m.positions], examples, sizes[m.keys])
            for m in program.meetings
        ]
        key: Hashable = self, *sizes.values(), *sights
        spans = planner.once(key, lambda: self._spans(sights, sizes, examples, planner))
        if isinstance(spans, str):
            return spans
        merged = keys_of and self._merged(spans, inputs, planner, keys_of)

        key = key, merged, torch.backends.cuda.flash_sdp_enabled()
        return planner.once(key, lambda: self._new_plan(spans, merged, sizes, examples, planner.batch))

    def _new_plan(
        self, spans: _Spans, merged: Packing | str | None, sizes: dict[str, int], examples: int, batch: Batch
    ) -> Plan:
        packings = dict.fromkeys(spans.packings, merged) if isinstance(merged, Packing) else spans.packings
        kernels = []
        for meeting, reach in zip(self._program.meetings, spans.reaches, strict=True):
            if meeting.problem:
                sides, reach = (
                    (packings[meeting.queries], packings[meeting.keys]),
                    reach if meeting.is_whole else None,
                )
                kernels.append(self._kernels.choose(meeting.problem, *sides, reach, self._packed.is_compiled))
        unmerged = merged if isinstance(merged, str) else ""
        return Plan(
            examples, [*packings.values()], kernels, tuple(sizes.values()), weakref.ref(batch), unmerged
        )

    def _spans(
        self, sights: list[Any], sizes: dict[str, int], examples: int, planner: Planner
    ) -> _Spans | str:
        program, packings = self._program, {}
        pairs = list(zip(program.meetings, sights, strict=True))
        for length in program.lengths:
            seen = [sight for m, sight in pairs if m.keys == length] if length in program.masked else []
            packings[length] = planner.packing(seen, examples, sizes[length], program.device)
        if any(packing.layout.size < 2 for packing in packings.values()):
            return "it has fewer than two tokens"
        for meeting, sight in pairs:
            queries = packings[meeting.queries]
            if sight and (
                not sight.is_clear or sight.leaves_one_blind(queries.starts, queries.ends, queries.length)
            ):
                return "a query that is needed sees no key"
        return _Spans(packings, [_reach(meeting, sight, packings) for meeting, sight in pairs])

    def _merged(
        self, spans: _Spans, inputs: Sequence[Any], planner: Planner, keys_of: KeysOf
    ) -> Packing | str:
        """The packing with equal rows merged, or why there is none."""
        if obstacle := self._program.merging.obstacle:
            return obstacle
        if not all(reach and reach[1] == 0 for reach in spans.reaches):
            return "its attention is not plainly causal"
        (apart,) = spans.packings.values()
        each = [_keys(inputs[i], keys_of) for i in self._program.states]
        if not (each and all(each)):
            return UNKNOWN_INPUT
        keys = [key for some in each for key in some or ()]
        keys += [columns(apart.length)] if self._program.merging.reads_columns else []
        return (
            planner.merged(apart, tuple(keys)) or "too few positions have equal tokens and equal position ids"
        )

    def narrowed(self, plan: Plan, is_read: Tensor) -> Plan:
        """For the last block, of whose positions [batch, length] only these are likely to be read."""
        packing = plan.packings[0]
        if self._narrowed is None or is_read.shape != (plan.examples, packing.length):
            return plan
        kept = packing.layout.apart.where
        where = kept[is_read.flatten()[kept]]
        is_worth_it = 1 < len(where) <= _MOST_IN_TAIL * packing.layout.size
        return replace(plan, tail=Layout(where, packing.layout.count, where.device)) if is_worth_it else plan

    def run_unpacked(self, inputs: Sequence[Any]) -> Any:
        return self._stock([*map(as_plain, inputs)], {})

    def run(
        self, plan: Plan, batch: Batch, inputs: Sequence[Any], edges: Sequence[Any], may_share: bool
    ) -> Any:
        """`edges` are the inputs as Dynamo has them, with a stand-in for each deferred one."""
        program, merged = self._program, plan.merged
        # A reentrant checkpoint's gradients come from its recomputation, and a summed one may be read later.
        is_kept = merged and context.is_recomputing and not modes.in_checkpoint()
        batch = (plan.batch() or batch) if is_kept else batch
        with updated(is_recomputing=False) if is_kept else contextlib.nullcontext():
            replay = Replay(
                program.stock.forward,
                inputs,
                batch,
                program.device,
                program.weights,
                program.is_random,
                may_share,
            )
        call = MergedCall(merged, batch) if merged else None
        on_gradient = call.result_got if call else None
        tables = [table for packing in plan.packings for table in (packing.layout.index, packing.slots)]
        tensors = [
            _packed(plan, call, i, program.states[i], inputs[i], edges[i])
            if i in program.states
            else as_plain(inputs[i])
            for i in program.tensors
        ]
        tail = plan.tail if self._narrowed else None
        if tail and self._narrowed:
            tables = [tail.index, plan.packings[0].layout.slots[tail.where], *tables]
            outputs = self._narrowed([*tables, *plan.kernels, *tensors], {})
        else:
            outputs = self._packed([*tables, *plan.kernels, *tensors], plan.shortcuts)
        for kernel in plan.kernels:
            self._kernels.count(kernel)
        results = []
        for position, (result, geometry) in enumerate(
            zip(program.results, program.geometries(plan.sizes), strict=True)
        ):
            output: Any = None if result.place is None else outputs[result.place]
            layout = (tail or plan.rows_of(result.rows)[1]) if result.rows else None
            if geometry and layout and layout.size == layout.count:
                output = rows.spread(output.reshape(layout.count, -1), layout).view(geometry.shape)
            elif geometry:
                sources = [Source(i, inputs[i]) for i in result.sources]
                output = exchange.defer(
                    replay, position, geometry, sources, output, layout, edges, on_gradient
                )
            results.append(output)
        if not context.is_recomputing:
            replay.skipped = _counted(plan, batch)
        return results


def _keys(x: Tensor, keys_of: KeysOf) -> Keys | None:
    """For an argument [batch, positions, ...]."""
    if merged := rows.merging_of(x):
        return (merged.classes,) if rows.stored(x).leading == x.shape[:2] else None  # type: ignore[union-attr]
    return (columns(x.shape[1]),) if type(x) is Tensor and x.stride(0) == 0 else keys_of(x)


def _reach(meeting: Meeting, sight: Sight | None, packings: dict[str, Packing]) -> tuple[int, int] | None:
    """As `Kernel.reach`, by the masks alone."""
    queries, keys = packings[meeting.queries], packings[meeting.keys]
    if sight:
        return sight.reach(queries.starts, queries.ends, queries.length, (keys.starts, keys.ends))
    return (-1, 0) if meeting.problem and meeting.problem.is_causal else (-1, -1)


def _counted(plan: Plan, batch: Batch) -> list[tuple[Saving, int]]:
    """Tells the report of the rows that one call has skipped."""
    layout, skipped = plan.packings[0].layout, []
    if batch.padding and plan.skips_padding:
        skipped.append((batch.padding, layout.count - layout.apart.capacity))
    if batch.sharing and plan.merged:
        skipped.append((batch.sharing, layout.apart.capacity - layout.capacity))
    for saving, count in skipped:
        saving.count(layout.count, count)
    return skipped


def _packed(
    plan: Plan, call: MergedCall | None, position: int, state: RowsOf, x: Tensor, edge: Tensor
) -> Tensor:
    leading, layout = plan.rows_of(state)
    with subclass.as_base_class():
        if call:
            return call.take(position, x, leading, edge)[None]
        # In a batch of one, either order of the two axes is the same.
        is_swapped = tuple(x.shape[:2]) != leading
        taken = exchange.take(x, leading[::-1] if is_swapped else leading, layout, edge)
    return taken.unsqueeze(int(state.has_positions_first != is_swapped))
