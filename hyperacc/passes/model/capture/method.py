"""One method of equal modules under Dynamo: its entry point, Dynamo's backend for it, and its graphs."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch.fx import GraphModule

from hyperacc import compat
from hyperacc.compat import transformers
from hyperacc.compat.torch import checkpoint, compiler, module_calls
from hyperacc.forward_context import context, is_checkpointed, updated
from hyperacc.passes.model.capture import cache_slots, fusion, graph
from hyperacc.passes.model.capture.graph import Graph, Run
from hyperacc.runtime import interception


class Cause(enum.Enum):
    #: A hook, which may be removed again.
    HOOK = enum.auto()
    #: Code that Dynamo cannot put into one graph.
    GRAPH_BREAK = enum.auto()
    #: Graphs that cannot be used: they keep changing, or would not compute as stock does.
    UNFIT = enum.auto()


class Obstacle(NamedTuple):
    """Why a call has no graph. The reason follows the word "because"."""

    cause: Cause
    reason: str


#: Their globals are set and put back within a call, or collect outputs only in a forward pass.
_BOOKKEEPING = ("kernels.", transformers.OUTPUT_HOOKS)
_NO_GRAPH = Obstacle(Cause.GRAPH_BREAK, "torch captured no graph in it")


class NotCaptured(Exception):
    """Raised before any of the call has run."""

    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


@dataclass(slots=True)
class Capture:
    """The forward context's record of the captured call that is running."""

    method: CapturedMethod
    #: The id of the module.
    module: int
    #: The `BlockPass`es that surround the runs of its graph.
    users: Sequence[Any]
    #: Those that surround the runs of an `InnerGraph` instead.
    inner_users: Sequence[Any] = ()
    has_run_graph: bool = False
    #: For an inner graph's call: gets the graph that ran, with its inputs and its outputs.
    observer: Callable[[Graph, Sequence[Any], Any], None] | None = None


def changes_state() -> bool:
    """Inside a backend: True if the traced call changes Python state."""
    return compiler.changes_state(apart_from=_BOOKKEEPING)


