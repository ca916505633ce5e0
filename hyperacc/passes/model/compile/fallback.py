"""Runs a compiled graph so that its eager form can take over any backward pass that it cannot serve.

Each call keeps its inputs and the state of the random generators. The eager graph repeats the call from
those, and autograd differentiates that.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from hyperacc.compat.torch import aot, modes
from hyperacc.compat.torch.aot import Grads
from hyperacc.compat.torch.tensors import base_of, version_counter
from hyperacc.errors import summary
from hyperacc.hardware import devices
from hyperacc.passes.model.capture.graph import Effects
from hyperacc.passes.model.compile import draws
from hyperacc.passes.model.compile.cuda_graphs import CudaGraphs
from hyperacc.passes.model.compile.outputs import Outputs, statistics_inputs
from hyperacc.passes.model.compile.state import CompiledMethod, Runs
from hyperacc.passes.model.surroundings import Surroundings


class _Saved(torch.autograd.Function):
    """Keeps tensors as autograd does: through checkpointing and offloading, and with a check for writes."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty(0, device="cpu")


class CompiledGraph:
    """Stands between Dynamo and what the backend has compiled."""

    def __init__(
        self,
        graph: torch.fx.GraphModule,
        inputs: Sequence[object],
        outputs: Outputs,
        compiled: Callable[..., Any],
        method: CompiledMethod,
        cuda_graphs: CudaGraphs | None,
    ) -> None:
        self.eager, self.compiled = graph.forward, compiled
        self.method, self.cuda_graphs = method, cuda_graphs
        self.covered_by = outputs.covered_by
        self.statistics = statistics_inputs(graph)
        self.surroundings = Surroundings(inputs)
        tensors = {i: t for i, t in enumerate(inputs) if isinstance(t, Tensor)}
        self.parameters = [i for i, t in tensors.items() if isinstance(t, nn.Parameter)]
        self.others = [i for i in tensors if i not in self.parameters and i not in self.statistics]
        #: The other inputs that it writes to, and whether it draws random numbers. The first call finds out.
        self.written: list[int] = []
        self.is_random = self._has_run = False
        #: False if the eager graph could not repeat its calls, which then runs in its place.
        self._is_repeatable = True

    def __call__(self, *inputs: Any) -> Any:
        if not self.covered_by:
            return self.compiled(*inputs)
        is_first, self._has_run = not self._has_run, True
        if is_first:
            self._examine(inputs)
        if not self._is_repeatable:
            return self.eager(*inputs)
        states = self.surroundings.random_states() if self.is_random else []
        copies = self._watch_inputs(inputs) if is_first else {i: inputs[i].clone() for i in self.written}
        return self._protected(self.compiled(*inputs), inputs, copies, states)

    def _examine(self, inputs: Sequence[Any]) -> None:
        cause = "its compiled graph may draw other random numbers"
        try:
            effects = Effects(self.eager, inputs)
            self.written, self.is_random = sorted(effects.written - self.statistics), effects.is_random
            self._is_repeatable = not self.is_random or draws.are_alike(
                self.eager, self.compiled, inputs, effects
            )
            if effects.written_unseen - self.statistics:
                # The compiled write would be an ordinary one, after which autograd rejects a saved tensor.
                self._is_repeatable, cause = False, "it writes to a tensor through `.data`"
        except Exception as error:  # the eager graph raises it again if it is the job's own
            self._is_repeatable, cause = False, f"its random numbers could not be checked ({summary(error)})"
        if not self._is_repeatable:
            self.method.fall_back(Runs.EAGER, cause)
        elif any(inputs[i].grad_fn is not None for i in self.written):
            self.method.fall_back(Runs.EAGER_PARENT, "it writes into its input")

    def _watch_inputs(self, inputs: Sequence[Any]) -> dict[int, Tensor]:
        """The first call copies its inputs, in case its caller turns out to write into one afterwards."""
        unwritten = [inputs[i] for i in self.others if i not in self.written]
        watched = [(weakref.ref(x), version_counter(x)) for x in unwritten]
        self.method.was_written_to = lambda: any(
            (t := reference()) is not None and t.grad_fn is not None and version_counter(t) != version
            for reference, version in watched
        )
        # Selective checkpointing would miss these copies in a recomputation.
        with modes.no_dispatch_modes():
            return {i: inputs[i].clone() for i in (*self.others, *self.written)}

    def _protected(self, outputs: Any, inputs: Sequence[Any], copies: dict[int, Tensor], states: Any) -> Any:
        node: Any = None
        #: For each of the node's outputs: the graph's output that it is, or whose base it is.
        sources: dict[int, tuple[int, bool]] = {}
        for index in self.covered_by:
            for is_base, y in ((True, base_of(outputs[index])), (False, outputs[index])):
                if y is not None and aot.is_compiled_node(y.grad_fn) and not any(y is x for x in inputs):
                    node, sources[y.output_nr] = y.grad_fn, (index, is_base)
        if node is None or len(node.needs_input_grad) != len(inputs):
            return outputs  # the backend leaves backward to autograd
        call = _Call(self, [copies.get(i, x) for i, x in enumerate(inputs)], sources, states)
        node.register_prehook(call.note_missing)
        aot.wrap_backward(node, call.backward)
        return self.cuda_graphs.forward_ran(call, outputs) if self.cuda_graphs else outputs


