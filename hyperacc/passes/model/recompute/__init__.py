"""`recompute`: where a step's activations would not fit, backward computes some blocks again."""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc.compat.torch import compiler, modes
from hyperacc.compat.torch.optim import graph_nodes_made
from hyperacc.compat.torch.tensors import version_counter
from hyperacc.guard import probe
from hyperacc.passes.base import Declined, Pass, counted
from hyperacc.passes.model import blocks
from hyperacc.passes.model.recompute import costs, replay
from hyperacc.passes.model.recompute.arguments import tensors_in
from hyperacc.passes.model.recompute.planner import Planner, Round
from hyperacc.runtime import interception

Call = Callable[..., Any]

_MB = 1 << 20
#: The share of the free memory that activations may take. The rest is for the allocator's gaps.
_USABLE = 0.9
#: A step that needs less than this share of its budget is not followed, until an input grows.
_ROOMY = 0.5
#: Steps after which it is followed once more, since the job may have taken other memory.
_LOOK_AGAIN = 64


class _Thread(threading.local):
    #: In a call of the model: the numbers of the graph nodes that each block has made. Otherwise None.
    block_nodes: list[range] | None = None
    has_measured = False


_thread = _Thread()


class _Backward:
    """The hook by which a round learns of its backward pass. It dies with a graph that has none."""

    has_run = False

    def __call__(self, _: object) -> None:
        self.has_run = True


def _is_out_of_reach() -> bool:
    """A checkpoint around the block could not be told what was decided within."""
    if not torch.is_grad_enabled() or compiler.is_running() or probe.is_running():
        return True
    return modes.is_transformed() or modes.in_backward() or modes.in_checkpoint()


