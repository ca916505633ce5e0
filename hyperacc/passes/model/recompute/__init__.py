"""`recompute`: where a step's activations would not fit, backward computes some blocks again."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc.compat.torch.modes import no_torch_function
from hyperacc.compat.torch.optim import graph_nodes_made
from hyperacc.forward_context import context, is_checkpointed, outermost_call
from hyperacc.passes.base import Declined, counted
from hyperacc.passes.model import blocks
from hyperacc.passes.model.capture import BlockPass, Call, Cause, Graph, Obstacle, Proceed, Run
from hyperacc.passes.model.capture.repeatable import NotRepeatable, obstacle_in
from hyperacc.passes.model.recompute import costs, replay, uncaptured
from hyperacc.passes.model.recompute.costs import Cost
from hyperacc.passes.model.recompute.planner import Planner, Round
from hyperacc.runtime import nested
from hyperacc.runtime.backoff import BackOff

_MB = 1 << 20
#: The share of the free memory that activations may take. The rest is for the allocator's gaps.
_USABLE = 0.9
#: A step that needs less than this share of its budget is followed only now and then, or when an input grows.
_ROOMY = 0.5


class _Backward:
    """The hook by which a round learns of its backward pass. It dies with a graph that has none."""

    has_run = False

    def __call__(self, _: object) -> None:
        self.has_run = True


def _node_of(y: Tensor) -> Any:
    with no_torch_function() if type(y) is Tensor else contextlib.nullcontext():
        return y.grad_fn


class Recompute(BlockPass):
    changes_graph = False

    def declines(self, target: nn.Module) -> str | None:
        if self.auto and self.options["memory_budget_mb"] is None and not self.device.tells_free_memory:
            return f"the free memory of {self.device.kind} is not known; set memory_budget_mb"
        return super().declines(target)

    def apply(self, target: nn.Module) -> None:
        found = [block for block in blocks.blocks_of(target) if self.attach(block, self.around_call, True)]
        if not found:
            raise Declined("the model repeats no block")
        ids = set(map(id, found))
        for module in target.modules():
            if not (
                id(module) in ids or blocks.is_wrapper(module) or ids.isdisjoint(map(id, module.modules()))
            ):
                self.attach(module, self._around_parent, is_block=False)
        self._takes_all = not self.auto and self.options["memory_budget_mb"] is None
        self._planner = Planner([blocks.kind_of(block) for block in found])
        #: The measured costs, by `costs.similarity`, and the largest input that each kind of block has had.
        self._costs: dict[Hashable, Cost] = {}
        self._largest: dict[Hashable, int] = {}
        #: For each kind of block, what keeps it from being recomputed.
        self._obstacles: dict[Hashable, str | None] = {}
        self._replayers: dict[Graph, replay.Replayer] = {}
        #: The ids of the tensors that the present block was called with.
        self._arguments: set[int] = set()
        self._round: Round | None = None
        #: Gives the hook on the round's autograd graph while that lives. None before the round has a graph.
        self._backward: Callable[[], _Backward | None] | None = None
        #: In the model's present call: see `costs.around_blocks`.
        self._block_edges: list[int] = []
        self._back_off, self._is_resting, self._has_warned = BackOff(), False, False
        weights = [p for p in target.parameters() if p.requires_grad and not nn.parameter.is_lazy(p)]
        self._weight_bytes, self._host_budget = sum(p.numel() * p.element_size() for p in weights), 0.0
        self.outcome.waiting = self.outcome.watching = True

    def _budget(self) -> float:
        if self._takes_all:
            return math.inf
        if (given := self.options["memory_budget_mb"]) is not None:
            return given * _MB
        if not self.device.is_host:
            return _USABLE * self.device.free_bytes()
        # The heap keeps what earlier steps have freed, so only the first can tell. Gradients and the
        # optimizer's state are still to come then.
        self._host_budget = self._host_budget or _USABLE * self.device.free_bytes() - 3 * self._weight_bytes
        return self._host_budget

    def _around_parent(self, proceed: Proceed, call: Call) -> Any:
        """Measures what the model keeps outside its blocks, whenever one of those had to be measured."""
        if self in context.entered or not torch.is_grad_enabled():
            return proceed(call)
        measurements, first, self._block_edges = len(self._costs), graph_nodes_made(), []
        with outermost_call(self):
            result = proceed(call)
        if len(self._costs) > measurements and self._round:
            outside = costs.around_blocks(call.module, result, first, self._block_edges)
            self._planner.learn_outside(self._round, outside)
        return result

    def around_call(self, proceed: Proceed, call: Call) -> Any:
        if not torch.is_grad_enabled():
            return proceed(call)
        if is_checkpointed():
            if self._takes_all:
                self._note(call.label, "the job checkpoints it itself")
            return proceed(call)
        inputs, kind = nested.tensors((call.args, call.kwargs)), call.site.kind
        size = sum([x.numel() for x in inputs])
        is_known_to_fit = self._is_resting and size <= costs.SIMILAR * self._largest.get(kind, 0)
        if is_known_to_fit or not size or any(x.is_nested for x in inputs):
            return proceed(call)
        self._is_resting, self._largest[kind] = False, max(size, self._largest.get(kind, 0))
        key = costs.similarity(call, inputs)
        round_, calls_before, first = self._current_round(key, size), self.outcome.calls, graph_nodes_made()
        if key in self._costs or self._takes_all:
            cost = self._costs[key].at(size) if key in self._costs else Cost(size, 0, 0)
            is_wanted = self._takes_all or self._planner.must_recompute(round_, kind, cost)
            if is_wanted and self._may_recompute(call, inputs):
                call.users.append(self)
                self._arguments = set(map(id, inputs))
            result = proceed(call)
        else:  # nothing is recomputed on a guess, so the first such call runs as it is
            result, cost = costs.measured(proceed, call, inputs)
            self._costs[key] = cost
        is_recomputed = self.outcome.calls > calls_before
        round_.calls.append((kind, cost))
        round_.held += cost.kept_if_recomputed if is_recomputed else cost.kept
        round_.recomputed += is_recomputed
        if self in context.entered:
            self._block_edges += first, graph_nodes_made()
        self._await_backward(result)
        return result

    def _may_recompute(self, call: Call, inputs: list[Tensor]) -> bool:
        if call.key not in self._obstacles:
            self._obstacles[call.key] = obstacle_in(call.module)
        if reason := self._obstacles[call.key]:
            self._note(call.label, reason)
        return not reason and any(t.requires_grad for t in (*inputs, *call.module.parameters()))

    def around_graph(self, run: Run, graph: Graph, /, *inputs: Any) -> Any:
        capture = context.capture
        if graph not in self._replayers:
            try:
                self._replayers[graph] = replay.Replayer(graph, inputs)
            except NotRepeatable as reason:
                self._obstacles[capture.method.key] = str(reason)
                self._note(capture.method.label, str(reason))
                return run(*inputs)
        self.outcome.calls += 1
        return self._replayers[graph].run(run, inputs, self._arguments)

    def around_uncaptured(self, proceed: Proceed, obstacle: Obstacle, call: Call) -> Any:
        # A hook would run twice, and a block that keeps recompiling reads Python state that changes.
        if self.auto or obstacle.cause is not Cause.GRAPH_BREAK:
            self._note(call.label, obstacle.reason)
            return proceed(call)
        self.outcome.note(f"{call.label} gets torch's own checkpoint, because {obstacle.reason}")
        self.outcome.calls += 1
        return uncaptured.checkpointed(proceed, call)

    def _note(self, label: str, reason: str) -> None:
        self.outcome.note(f"{label} is not recomputed, because {reason}")

    def _await_backward(self, result: object) -> None:
        if self._backward is None:
            node = next(filter(None, map(_node_of, nested.tensors(result))), None)
            if node is not None:
                node.register_prehook(hook := _Backward())
                self._backward = weakref.ref(hook)

    def _current_round(self, key: Hashable, size: int) -> Round:
        if self._backward and ((hook := self._backward()) is None or hook.has_run):
            self._close_round()
        self._round = self._round or Round(self._budget(), key, size)
        return self._round

    def _close_round(self) -> None:
        round_, self._round, self._backward = self._round, None, None
        if not (round_ and round_.calls):
            return
        outcome, (demand, least) = self.outcome, self._planner.close(round_)
        outcome.details["blocks"] = round_.recomputed
        if round_.recomputed:
            outcome.default_reason = f"{round_.recomputed} of {counted(len(round_.calls), 'block')}"
        if self._takes_all:
            return
        outcome.details |= {"activations_mb": demand / _MB, "budget_mb": round_.budget / _MB}
        self._back_off.record(has_paid=demand >= _ROOMY * round_.budget)
        if not outcome.calls and demand <= round_.budget:
            outcome.default_reason = "the step fits"
        if least > round_.budget and not self._has_warned:
            self._has_warned = True
            outcome.details["least_mb"] = least / _MB
            self.fault(
                f"{round_.budget / _MB:.4g} MB is too little for this batch. With its blocks recomputed, "
                f"the least that a step can take is {math.ceil(10 * least / _MB) / 10:g} MB"
            )

    def after_step(self) -> None:
        self.outcome.waiting = False
        self._close_round()
        self._is_resting = not self._back_off.is_due()


PASS = Recompute