class _Call:
    """One call of a graph, until its backward pass."""

    def __init__(
        self,
        graph: CompiledGraph,
        inputs: list[Any],
        sources: dict[int, tuple[int, bool]],
        states: list[Tensor],
    ) -> None:
        self._graph, self._sources, self._states = graph, sources, states
        self._needs = [isinstance(x, Tensor) and x.requires_grad for x in inputs]
        self._versions = [version_counter(inputs[i]) for i in graph.parameters]
        anchor = inputs[self._needs.index(True)]
        self._saved: Any = _Saved.apply(anchor, *[inputs[i] for i in graph.others])  # type: ignore[no-untyped-call]
        for i in graph.others:
            inputs[i] = None
        #: Those that `_saved` lacks. None once backward has run.
        self._inputs: list[Any] | None = inputs
        self._present: list[bool] = []
        #: The eager graph's outputs, and the edges to its inputs, once it has taken over.
        self._repeated: tuple[Sequence[Tensor], list[Any]] | None = None

    def note_missing(self, grads: Grads) -> None:
        """The node itself is given zeros for outputs without a gradient."""
        self._present = [grad is not None for grad in grads]

    def backward(self, compiled: Callable[[], Grads], grads: Grads) -> Grads:
        graph = self._graph
        given = {n: grad for n, grad in enumerate(grads) if self._present[n] and grad is not None}
        if graph.cuda_graphs:
            graph.cuda_graphs.backward_runs(self)
        if not given:
            return [None] * len(self._needs)
        if self._repeated is not None:
            return self._eagerly(given)
        if self._inputs is None or not given.keys() <= self._sources.keys():
            return compiled()
        if obstacle := self._obstacle(given):
            graph.method.fall_back(*obstacle)
            return self._eagerly(given)
        try:
            result = compiled()
        except RuntimeError as error:
            if devices.is_out_of_memory(error):
                raise
            try:
                result = self._eagerly(given)
            except RuntimeError:  # the job's own fault, then
                raise error from None
            graph.method.fall_back(Runs.EAGER, f"its compiled backward raised {summary(error)}")
            return result
        self._release()
        return graph.cuda_graphs.own_copies(result, graph.parameters) if graph.cuda_graphs else result

    def _obstacle(self, given: dict[int, Tensor]) -> tuple[Runs, str] | None:
        if torch.is_grad_enabled():
            return Runs.EAGER, "the job differentiates its backward pass (create_graph=True)"
        if any(map(modes.is_batched, given.values())):
            return Runs.EAGER, "the job batches its gradients"
        used = {self._sources[n][0] for n in given}
        if any(used.isdisjoint(self._graph.covered_by[index]) for index, _ in self._sources.values()):
            return Runs.EAGER_PARENT, "one of its outputs got no gradient"
        return None

    def _release(self) -> None:
        if not aot.keeps_graph():
            self._inputs = self._saved = None

    def _eagerly(self, given: dict[int, Tensor]) -> Grads:
        create_graph = torch.is_grad_enabled()
        # The pass through a graph that is created here frees what it runs through, so that is not shared.
        repeated = self._repeated
        if repeated is None or (create_graph and self._inputs is not None):
            repeated = self._repeat()
        outputs, edges = repeated
        if not create_graph:
            self._repeated = repeated
            self._release()
        sources = [(outputs[index], is_base) for index, is_base in map(self._sources.__getitem__, given)]
        roots: list[Any] = [
            base_of(y) if is_base and y.shape != grad.shape else y
            for (y, is_base), grad in zip(sources, given.values(), strict=True)
        ]
        found = iter(
            torch.autograd.grad(
                roots, edges, [*given.values()], aot.keeps_graph(), create_graph, allow_unused=True
            )
        )
        return [next(found) if needed else None for needed in self._needs]

    def _repeat(self) -> tuple[Sequence[Tensor], list[Any]]:
        graph, inputs = self._graph, list(self._inputs or ())
        if self._versions != [version_counter(inputs[i]) for i in graph.parameters]:
            raise RuntimeError("a parameter needed for gradient computation has been modified in place")
        for i, saved in zip(graph.others, self._saved.grad_fn.saved_tensors, strict=True):
            inputs[i] = saved
        with torch.enable_grad(), modes.no_transforms():
            # An alias each, at which autograd stops without calling the tensor's hooks.
            inputs = [x.view_as(x) if needed else x for x, needed in zip(inputs, self._needs, strict=True)]
            edges = [get_gradient_edge(x) for x, needed in zip(inputs, self._needs, strict=True) if needed]
            changing = {*graph.statistics, *graph.written}
            with graph.surroundings.restored(self._states):
                outputs = graph.eager(*[x.clone() if i in changing else x for i, x in enumerate(inputs)])
        return outputs, edges