class Recompute(Pass):
    def declines(self, target: nn.Module) -> str | None:
        if any(map(compiler.is_compiled, target.modules())):
            return "the model is already compiled"
        if self.auto and self.options["memory_budget_mb"] is None and not self.device.tells_free_memory:
            return f"the free memory of {self.device.kind} is not known; set memory_budget_mb"
        return None

    def apply(self, target: nn.Module) -> None:
        found = [block for block in blocks.blocks_of(target) if interception.can_intercept(block)]
        found = [block for block in found if not interception.is_intercepted(block, self.name)]
        if not found:
            raise Declined("the model repeats no block")
        kinds = [blocks.kind_of(block) for block in found]
        self._planner, self._habits = Planner(kinds), {kind: replay.Habits() for kind in kinds}
        self._obstacles: dict[Hashable, str | None] = {}
        self._round: Round | None = None
        self._backward: Callable[[], _Backward | None] = lambda: None
        #: The latest block's habits, and a test of whether its input has been written to since.
        self._latest: tuple[replay.Habits, Callable[[], bool]] | None = None
        self._is_roomy = self._has_warned = self._has_graph = False
        self._steps, self._host_budget = 0, 0.0
        self._takes_all = not self.auto and self.options["memory_budget_mb"] is None
        for block, kind in zip(found, kinds, strict=True):
            interception.intercept(
                block, "forward", self.name, functools.partial(self._block, kind), self.edits
            )
        self._intercept_parents(target, set(map(id, found)))
        self._look_outside(target, {id(part) for block in found for part in block.modules()})
        self.outcome.waiting = self.outcome.watching = True

    def _intercept_parents(self, model: nn.Module, found: set[int]) -> None:
        for module in model.modules():
            is_parent = id(module) not in found and any(id(inner) in found for inner in module.modules())
            is_free = not (blocks.is_wrapper(module) or interception.is_intercepted(module, self.name))
            if is_parent and is_free and interception.can_intercept(module):
                interception.intercept(module, "forward", self.name, self._parent, self.edits)

    def _look_outside(self, model: nn.Module, inside: set[int]) -> None:
        weights = [p for p in model.parameters() if p.requires_grad and not nn.parameter.is_lazy(p)]
        self._weight_bytes = sum(p.numel() * p.element_size() for p in weights)
        tables = {m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)}
        layers = [m for m in model.modules() if isinstance(m, nn.Linear) and id(m) not in inside]
        if heads := [m for m in layers if m.out_features in tables and m.in_features]:
            head = heads[-1]
            in_chunks = interception.is_intercepted(head, "ignored_labels")
            self._planner.expect_head(head.in_features, head.out_features, in_chunks)

    def _budget(self) -> float:
        if (given := self.options["memory_budget_mb"]) is not None:
            return given * _MB
        if not self.device.is_host:
            return _USABLE * self.device.free_bytes()
        # The heap keeps what earlier steps have freed, so only the first can tell. Gradients and the
        # optimizer's state are still to come then.
        self._host_budget = self._host_budget or _USABLE * self.device.free_bytes() - 3 * self._weight_bytes
        return self._host_budget

    def _parent(self, proceed: Call, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _thread.block_nodes is not None or _is_out_of_reach():
            return proceed(model, *args, **kwargs)
        _thread.block_nodes, _thread.has_measured, first = [], False, graph_nodes_made()
        try:
            result = proceed(model, *args, **kwargs)
            if _thread.has_measured and self._round and self._round.calls:
                outside = costs.around_blocks(model, result, first, _thread.block_nodes)
                self._planner.outside = outside / self._round.calls[0][1]
            return result
        finally:
            _thread.block_nodes = None

    def _block(self, kind: Hashable, proceed: Call, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        x = None if _is_out_of_reach() else next(tensors_in((args, kwargs), 3), None)
        if (
            x is None
            or type(x) is not Tensor
            or x.layout is not torch.strided
            or x.is_nested
            or not x.numel()
        ):
            return proceed(block, *args, **kwargs)
        size, habits = x.nbytes, self._habits[kind]
        if self._is_roomy and self._planner.knows(kind, size):
            return proceed(block, *args, **kwargs)
        self._is_roomy = False
        round_ = self._current_round()
        self._watch_input(habits, x)
        first = graph_nodes_made()
        is_wanted = self._takes_all or self._planner.must_recompute(round_, kind, size)
        is_recomputed = is_wanted and self._may_recompute(kind, block, x)
        if is_recomputed:
            result = replay.checkpointed(proceed, block, x, args, kwargs, habits)
            self.outcome.calls += 1
        elif self._planner.knows(kind, size):
            result = proceed(block, *args, **kwargs)
        else:
            call = functools.partial(proceed, block, *args, **kwargs)
            result, cost = costs.measured(call, block, x, (args, kwargs))
            self._planner.learn(kind, cost)
            _thread.has_measured = True
        self._planner.record(round_, kind, size, is_recomputed)
        if _thread.block_nodes is not None:
            _thread.block_nodes.append(range(first, graph_nodes_made()))
        self._await_backward(result)
        return result

    def _watch_input(self, habits: replay.Habits, x: Tensor) -> None:
        """A block or its caller may write to the input, which then has to be copied."""
        if self._latest:
            earlier, was_written = self._latest
            earlier.input_is_written = earlier.input_is_written or was_written()
        reference, version = weakref.ref(x), version_counter(x)
        self._latest = habits, lambda: (t := reference()) is not None and version_counter(t) != version

    def _may_recompute(self, kind: Hashable, block: nn.Module, x: Tensor) -> bool:
        if kind not in self._obstacles:
            self._obstacles[kind] = replay.obstacle(block)
        obstacle = self._obstacles[kind] or ("has a hook within" if replay.has_foreign_hooks(block) else None)
        if block.training and vars(block).get("gradient_checkpointing"):
            obstacle = "has a checkpoint of its own"
        if obstacle:
            self.outcome.note(f"{type(block).__name__} is not recomputed, because it {obstacle}")
        return not obstacle and (x.requires_grad or any(p.requires_grad for p in block.parameters()))

    def _await_backward(self, result: object) -> None:
        if self._backward() is None:
            node = next((y.grad_fn for y in tensors_in(result, 2) if y.grad_fn is not None), None)
            if node is not None:
                node.register_prehook(hook := _Backward())
                self._backward = weakref.ref(hook)
                self._has_graph = True

    def _current_round(self) -> Round:
        if self._round and self._has_graph and ((hook := self._backward()) is None or hook.has_run):
            self._close_round()
        if self._round is None:
            self._round, self._has_graph = Round(math.inf if self._takes_all else self._budget()), False
        return self._round

    def _close_round(self) -> None:
        round_, self._round, self._backward = self._round, None, lambda: None
        if not (round_ and round_.calls):
            return
        outcome, (demand, least) = self.outcome, self._planner.close(round_)
        outcome.details["blocks"] = round_.recomputed
        if round_.recomputed:
            outcome.default_reason = f"{round_.recomputed} of {counted(len(round_.calls), 'block')}"
        if self._takes_all:
            return
        outcome.details |= {"activations_mb": demand / _MB, "budget_mb": round_.budget / _MB}
        self._is_roomy = demand < _ROOMY * round_.budget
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
        self._steps += 1
        self._close_round()
        if self._steps == 1 or self._steps % _LOOK_AGAIN == 0:  # the optimizer makes its state in the first
            self._is_roomy = False


PASS = Recompute
