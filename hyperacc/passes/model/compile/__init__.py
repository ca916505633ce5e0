"""`compile`: gives each captured graph to a backend of `torch.compile`, and falls back method by method."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from hyperacc.compat.torch import compiler
from hyperacc.forward_context import context, outermost_call
from hyperacc.passes.base import DETERMINISTIC, Declined
from hyperacc.passes.model import blocks
from hyperacc.passes.model.capture import (
    BlockPass,
    Call,
    Cause,
    Graph,
    Obstacle,
    Proceed,
    Run,
    cache_slots,
    hints,
)
from hyperacc.passes.model.compile import regions
from hyperacc.passes.model.compile.backend import Backend
from hyperacc.passes.model.compile.regions import Role
from hyperacc.passes.model.compile.state import CompiledMethod, Runs
from hyperacc.runtime import interception, nested
from hyperacc.runtime.edits import Edits, Shared
from hyperacc.runtime.log import logger

#: A method is hidden once, however many models have it.
_hidden: dict[tuple[type, str], Shared] = {}


def _hide_from_compiler(cls: type, name: str, edits: Edits) -> None:
    owner = interception.definition(cls, name)[0]

    def install(shared: Edits) -> None:
        shared.on_undo(lambda: _hidden.pop((owner, name)))
        shared.set_attribute(owner, name, torch.compiler.disable(vars(owner)[name]))

    _hidden.setdefault((owner, name), Shared(install)).acquire(edits)


class Compile(BlockPass):
    def declines(self, target: nn.Module) -> str | None:
        if reason := super().declines(target):
            return reason
        if self.must_keep_random_draws:
            return DETERMINISTIC
        if self.auto and (reason := self.device.against_compile()):
            return reason
        if not compiler.can_compile_backward_now():
            return "it needs torch 2.10, before which a graph that fails to compile can end the job"
        return None

    def apply(self, target: nn.Module) -> None:
        self._backend = Backend(self)
        self.generates_kernels = self._backend.generates_kernels
        self._compiled: dict[Hashable, CompiledMethod] = {}
        #: The methods other than `forward` that the job has trained through.
        self._trained: set[Hashable] = set()
        self._stood_back = False
        self._limit_compile_threads()
        threshold = "compile_drilldown_threshold"
        found = regions.roles(target, self.options[threshold], not self.options.was_set(threshold))
        repeated = set(map(id, blocks.blocks_of(target)))
        attached = [role for module, role in found if self._attach(module, role, id(module) in repeated)]
        if set(attached) <= {Role.PARENT}:
            raise Declined("no module of the model can be compiled in place")
        compiler.stable_order.acquire(self.edits)
        self.outcome.count("graphs", 0)
        self.outcome.note(f"{self._backend.name}; random masks may differ from stock")
        self.outcome.waiting = True

    def _limit_compile_threads(self) -> None:
        if (workers := self.options["compile_max_parallel"]) is not None:
            config = compiler.inductor_config()
            before = config.compile_threads
            config.compile_threads = workers
            self.edits.on_undo(lambda: setattr(config, "compile_threads", before))

    def _attach(self, module: nn.Module, role: Role, is_block: bool) -> bool:
        around = functools.partial(self._around, role)
        names = [name for name in regions.methods(module) if self.attach(module, around, is_block, name)]
        if names and regions.is_lightning(module):
            for name in ("log", "log_dict"):
                _hide_from_compiler(type(module), name, self.edits)
        return bool(names)

    def _around(self, role: Role, proceed: Proceed, call: Call) -> Any:
        is_outermost = Compile not in context.entered
        if is_outermost and self._backend.cuda_graphs and not context.is_recomputing:
            self._backend.cuda_graphs.model_called()
        runs = self._decide(role, call, is_outermost) if is_outermost or context.compiles else Runs.EAGER
        if runs is None:
            return proceed(call)
        if runs is not Runs.COMPILED:
            with outermost_call(Compile, compiles=runs is Runs.EAGER_PARENT):
                return proceed(call)
        call.users.append(self)
        result = proceed(call)
        self._backend.raise_if_strict()
        return result

    def _decide(self, role: Role, call: Call, is_outermost: bool) -> Runs | None:
        """None for a helper method, whose call leaves the context as it is."""
        site, has_grad = call.site, torch.is_grad_enabled()
        if site.name == regions.GENERATE:
            return Runs.EAGER
        if site.name != "forward" and (site.owner, site.name) not in self._trained:
            # Other methods count once they are trained through, which leaves sampling loops eager.
            if not has_grad:
                return Runs.EAGER
            if not (call.module.training and nested.tensors((call.args, call.kwargs))):
                return None
            self._trained.add((site.owner, site.name))
        if role is Role.PARENT or (role is Role.ENTRY and not is_outermost):
            return Runs.EAGER_PARENT
        if has_grad and call.module in hints.trains_eagerly:
            self._stood_back = True
            return Runs.EAGER_PARENT
        if not has_grad and cache_slots.is_filled(site.cache_slot.get(), call.args, call.kwargs):
            return Runs.EAGER  # a decoding loop, whose shapes change at every call
        if (method := self._compiled.get(key := call.key)) is None:
            self._backend.warm_up()
            prefers_channels_last = call.module in hints.prefers_channels_last
            method = self._compiled[key] = CompiledMethod(
                call.label, self.outcome.note, prefers_channels_last
            )
        if method.was_written_to and method.was_written_to():
            method.fall_back(Runs.EAGER, "its caller writes into its input afterwards")
        method.was_written_to = None
        return method.runs

    def method_options(self, call: Call) -> dict[str, Any]:
        is_whole = call.site.is_block or self.options["compile_fullgraph"]
        return {"fullgraph": is_whole, "dynamic": self.options["compile_dynamic"]}

    def transform(self, graph: GraphModule) -> None:
        self._backend.explain("graph_breaks", compiler.graph_break(graph))
        self._backend.explain("recompiles", (compiler.recompile_cause() or (None, None))[1])

    def compile(self, graph: GraphModule, inputs: Sequence[Any]) -> Run | None:
        return self._backend.compile(self._compiled[context.capture.method.key], graph, list(inputs))

    def around_graph(self, run: Run, graph: Graph, /, *inputs: Any) -> Any:
        # A packed graph is not handed to the eager backend, which would run it as it is.
        is_ours = graph.is_compiled or not self.generates_kernels
        return super().around_graph(run, graph, *inputs) if is_ours else run(*inputs)

    def around_uncaptured(self, proceed: Proceed, obstacle: Obstacle, call: Call) -> Any:
        method, is_demanded = self._compiled[call.key], self.options["compile_fullgraph"]
        is_break = obstacle.cause is Cause.GRAPH_BREAK
        runs = (
            Runs.EAGER if obstacle.cause is Cause.UNFIT or (is_break and is_demanded) else Runs.EAGER_PARENT
        )
        with outermost_call(Compile, compiles=runs is Runs.EAGER_PARENT):
            result = proceed(call)
        self._backend.explain("graph_breaks", obstacle.reason if is_break else None)
        if obstacle.cause is Cause.HOOK:
            self.outcome.note(f"{call.label} runs eagerly while {obstacle.reason}")
        elif is_break and is_demanded:
            method.runs = runs
            self.fault(f"{call.label} runs eagerly, because {obstacle.reason}")
        else:
            method.fall_back(runs, obstacle.reason)
        return result

    def after_step(self) -> None:
        if self._backend.cuda_graphs:
            self._backend.cuda_graphs.step_ended()
        if not self.outcome.waiting:
            return
        self.outcome.waiting = False
        if not self._compiled and self._stood_back:
            self.outcome.delegated = True
            self.outcome.note("modules around lazy logits stay eager, and the model has no others")
        elif not self._compiled:
            self.outcome.note("the first step reached no compiled module")
            logger.warning("[compile] The first step reached no compiled module.")


PASS = Compile
