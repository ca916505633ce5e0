"""`keep_activations`: while memory allows, backward does not compute a checkpointed block again.

`kept.py` keeps one run of a graph, `room.py` says how much may be kept, and `store.py` gives it back.
"""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperacc import compat
from hyperacc.compat import transformers
from hyperacc.compat.torch import checkpoint, compiler, modes, steps, subclass
from hyperacc.compat.torch.distributed import is_managed_by_fsdp
from hyperacc.compat.torch.modules import own_hooks
from hyperacc.compat.torch.tensors import base_of, mapped
from hyperacc.forward_context import context, decided
from hyperacc.guard import inspection
from hyperacc.passes.base import Declined
from hyperacc.passes.model import blocks
from hyperacc.passes.model.capture import BlockPass, Call, Cause, Graph, Obstacle, Proceed, Run
from hyperacc.passes.model.capture.repeatable import NotRepeatable, Repeatable, obstacle_in
from hyperacc.passes.model.compile import cuda_graphs
from hyperacc.passes.model.deferred.snapshots import Keeper, is_dense
from hyperacc.passes.model.keep_activations.kept import Kept, KeptApart, KeptInGraph, refill
from hyperacc.passes.model.keep_activations.store import store_for
from hyperacc.runtime.backoff import BackOff
from hyperacc.runtime.imports import module_name

_MB = 1 << 20
#: Hooks of these modules are no effect of the block's: FSDP's gather its weights, transformers' read outputs.
_PLUMBING_HOOKS = ("torch.distributed.", transformers.OUTPUT_HOOKS)


class _FirstRun(NamedTuple):
    """What the tape tells a recomputation of a graph's first run. A tape may outlive the autograd graph."""

    kept: weakref.ref[Kept]
    #: In a non-reentrant checkpoint: where its saved tensors belong.
    holders: list[Any] | None
    may_stop_early: bool


@dataclasses.dataclass
class _Round:
    """See `Room`."""

    is_due: bool
    has_ended: bool = False
    checkpointed: int = 0
    #: The most bytes that were kept at once.
    most_held: int = 0
    reused: int = 0
    refused: int = 0


def _checkpointed_parts(block: nn.Module) -> list[nn.Module]:
    """The parts that a block may run in a checkpoint of its own, as timm's and mmdet's blocks do."""
    owners = [module for module in block.modules() if inspection.mentions(module, "checkpoint")]
    parts = (blocks.unwrapped(child) for owner in owners for child in owner.children())
    return [part for part in parts if blocks.has_children(part) and not isinstance(part, blocks.CONTAINERS)]


def _largest_shape(call: Call) -> tuple[int, ...]:
    with subclass.as_base_class():
        given = [x for x in (*call.args, *call.kwargs.values()) if isinstance(x, Tensor) and not x.is_nested]
        states = [x for x in given if x.is_floating_point()] or given
        return tuple(max(states, key=Tensor.numel).shape) if states else (0,)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) and value.requires_grad else value


def _as_in_recomputation(call: Call) -> Call:
    """For a reentrant checkpoint, which will detach the arguments. Dynamo would tell a view from that.

    Where the call gets no graph, it runs as it was made, without gradients.
    """
    args = [
        x.detach().requires_grad_(x.requires_grad) if type(x) is Tensor and base_of(x) is not None else x
        for x in call.args
    ]
    eager = torch.no_grad()(lambda *_, **__: call.run_eagerly())
    return dataclasses.replace(call, eager=eager, args=tuple(args))


