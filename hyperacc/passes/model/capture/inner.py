"""A graph that a pass has made from a captured one, with inputs of its own. The other passes act on it.

Its sizes are not those that Dynamo has guarded on. So for a backend with kernels of its own, it is captured
in its turn.
"""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule

from hyperacc.compat.torch import compiler
from hyperacc.forward_context import context
from hyperacc.passes.model.capture import fusion
from hyperacc.passes.model.capture.graph import Graph
from hyperacc.passes.model.capture.method import CapturedMethod, NotCaptured, run_graph


class InnerGraph:
    """Make it while the outer graph is being compiled, and call it while that runs."""

    def __init__(self, module: GraphModule) -> None:
        outer: CapturedMethod = context.capture.method
        fusion.insert_fused_operators(module)
        compiler.generate_code(module)
        self._graph, self._method = Graph(module, module.forward, is_compiled=False), None
        if any(work.generates_kernels for work in outer.inner_passes):
            options = {"fullgraph": True, "dynamic": True}
            self._method = CapturedMethod(
                _without_module(module), outer.label, outer.key, outer.inner_passes, options
            )

    def __call__(self, *inputs: Any) -> Any:
        capture = context.capture
        if self._method and not self._method.obstacle:
            try:
                return self._method.run(None, inputs, {}, None, capture.inner_users)
            except NotCaptured as failure:
                self._method.obstacle = failure.obstacle
        return run_graph(self._graph, capture.inner_users, inputs)


def _without_module(module: GraphModule) -> Any:
    forward = type(module).forward
    return lambda _, *inputs: forward(module, *inputs)
