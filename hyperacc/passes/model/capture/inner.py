"""A graph that a pass has made from a captured one, with inputs of its own. The other passes act on it.

Its sizes are not those that Dynamo has guarded on. So for a backend with kernels of its own, it is captured
in its turn.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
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
                _without_module(module), outer.label, outer.key, outer.inner_passes, options, is_inner=True
            )

    @property
    def is_compiled(self) -> bool:
        return self._method is not None

    def __call__(self, inputs: Sequence[Any], shortcuts: dict[object, Any]) -> Any:
        """The calls that share `shortcuts` must have inputs of equal sizes, as the blocks of one batch do.

        The outer graph's guards vouch for all else, so only the first such call needs Dynamo's.
        """
        users = context.capture.inner_users
        if shortcut := shortcuts.get(self):
            return shortcut(inputs, users)
        if self._method and not self._method.obstacle:
            seen: list[Any] = []
            try:
                results = self._method.run(None, inputs, {}, None, users, lambda *run: seen.extend(run))
            except NotCaptured as failure:
                self._method.obstacle = failure.obstacle
            else:
                shortcuts[self] = _Shortcut.of(inputs, results, *seen) if seen else None
                return results
        return run_graph(self._graph, users, inputs)


class _Shortcut(NamedTuple):
    """What Dynamo did in one call: which graph it ran, and how it ordered the inputs and the outputs."""

    graph: Graph
    #: The graph's inputs that every call shares, and the places of the others among the call's.
    shared: list[Any]
    places: dict[int, int]
    results: list[int]

    @classmethod
    def of(
        cls, given: Sequence[Any], results: Any, graph: Graph, inputs: Any, outputs: Any
    ) -> _Shortcut | None:
        tensors = [x for x in given if isinstance(x, Tensor)]
        where, made = {id(x): i for i, x in enumerate(given)}, {id(y): i for i, y in enumerate(outputs)}
        # One tensor in two places, such as a tied weight, may be two in the next block.
        if len(set(map(id, tensors))) < len(tensors) or not all(id(y) in made for y in results):
            return None
        places = {i: where[id(x)] for i, x in enumerate(inputs) if isinstance(x, Tensor) and id(x) in where}
        shared = [None if i in places else x for i, x in enumerate(inputs)]
        return cls(graph, shared, places, [made[id(y)] for y in results])

    def __call__(self, given: Sequence[Any], users: Sequence[Any]) -> Any:
        inputs = self.shared.copy()
        for own, other in self.places.items():
            inputs[own] = given[other]
        outputs = run_graph(self.graph, users, inputs)
        return [outputs[i] for i in self.results]


def _without_module(module: GraphModule) -> Any:
    forward = type(module).forward
    return lambda _, *inputs: forward(module, *inputs)
