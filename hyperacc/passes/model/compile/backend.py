"""Hands a captured graph to the backend that the user has named, and tells the report of it."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule

from hyperacc.compat.torch import aot, compiler
from hyperacc.errors import ConfigError, StrictError, summary
from hyperacc.options.kinds import suggestion
from hyperacc.passes.base import Pass
from hyperacc.passes.model.capture.graph import Run, all_nodes
from hyperacc.passes.model.compile import cuda_graphs
from hyperacc.passes.model.compile.fallback import CompiledGraph
from hyperacc.passes.model.compile.outputs import Outputs
from hyperacc.passes.model.compile.state import CompiledMethod, Runs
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
        #: The backend "eager" runs the graph itself, which then has our fused operators in it.
        self.generates_kernels = self.name != "eager"
        #: torch would swallow or wrap it if it were raised while compiling.
        self._strict_error: StrictError | None = None

    def warm_up(self) -> None:
        if self._work.device.is_host and self.name == "inductor":
            compiler.probe_cpu_meanwhile()

    def compile(self, method: CompiledMethod, graph: GraphModule, inputs: list[Any]) -> Run | None:
        if not self.generates_kernels:
            self._count(graph)
            return graph.forward
        outputs = Outputs(graph)
        if outputs.chained:
            method.fall_back(Runs.EAGER_PARENT, "one of its results is computed from another")
        if method.runs is not Runs.COMPILED:
            return None
        backend = self._training if torch.is_grad_enabled() else self._evaluation
        try:
            with (
                compiler.while_compiling,
                aot.no_donation,
                compiler.channels_last(method.prefers_channels_last),
            ):
                compiled = backend(graph, inputs)
        except compiler.restart_error():
            raise  # torch's own request to trace again
        except Exception as error:
            method.runs = Runs.EAGER
            try:
                self._work.fault(f"{method.label} runs eagerly, because compiling failed ({summary(error)})")
            except StrictError as strict:
                self._strict_error = strict
            return None
        self._count(graph)
        return CompiledGraph(graph, inputs, outputs, compiled, method, self.cuda_graphs)

    def raise_if_strict(self) -> None:
        if error := self._strict_error:
            self._strict_error = None
            raise error

    def _count(self, graph: GraphModule) -> None:
        self._outcome.count("graphs")
        targets = (node.target for node in all_nodes(graph))
        if ours := {str(t).split(".")[1] for t in targets if getattr(t, "namespace", None) == "hyperacc"}:
            self._outcome.details["operators"] = sorted({*ours, *self._outcome.details.get("operators", ())})

    def explain(self, key: str, event: str | None) -> None:
        """Lists a graph break or a recompile, under `compile_explain`."""
        if event and self._work.options["compile_explain"]:
            listed = self._outcome.details.setdefault(key, [])
            if event not in listed and len(listed) < _MAX_EXPLANATIONS:
                listed.append(event)
                logger.info("[compile] %s: %s", key.removesuffix("s").replace("_", " "), event)