class KeepActivations(BlockPass):
    changes_graph = False

    def declines(self, target: nn.Module) -> str | None:
        if not self.device.tells_free_memory:
            return f"the free memory of {self.device.kind} is not known"
        if self.auto and self.options.is_on("recompute") and self.options["memory_budget_mb"] is None:
            return "recompute=True asks for the least memory"
        if self.options["compile_mode"] in cuda_graphs.WITHOUT:
            return "CUDA graphs reuse the memory of activations"
        return super().declines(target) or compat.missing("checkpoints")

    def apply(self, target: nn.Module) -> None:
        found = [block for block in blocks.blocks_of(target) if self.attach(block, self.around_call, True)]
        if not found:
            raise Declined("the model repeats no block")
        for part in [part for block in found for part in _checkpointed_parts(block)]:
            self.attach(part, self.around_call, is_block=False)
        budget = self.options["memory_budget_mb"]
        self._store = store_for(
            self.device, math.inf if budget is None else budget * _MB, self.auto, self.edits
        )
        for module in target.modules():
            self._store.known.add(module)
        self._keeper, self._back_off = Keeper(), BackOff()
        #: For each kind of block: why it is recomputed, and the bytes that it last kept for each input value.
        self._obstacles: dict[Hashable, str | None] = {}
        self._costs: dict[Hashable, float] = {}
        self._facts: dict[Graph, Repeatable | None] = {}
        #: Of the block that is being called: its kind, its input's values, and whether FSDP has its weights.
        self._present: tuple[Hashable, int, bool] = None, 0, False
        self._round = _Round(is_due=True)
        steps.subscribe(self.edits, lambda _: None, optimizer_begins=self._keeper.before_update)
        compiler.stable_order.acquire(self.edits)
        self.outcome.waiting = self.outcome.watching = True

    def around_call(self, proceed: Proceed, call: Call) -> Any:
        if context.is_recomputing:
            self._round.has_ended = True
            self._store.backward_runs()
            return proceed(call)
        kind, is_reentrant = (call.site.kind, call.inner), not torch.is_grad_enabled()
        is_checkpointed = checkpoint.awaits_backward() if is_reentrant else modes.in_checkpoint()
        if not (is_checkpointed or self._store.is_in_forward):
            return proceed(call)
        shape = _largest_shape(call)
        if not (values := math.prod(shape)) or modes.in_backward():
            return proceed(call)
        self._store.block_begins(kind, shape, is_checkpointed)
        if not (is_checkpointed and self._wants(call, kind, values, is_reentrant)):
            return proceed(call)
        self._present = kind, values, is_managed_by_fsdp(call.module)
        call.users.append(self)
        if not is_reentrant:
            return proceed(call)
        with torch.enable_grad():
            result = proceed(_as_in_recomputation(call))
        return mapped(_detached, result)

    def _wants(self, call: Call, kind: Hashable, values: int, is_reentrant: bool) -> bool:
        if self._round.has_ended:
            self._close_round()
        self._round.checkpointed += 1
        if not (self._round.is_due and self._store.has_room_for(self._costs.get(kind, 0) * values)):
            return False
        if kind not in self._obstacles:
            self._obstacles[kind] = obstacle_in(call.module)
        reason = self._obstacles[kind]
        if not all(module_name(hook).startswith(_PLUMBING_HOOKS) for hook in own_hooks(call.module)):
            reason = "it is hooked"
        elif modes.has_dispatch_mode():
            reason = "its checkpoint is selective"
        elif is_reentrant and modes.has_saved_tensor_hooks():
            reason = "its checkpoint lies within another, or is offloaded"
        if reason:
            self._note(call.label, reason)
        return not (reason or self.device.is_capturing())

    def around_uncaptured(self, proceed: Proceed, obstacle: Obstacle, call: Call) -> Any:
        if obstacle.cause is not Cause.HOOK:
            self._obstacles[call.site.kind, call.inner] = obstacle.reason
        self._note(call.label, obstacle.reason)
        return proceed(call)

    def _note(self, label: str, reason: str) -> None:
        self.outcome.note(f"{label} is recomputed, because {reason}")

    def around_graph(self, run: Run, graph: Graph, /, *inputs: Any) -> Any:
        # A packed graph's inputs are gathered anew in each run, and only the host can compare their values.
        watched = inputs if self.device.is_host else context.packed_inputs or inputs
        if context.is_recomputing:
            first = decided("kept", lambda: None)
            return self._run_again(first, run, graph, inputs, watched) if first else run(*inputs)
        kind, values, has_fsdp = self._present
        if (facts := self._facts_of(graph, inputs)) is None:
            decided("kept", lambda: None)
            return run(*inputs)
        is_in_graph = modes.in_checkpoint()
        kept = (KeptInGraph if is_in_graph else KeptApart)(
            graph, facts, watched, None if has_fsdp else self._keeper
        )
        first = _FirstRun(weakref.ref(kept), kept.holders if is_in_graph else None, facts.may_stop_early)
        decided("kept", lambda: first)
        outputs = kept.run(run, inputs)
        if not is_in_graph:
            checkpoint.keep_until_backward(kept)
        self._costs[kind] = kept.nbytes / values
        self._round.most_held = max(self._round.most_held, self._store.add(kept))
        return outputs

    def _facts_of(self, graph: Graph, inputs: Sequence[Any]) -> Repeatable | None:
        if graph not in self._facts:
            try:
                if not all(is_dense(x) for x in inputs if isinstance(x, Tensor) and x.requires_grad):
                    raise NotRepeatable("it trains a tensor that is not a plain one")
                self._facts[graph] = facts = Repeatable(graph, inputs)
                if facts.written:
                    raise NotRepeatable("it updates a buffer or an argument")
            except NotRepeatable as reason:
                self._facts[graph], self._obstacles[self._present[0]] = None, str(reason)
                self._note(context.capture.method.label, str(reason))
        return self._facts[graph]

    def _run_again(
        self, first: _FirstRun, run: Run, graph: Graph, inputs: Sequence[Any], watched: Sequence[Any]
    ) -> Any:
        if (kept := first.kept()) and self._store.claim(kept):
            if kept.answers(graph, watched):
                self._count_reuse()
                return kept.reuse(inputs)
            kept.drop()
            self._round.refused += 1
            self.outcome.count("refused")
        if first.holders is None:
            return run(*inputs)
        return refill(first.holders, run, inputs, first.may_stop_early)

    def _count_reuse(self) -> None:
        round_, outcome = self._round, self.outcome
        round_.reused += 1
        outcome.calls += 1
        outcome.details |= {"blocks": round_.reused, "kept_mb": round_.most_held / _MB}
        outcome.default_reason = f"{round_.reused} of {round_.checkpointed} checkpointed blocks kept"

    def _close_round(self) -> None:
        round_, outcome = self._round, self.outcome
        if round_.reused or round_.refused:
            self._back_off.record(has_paid=round_.reused > 0)
        if round_.checkpointed and not round_.reused and outcome.calls:
            outcome.details |= {"blocks": 0, "kept_mb": 0.0}
        if dropped := self._store.dropped:
            outcome.details["dropped"] = dropped
        self._round = _Round(self._back_off.is_due())

    def after_step(self) -> None:
        outcome, store = self.outcome, self._store
        if self._round.checkpointed:
            store.room.note_peak()
        if outcome.calls:
            return
        outcome.waiting = self._round.checkpointed > 0 and not store.room.has_measured
        if not self._round.checkpointed:
            outcome.default_reason = "the job checkpoints no block"
        elif "refused" in outcome.details:
            outcome.default_reason = "the recomputation has other inputs or random numbers than forward had"
        elif store.risk:
            outcome.default_reason = f"{store.risk}; set keep_activations=True"
        else:
            outcome.default_reason = "too little memory is free"


PASS = KeepActivations