def _entry(function: Callable[..., Any], label: str, is_whole: bool) -> Callable[..., Any]:
    """The function for Dynamo, which keeps graphs on the code object. So each method gets its own."""

    def entry(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_whole and not torch.compiler.is_compiling():
            raise NotCaptured(_NO_GRAPH)
        return function(module, *args, **kwargs)

    return interception.own_code(entry, label)


class CapturedMethod:
    def __init__(
        self,
        function: Callable[..., Any],
        label: str,
        key: Hashable,
        passes: Sequence[Any],
        options: Any,
        is_inner: bool = False,
    ) -> None:
        self.label, self.key = label, key
        outer = [work for work in passes if work.has_inner_graph]
        self._passes = outer or passes
        #: Where a pass runs a graph of its own making, the others get that one.
        self.inner_passes = [work for work in passes if work not in self._passes]
        #: Without this, Dynamo may cut the method into several graphs, with Python between them.
        self._is_whole: bool = options["fullgraph"]
        self.marks_fusions = self._is_whole and not any(work.generates_kernels for work in passes)
        #: Once it is set, no later call is captured.
        self.obstacle: Obstacle | None = None
        self._changes_state = self._reads_grad_mode = False
        #: How often each function has been traced again for each module.
        self._recompiles: collections.Counter[Hashable] = collections.Counter()
        #: Its graphs with static shapes, by their fingerprints.
        self._graphs: dict[Hashable, Graph] = {}
        if reason := compat.missing("capture"):
            self.obstacle = Obstacle(Cause.GRAPH_BREAK, reason)
            return
        self._limit = compiler.recompile_limit()
        entry = _entry(function, label, self._is_whole)
        self._compiled = torch.compile(entry, backend=self, **options)
        self._settings = compiler.with_symbolic_sizes if outer or is_inner else contextlib.nullcontext()
        #: It raises `NotCaptured` unless a graph's guards hold. Then the costly settings are not needed.
        self._known = compiler.without_tracing(entry) if self._is_whole else None

    def run(
        self,
        module: Any,
        args: Any,
        kwargs: Any,
        slot: int | None,
        users: Sequence[Any],
        observer: Any = None,
    ) -> Any:
        inner_users = [work for work in users if not work.has_inner_graph]
        is_outer = len(inner_users) < len(users)
        capture = Capture(self, id(module), () if is_outer else users, inner_users, observer=observer)
        try:
            with updated(capture=capture):
                result = module_calls.unpatched(
                    cache_slots.with_stand_in, self._call, slot, (module, *args), kwargs
                )
        except Exception as error:
            if capture.has_run_graph or not (self._is_whole and compiler.is_tracing_error(error)):
                raise
            reason = f"it is not one graph ({compiler.failure(error)})"
            raise NotCaptured(Obstacle(Cause.GRAPH_BREAK, reason)) from None
        if not capture.has_run_graph:
            self.obstacle = self.obstacle or _NO_GRAPH
        return result

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._known:
            with contextlib.suppress(NotCaptured):
                return self._known(*args, **kwargs)
        on_errors = contextlib.nullcontext() if self._is_whole else compiler.eager_on_errors
        with compiler.while_tracing, self._settings, on_errors:
            return self._compiled(*args, **kwargs)

    def __call__(self, traced: GraphModule, inputs: list[Any]) -> Run:
        """The backend: Dynamo calls it with each graph that it has captured, and runs the result."""
        if graph.has_checkpoint(traced):
            # A captured checkpoint updates buffers once where stock does twice, and without a compiler
            # behind it, it draws other dropout masks in backward.
            self.give_up(Cause.UNFIT, "it has an activation checkpoint inside")
        if graph.has_python_in_backward(traced):
            self.give_up(Cause.GRAPH_BREAK, "its backward pass may read Python values")
        if any(map(compiler.loses_its_gradient, graph.all_nodes(traced))):
            self.give_up(
                Cause.GRAPH_BREAK, "this version of torch would lose an autograd.Function's gradient"
            )
        self._changes_state |= changes_state()
        self._reads_grad_mode |= graph.reads_grad_mode()
        if obstacle := self.obstacle_in_checkpoint():
            self.give_up(*obstacle)
        self._count_recompile()
        for work in self._passes:
            work.transform(traced)
        # Dynamo traces equal blocks apart if it has guarded on something that the graph does not show.
        fingerprint = graph.fingerprint(traced, inputs)
        found = self._graphs.get(fingerprint) or self._finished(traced, inputs)
        if fingerprint is not None:
            self._graphs[fingerprint] = found
        return functools.partial(_run_captured, found)

    def obstacle_in_checkpoint(self) -> Obstacle | None:
        """For a call in the forward pass of one of the job's checkpoints."""
        if not (self._changes_state or self._reads_grad_mode) or context.is_recomputing:
            return None
        # torch ends a recomputation inside the graph, before Dynamo would have repeated the changes.
        if self._changes_state and is_checkpointed():
            return Obstacle(Cause.UNFIT, "it changes Python state inside a checkpoint")
        # `keep_activations` has turned gradients on, which a reentrant checkpoint's forward pass has not.
        if self._reads_grad_mode and torch.is_grad_enabled() and checkpoint.awaits_backward():
            return Obstacle(Cause.UNFIT, "it asks whether gradients are on")
        return None

    def give_up(self, cause: Cause, reason: str) -> NoReturn:
        self.obstacle = Obstacle(cause, reason)
        raise compiler.skip_frame_error()("hyperacc leaves this function eager")

    def _finished(self, traced: GraphModule, inputs: list[Any]) -> Graph:
        if not self._passes[0].has_inner_graph:
            fusion.insert_fused_operators(traced)
            compiler.generate_code(traced)
        compiled = (work.compile(traced, inputs) for work in self._passes if not self.obstacle)
        run = next(filter(None, compiled), None)
        return Graph(traced, run or traced.forward, is_compiled=run is not None)

    def _count_recompile(self) -> None:
        """torch's own limit would count all the blocks together, although each may need its own graph."""
        if recompile := compiler.recompile_cause():
            code, cause = recompile
            self._recompiles[code, context.capture.module] += 1
            if self._recompiles[code, context.capture.module] >= self._limit:
                self.obstacle = Obstacle(Cause.UNFIT, f"{code.co_name} keeps recompiling: {cause}")


def run_graph(found: Graph, users: Sequence[Any], inputs: Sequence[Any]) -> Any:
    run = found.run
    for work in users:
        run = functools.partial(work.around_graph, run, found)
    return run(*inputs)


def _run_captured(found: Graph, /, *inputs: Any) -> Any:
    capture = context.capture
    try:
        outputs = run_graph(found, capture.users, inputs)
        if capture.observer:
            capture.observer(found, inputs, outputs)
        return outputs
    finally:
        capture.has_run_graph = True
