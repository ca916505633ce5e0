"""Runs a block's graph on the rows that a batch's plan keeps, and defers the others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from hyperacc.compat.torch import subclass
from hyperacc.passes.model.capture.inner import InnerGraph
from hyperacc.passes.model.deferred import rows
from hyperacc.passes.model.deferred.batch import Batch
from hyperacc.passes.model.deferred.layout import Layout
from hyperacc.passes.model.deferred.replay import Replay
from hyperacc.passes.model.deferred.rows import Source
from hyperacc.passes.model.deferred.tensor import as_plain
from hyperacc.passes.model.padding.kernels import Kernels
from hyperacc.passes.model.padding.masks import Sight
from hyperacc.passes.model.padding.operators import Kernel
from hyperacc.passes.model.padding.plan import Packing, Planner
from hyperacc.passes.model.padding.program import Meeting, Program, RowsOf

#: With a larger share of the rows in it, a tail is not worth gathering.
_MOST_IN_TAIL = 0.85


@dataclass(frozen=True)
class Plan:
    """For one graph and one batch."""

    examples: int
    #: By the places of the lengths among the graph's, since a recomputation's graph may name them otherwise.
    packings: list[Packing]
    kernels: list[Kernel | None]
    sizes: tuple[int, ...]
    shortcuts: dict[object, Any] = field(default_factory=dict)
    #: For a model's last block: the rows of its result that are computed, if those are fewer.
    tail: Layout | None = None

    def rows_of(self, tensor: RowsOf) -> tuple[tuple[int, int], Layout]:
        packing = self.packings[tensor.length]
        if tensor.has_positions_first:
            return (packing.length, self.examples), packing.positions_first
        return (self.examples, packing.length), packing.layout


class PackedBlock:
    def __init__(self, program: Program, kernels: Kernels) -> None:
        self._program, self._kernels, self.weights = program, kernels, program.weights
        self._packed, self._stock = InnerGraph(program.packed), InnerGraph(program.stock)
        is_eager = program.narrowed is not None and not self._packed.is_compiled
        self._narrowed = InnerGraph(program.narrowed) if is_eager else None  # type: ignore[arg-type]

    def plan(self, inputs: Sequence[Any], planner: Planner) -> Plan | str:
        """The plan, or why this batch has none."""
        program, sizes = self._program, self._program.sizes(inputs)
        examples = sizes[program.batch] if program.batch else 1
        sights = [
            m.read and planner.sight(m.how, m.read, [inputs[i] for i in m.positions], examples, sizes[m.keys])
            for m in program.meetings
        ]
        key = self, torch.backends.cuda.flash_sdp_enabled(), *sizes.values(), *sights
        if key not in planner.plans:
            planner.plans[key] = self._new_plan(sights, sizes, examples, planner)
        return planner.plans[key]

    def _new_plan(
        self, sights: list[Any], sizes: dict[str, int], examples: int, planner: Planner
    ) -> Plan | str:
        program, packings = self._program, {}
        pairs = list(zip(program.meetings, sights, strict=True))
        for length in program.lengths:
            seen = [sight for m, sight in pairs if m.keys == length] if length in program.masked else []
            packings[length] = planner.packing(seen, examples, sizes[length], program.device)
        layouts = [packing.layout for packing in packings.values()]
        if all(layout.capacity == layout.count for layout in layouts) or any(
            layout.size < 2 for layout in layouts
        ):
            return "its mask hides no padding"
        for meeting, sight in pairs:
            queries = packings[meeting.queries]
            if sight and (
                not sight.is_clear or sight.leaves_one_blind(queries.starts, queries.ends, queries.length)
            ):
                return "a query that is needed sees no key"
        kernels = [self._kernel(meeting, sight, packings) for meeting, sight in pairs if meeting.problem]
        return Plan(examples, [*packings.values()], kernels, tuple(sizes.values()))

    def _kernel(self, meeting: Meeting, sight: Sight | None, packings: dict[str, Packing]) -> Kernel | None:
        assert meeting.problem
        queries, keys, reach = packings[meeting.queries], packings[meeting.keys], None
        if meeting.is_whole and sight:
            reach = sight.reach(queries.starts, queries.ends, queries.length, (keys.starts, keys.ends))
        elif meeting.is_whole:
            reach = (-1, 0) if meeting.is_causal else (-1, -1)
        return self._kernels.choose(meeting.problem, queries, keys, reach)

    def narrowed(self, plan: Plan, is_read: Tensor) -> Plan:
        """For the last block, of whose positions [batch, length] only these are likely to be read."""
        packing = plan.packings[0]
        if self._narrowed is None or is_read.shape != (plan.examples, packing.length):
            return plan
        where = packing.layout.where[is_read.flatten()[packing.layout.where]]
        is_worth_it = 1 < len(where) <= _MOST_IN_TAIL * packing.layout.size
        return replace(plan, tail=Layout(where, packing.layout.count, where.device)) if is_worth_it else plan

    def run_unpacked(self, inputs: Sequence[Any]) -> Any:
        return self._stock([*map(as_plain, inputs)], {})

    def run(
        self, plan: Plan, batch: Batch, inputs: Sequence[Any], edges: Sequence[Any], may_share: bool
    ) -> Any:
        """`edges` are the inputs as Dynamo has them, with a stand-in for each deferred one."""
        program = self._program
        replay = Replay(
            program.stock.forward,
            inputs,
            batch,
            program.device,
            program.weights,
            program.is_random,
            may_share,
        )
        tables = [table for packing in plan.packings for table in (packing.layout.index, packing.slots)]
        tensors = [
            _packed(plan, program.states[i], inputs[i], edges[i])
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
                output = rows.defer(replay, position, geometry, sources, output, layout, edges)
            results.append(output)
        layout = plan.packings[0].layout
        replay.skipped = layout.count - layout.capacity
        batch.outcome.count_rows(layout.count, replay.skipped)
        return results


def _packed(plan: Plan, state: RowsOf, x: Tensor, edge: Tensor) -> Tensor:
    leading, layout = plan.rows_of(state)
    with subclass.as_base_class():
        # In a batch of one, either order of the two axes is the same.
        is_swapped = tuple(x.shape[:2]) != leading
        taken = rows.take(x, leading[::-1] if is_swapped else leading, layout, edge)
    return taken.unsqueeze(int(state.has_positions_first != is_swapped))
