"""Intercepts the calls of blocks, once for all the features that change them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from hyperacc.compat import transformers
from hyperacc.compat.torch import compiler
from hyperacc.compat.torch.modules import hooks_within
from hyperacc.forward_context import context, decided, is_checkpointed, needs_original_ops
from hyperacc.options.table import RANKS
from hyperacc.passes.base import Declined, Pass
from hyperacc.passes.model import blocks
from hyperacc.passes.model.capture import cache_slots
from hyperacc.passes.model.capture.graph import Graph, Run
from hyperacc.passes.model.capture.method import CapturedMethod, Cause, NotCaptured, Obstacle
from hyperacc.passes.model.deferred.tensor import as_plain
from hyperacc.runtime import interception
from hyperacc.runtime.edits import Edits
from hyperacc.runtime.weak import WeakIdDict


@dataclass(slots=True)
class Call:
    """One call of a module's method, on its way through the passes."""

    site: Site
    #: The method as it runs without a graph. It takes the module first.
    eager: Callable[..., Any]
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: The function that the method hands to its own activation checkpoint, if this is a call of that.
    inner: Callable[..., Any] | None = None
    #: The passes that have a use for this call's graph. Each adds itself.
    users: list[BlockPass] = field(default_factory=list)

    @property
    def key(self) -> Hashable:
        """Equal for calls that may share their graphs."""
        return self.site.kind, self.site.name, self.inner, torch.is_grad_enabled()

    @property
    def label(self) -> str:
        return f"{type(self.module).__name__}.{self.site.name}"

    def run_eagerly(self) -> Any:
        return self.eager(self.module, *self.args, **self.kwargs)


Proceed = Callable[[Call], Any]
Around = Callable[[Proceed, Call], Any]


class BlockPass(Pass):
    """A feature that acts on captured graphs. By default it acts on every call of the repeated blocks."""

    #: A backend with kernels of its own must see the model's own operators, and not our fused ones.
    generates_kernels = False
    #: False if `transform` and `compile` do nothing, so that the pass can use another one's graphs.
    changes_graph = True
    #: Its `compile` gives a function that runs an `InnerGraph`, on which the other passes then act.
    has_inner_graph = False

    @functools.cached_property
    def methods(self) -> dict[Hashable, CapturedMethod]:
        """What has been captured for calls whose first user this pass is."""
        return {}

    def declines(self, target: nn.Module) -> str | None:
        return "the model is already compiled" if any(map(compiler.is_compiled, target.modules())) else None

    def apply(self, target: nn.Module) -> None:
        if not [block for block in blocks.blocks_of(target) if self.attach(block, self.around_call, True)]:
            raise Declined("the model repeats no block")

    def attach(self, module: nn.Module, around: Around, is_block: bool, name: str = "forward") -> bool:
        """Sends the method's calls through `around`. False if they cannot be, or already are."""
        if not interception.can_intercept(module, name):
            return False
        sites = _sites.setdefault(module, {})
        site = sites.get(name) or sites.setdefault(name, Site(module, name))
        return site.add(module, self, around, is_block)

    def around_call(self, proceed: Proceed, call: Call) -> Any:
        """Decides whether the pass has a use for this call's graph."""
        call.users.append(self)
        return proceed(call)

    def around_capture(self, run: Callable[[Any, Any], Any], call: Call) -> Any:
        """For a pass with an inner graph: surrounds Dynamo's call, which is `run(args, kwargs)`."""
        raise NotImplementedError

    def without_graph(self, obstacle: Obstacle, call: Call) -> None:
        """For a pass with an inner graph: the call goes on as if the pass had no use for it."""

    def transform(self, graph: GraphModule) -> None:
        """Edits a newly captured graph in place."""

    def compile(self, graph: GraphModule, inputs: Sequence[Any]) -> Run | None:
        """What runs the graph once all the passes have transformed it. With None, it runs itself."""
        return None

    def around_graph(self, run: Run, graph: Graph, /, *inputs: Any) -> Any:
        """Surrounds each run of a graph. A call counts once, even if it has several graphs or replays one."""
        self.outcome.calls += not context.capture.has_run_graph
        return run(*inputs)

    def around_uncaptured(self, proceed: Proceed, obstacle: Obstacle, call: Call) -> Any:
        """Surrounds a call that the pass had a use for, but which has no graph."""
        self.outcome.note(f"{call.label} runs as it is, because {obstacle.reason}")
        return proceed(call)

    def method_options(self, call: Call) -> dict[str, Any]:
        """Keywords for `torch.compile`."""
        return {}


@dataclass(slots=True)
class _Decision:
    """What a recomputation must repeat of a call. `method` is None once capturing has failed."""

    method: CapturedMethod | None
    users: list[BlockPass]
    #: The block's hooks have nothing to collect, so Dynamo need not see whether the model collects anything.
    hides_collector: bool = False


