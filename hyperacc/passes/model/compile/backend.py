"""The backend that torch is given: it judges each captured graph, and has the user's backend compile it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from hyperacc.compat.torch import aot, compiler
from hyperacc.errors import ConfigError, StrictError, summary
from hyperacc.options.kinds import suggestion
from hyperacc.passes.base import Pass
from hyperacc.passes.model.compile import cuda_graphs, graphs
from hyperacc.passes.model.compile.fallback import Graph, autocast_state
from hyperacc.passes.model.compile.state import Place, Region, thread
from hyperacc.runtime.log import logger

_MAX_EXPLANATIONS = 50


def _checked_name(name: str) -> str:
    known = torch.compiler.list_backends(exclude_tags=())
    if name not in known and name.lower() not in known:
        allowed = ", ".join(["eager", "aot_eager", *torch.compiler.list_backends()])
        raise ConfigError(f"compile_backend cannot be {name!r}. Allowed: {allowed}.{suggestion(name, known)}")
    return name if name in known else name.lower()


class Backend:
    def __init__(self, work: Pass) -> None:
        self._work, self._outcome, mode = work, work.outcome, work.options["compile_mode"]
        self.name = _checked_name(work.options["compile_backend"])
        self._training = compiler.compile_backend(self.name, mode)
        # What validation returns is often kept for an epoch, which a CUDA graph's output cannot be.
        self._evaluation = compiler.compile_backend(self.name, cuda_graphs.WITHOUT.get(mode, mode))
        self.cuda_graphs = cuda_graphs.CudaGraphs() if mode in cuda_graphs.WITHOUT else None
        self._limit = compiler.recompile_limit()
        #: torch would swallow or wrap it if it were raised here.
        self.strict_error: StrictError | None = None

    def __call__(self, graph: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        region = thread.region
        assert region is not None
        self._count(region, graph)
        if graphs.has_checkpoint(graph):
            region.fall_back(Place.EAGER, "it has an activation checkpoint inside")
            raise compiler.skip_frame_error()("hyperacc leaves this function eager")
        outputs = graphs.Outputs(graph)
        if outputs.are_chained:
            region.fall_back(Place.BETWEEN, "one of its results is computed from another")
        if region.place is not Place.COMPILED:
            return graph.forward
        fingerprint = graphs.fingerprint(graph, inputs)
        key = fingerprint, autocast_state(inputs), torch.is_grad_enabled()
        if fingerprint is None or key not in region.graphs:
            if (compiled := self._compile(region, graph, inputs)) is None:
                return graph.forward
            region.graphs[key] = Graph(graph, inputs, outputs, compiled, region, self.cuda_graphs)
        return region.graphs[key]

    def _compile(self, region: Region, graph: GraphModule, inputs: list[Any]) -> Callable[..., Any] | None:
        backend = self._training if torch.is_grad_enabled() else self._evaluation
        layout = self._work.report.features["channels_last"]
        wants_layout = layout.waiting or layout.delegated or layout.calls > 0
        try:
            with compiler.while_compiling, aot.no_donation, compiler.channels_last(wants_layout):
                compiled = backend(graph, inputs)
        except compiler.restart_error():
            raise  # torch's own request to trace again
        except Exception as error:
            region.place = Place.EAGER
            try:
                self._work.fault(f"{region.label} runs eagerly, because compiling failed ({summary(error)})")
            except StrictError as strict:
                self.strict_error = strict
            return None
        self._outcome.count("graphs")
        if operators := graphs.own_operators(graph):
            self._outcome.details["operators"] = sorted(
                {*operators, *self._outcome.details.get("operators", ())}
            )
        return compiled

    def _count(self, region: Region, graph: GraphModule) -> None:
        """torch's limit would count all the blocks together, so each gets its own here."""
        self._list_event("graph_breaks", "graph break", compiler.graph_break(graph))
        if recompile := compiler.recompile_cause():
            code, cause = recompile
            self._list_event("recompiles", "recompile", cause)
            region.compilations[code, thread.module] += 1
            if region.compilations[code, thread.module] >= self._limit:
                region.fall_back(Place.EAGER, f"{code.co_name} keeps recompiling: {cause}")

    def _list_event(self, key: str, label: str, event: str | None) -> None:
        if event and self._work.options["compile_explain"]:
            listed = self._outcome.details.setdefault(key, [])
            if event not in listed and len(listed) < _MAX_EXPLANATIONS:
                listed.append(event)
                logger.info("[compile] %s: %s", label, event)