class Site:
    """One method of one module. It does not refer to the module."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.name, self.kind, self.cache_slot = name, blocks.kind_of(module), cache_slots.Slot(module)
        #: The class that defines the method. FSDP2 later gives the module a subclass.
        self.owner = interception.definition(type(module), name)[0]
        self.is_block = False
        self._arounds: dict[BlockPass, Around] = {}
        self._chain: Proceed = _run
        self._edits = Edits()

    def add(self, module: nn.Module, work: BlockPass, around: Around, is_block: bool) -> bool:
        if any(other.name == work.name for other in self._arounds):
            return False
        if not self._arounds:
            interception.intercept(module, self.name, "capture", self._called, self._edits)
        self.is_block |= is_block and self.name == "forward"
        self._arounds[work] = around
        self._link()
        work.edits.on_undo(lambda: self._remove(work))
        return True

    def _remove(self, work: BlockPass) -> None:
        del self._arounds[work]
        self._link()
        if not self._arounds:
            self._edits.undo()

    def _link(self) -> None:
        """The pass with the first row is asked first, whichever was applied first."""
        chain: Proceed = _run
        for work in sorted(self._arounds, key=lambda work: -RANKS[work.name]):
            chain = functools.partial(self._arounds[work], chain)
        self._chain = chain

    def _called(self, eager: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if context.capture or needs_original_ops():
            return eager(module, *args, **kwargs)
        may_checkpoint = self.is_block and torch.is_grad_enabled()
        if may_checkpoint and transformers.checkpoints_itself(module, self.owner, self.name):
            # Few layers can be traced through their checkpoint, so the function inside it is captured.
            with transformers.around_checkpointed(module, self._inner_called):
                return eager(module, *args, **kwargs)
        return self._chain(Call(self, eager, module, args, kwargs))

    def _inner_called(
        self, inner: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        return self._chain(Call(self, inner, module, args, kwargs, inner))


_sites: WeakIdDict[nn.Module, dict[str, Site]] = WeakIdDict()


def _run(call: Call) -> Any:
    """The end of the passes' chain: runs the graph if one is wanted and can be had, and else the method."""
    # A recomputation repeats its forward pass's decision, even if the method has been given up since.
    decision = decided("blocks", lambda: _Decision(None, call.users))
    return _run_as_decided(
        call, decision, None if decision.users is not call.users else _decide(call, decision)
    )


def _decide(call: Call, decision: _Decision) -> Obstacle | None:
    method = _method_for(call) if call.users else None
    obstacle = (
        (method.obstacle or method.obstacle_in_checkpoint() or _hooked(call, decision)) if method else None
    )
    if obstacle and _drop_outer_pass(call, obstacle):
        return _decide(call, decision)
    decision.method = None if obstacle else method
    return obstacle


def _outer_pass(users: Sequence[BlockPass]) -> BlockPass | None:
    return next((work for work in users if work.has_inner_graph), None)


def _drop_outer_pass(call: Call, obstacle: Obstacle) -> bool:
    """The other passes may still have a use for the block's own graph."""
    if outer := _outer_pass(call.users):
        outer.without_graph(obstacle, call)
        call.users.remove(outer)
    return outer is not None


def _run_as_decided(call: Call, decision: _Decision, obstacle: Obstacle | None) -> Any:
    if (method := decision.method) is None:
        return _run_uncaptured(call, obstacle) if obstacle else call.run_eagerly()

    def run(args: Any, kwargs: Any) -> Any:
        return method.run(call.module, args, kwargs, call.site.cache_slot.get(), decision.users)

    try:
        with (
            context.stock_layout() if context.stock_layout else contextlib.nullcontext(),
            transformers.collecting_nothing() if decision.hides_collector else contextlib.nullcontext(),
        ):
            if outer := _outer_pass(decision.users):
                return outer.around_capture(run, call)
            return run([*map(as_plain, call.args)], {name: as_plain(x) for name, x in call.kwargs.items()})
    except NotCaptured as failure:
        decision.method, obstacle = None, method.obstacle or failure.obstacle
    # Tracing fails before any of the call has run, so nothing is repeated. If the cause was an error of the
    # job's own, this raises it as stock does, and the next call is traced again.
    if _drop_outer_pass(call, obstacle):
        result = _run_as_decided(call, decision, _decide(call, decision))
    else:
        result = _run_uncaptured(call, obstacle)
    method.obstacle = obstacle
    return result


def _run_uncaptured(call: Call, obstacle: Obstacle) -> Any:
    proceed: Proceed = Call.run_eagerly
    for work in reversed(call.users):
        proceed = functools.partial(work.around_uncaptured, proceed, obstacle)
    return proceed(call)


def _method_for(call: Call) -> CapturedMethod:
    passes = tuple(work for work in call.users if work.changes_graph) or tuple(call.users)
    methods, key = passes[0].methods, (call.key, passes)
    if key not in methods:
        options = {"fullgraph": True}
        for work in [outer] if (outer := _outer_pass(passes)) else passes:
            options |= work.method_options(call)
        function = call.inner or vars(call.site.owner)[call.site.name]
        methods[key] = CapturedMethod(function, call.label, call.key, passes, options)
    return methods[key]


def _hooked(call: Call, decision: _Decision) -> Obstacle | None:
    """Dynamo overlooks some hooks, and would hand the others values that are not the real call's.

    Those with which transformers collects outputs can be captured, but not while they collect inside a
    checkpoint. They are idle in its recomputation, so Dynamo would trace again, and the new graph might save
    other tensors. An inner graph is the same either way.
    """
    if not (hooks := hooks_within(call.module)):
        return None
    if all(map(transformers.collects_outputs, hooks)):
        decision.hides_collector = not any(map(transformers.is_collecting, hooks))
        if decision.hides_collector or _outer_pass(call.users) or not is_checkpointed():
            return None
    return Obstacle(Cause.HOOK, "a module within it is hooked")
