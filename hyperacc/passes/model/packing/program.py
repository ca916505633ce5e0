"""What is worked out once for a block's graph: its packed form, and how inputs and results map to that."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import GraphModule, Node

from hyperacc.compat.torch import compiler
from hyperacc.hardware.devices import adapter
from hyperacc.passes.model.capture import fusion
from hyperacc.passes.model.capture.graph import returned, value_of
from hyperacc.passes.model.compile.outputs import Outputs, ancestors
from hyperacc.passes.model.deferred.layout import dense_strides
from hyperacc.passes.model.deferred.operators import argument
from hyperacc.passes.model.deferred.replay import Geometry
from hyperacc.passes.model.packing import equal_rows, multihead, peepholes, rewrite
from hyperacc.passes.model.packing.axes import Unproved, factors_of, in_order, require, sizes_of, symbols_in
from hyperacc.passes.model.packing.forms import Attention, Packed, Routing, Term
from hyperacc.passes.model.packing.kernels import Problem
from hyperacc.passes.model.packing.masks import Mask
from hyperacc.passes.model.packing.plan import AS_GIVEN
from hyperacc.passes.model.packing.proof import SDPA, Proof
from hyperacc.passes.model.packing.terms import operator_at


@dataclass(frozen=True)
class RowsOf:
    """A tensor that begins with the batch and the positions."""

    #: The place of its length among the graph's.
    length: int
    has_positions_first: bool


@dataclass(frozen=True)
class Result:
    example: Tensor
    #: Its place among the packed graph's outputs, if that computes it.
    place: int | None
    #: True if it follows from hidden states.
    is_deferred: bool
    rows: RowsOf | None
    #: The positions of the inputs to which its gradient leads.
    sources: tuple[int, ...]


@dataclass(frozen=True)
class Meeting:
    """One attention of the graph."""

    queries: str
    keys: str
    #: `read(*inputs at positions)` gives its masks. None without any.
    read: Callable[..., list[Mask]] | None
    positions: tuple[int, ...]
    how: Hashable
    is_whole: bool
    #: None for attention that is written out.
    problem: Problem | None


def _subgraph(
    traced: GraphModule, inputs: Sequence[Node], steps: Sequence[Node], outputs: Any
) -> GraphModule:
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in inputs:
        copies[node].meta["example_value"] = value_of(node)
    for node in steps:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(fx.map_arg(outputs, copies.__getitem__))
    return GraphModule(traced, graph)


class Program:
    """Raises `Unproved`."""

    def __init__(self, traced: GraphModule) -> None:
        graph = traced.graph
        self._inputs = inputs = [node for node in graph.nodes if node.op == "placeholder"]
        steps = [
            node
            for node in graph.nodes
            if node.op not in ("placeholder", "output") and not fusion.is_marker(node)
        ]
        #: The block as stock computes it.
        self.stock = _subgraph(traced, inputs, steps, returned(graph))
        multihead.write_out(graph)
        proof = Proof(graph)
        is_chained = any(returned(graph)[i] in proof.forms for i in Outputs(self.stock).chained)
        require(not is_chained, "one of its results is computed from another")
        self.batch, self.lengths, self.masked = proof.batch, proof.lengths, proof.masked
        self.is_random = bool(proof.random)
        self.tensors = [i for i, node in enumerate(inputs) if isinstance(value_of(node), Tensor)]
        self.weights = [i for i in self.tensors if not symbols_in(sizes_of(value_of(inputs[i])))]
        self.states = {
            i: _rows_of(proof, x) for i, x in enumerate(inputs) if rewrite.arrives_packed(proof, x)
        }
        self.merging = equal_rows.judge(proof, [inputs[i] for i in self.states])
        self.device = value_of(proof.attentions[0].node).device
        require(
            all(
                value_of(inputs[i]).device == self.device or not value_of(inputs[i]).dim()
                for i in self.tensors
            ),
            "it spans devices",
        )
        self._places = self._find_sizes()
        self.meetings = [self._meeting(traced, proof, attention) for attention in proof.attentions]
        computed: list[Node] = []
        self.results = [self._result(proof, node, computed) for node in returned(graph)]
        self.packed = rewrite.Rewriter(traced, proof, computed).module
        self.narrowed = self._narrowed(traced, proof, computed)
        self.geometries = functools.lru_cache(maxsize=4)(self._geometries)

    def _narrowed(self, traced: GraphModule, proof: Proof, computed: list[Node]) -> GraphModule | None:
        """The form for a model's last block. Only a CPU gains, where one more graph costs no compilation."""
        tail = rewrite.tail_of(traced.graph, proof)
        has_rows = [result.rows == RowsOf(0, False) for result in self.results if result.rows]
        is_simple = (
            len(proof.lengths) == 1 and all(has_rows) and all(x in tail for x in computed if x in proof.forms)
        )
        try:
            fits = is_simple and tail and adapter(self.device).is_host
            return rewrite.Rewriter(traced, proof, computed, tail).module if fits else None
        except Unproved:
            return None

    def _find_sizes(self) -> dict[str, tuple[int, int]]:
        """For each symbol, an input and an axis that has it as its size."""
        found = {
            size[0]: (i, axis)
            for i in self.tensors
            for axis, size in enumerate(sizes_of(value_of(self._inputs[i])))
            if len(size) == 1
        }
        symbols = [symbol for symbol in (self.batch, *self.lengths) if symbol]
        require(found.keys() >= set(symbols), "its batch or length is no argument's size")
        return {symbol: found[symbol] for symbol in symbols}

    def sizes(self, inputs: Sequence[Any]) -> dict[str, int]:
        return {symbol: inputs[i].shape[axis] for symbol, (i, axis) in self._places.items()}

    def _result(self, proof: Proof, node: Node, computed: list[Node]) -> Result:
        form, value, rows = proof.forms.get(node), value_of(node), None
        if isinstance(value, torch.SymInt):
            # Python would get stock's count, and so take the work for more than it was.
            require(len(symbols_in([factors_of(value)])) < 2, "it counts its rows")
        if form:
            require(value.device == self.device, "it spans devices")
            require(
                not isinstance(form, Routing) and not getattr(form, "order", None), "it returns sorted rows"
            )
            others = [x for x in (*self._inputs, *returned(node.graph)) if x is not node]
            memories = [value_of(x).untyped_storage() for x in others if isinstance(value_of(x), Tensor)]
            is_shared = any(memory is value.untyped_storage() for memory in memories)
            is_input = any(
                value_of(self._inputs[i]).untyped_storage() is value.untyped_storage() for i in self.tensors
            )
            is_dense = _is_contiguous(value)
            rows = _rows_of(proof, node) if is_dense and rewrite.row_order(proof, node) is not None else None
            require(not (is_input or (rows and is_shared)), "one of its results shares its memory")
        if rows or not form:
            computed.append(node)
        reached = ancestors(node) if form and value.requires_grad else set()
        sources = tuple(i for i in self.tensors if self._inputs[i] in reached)
        return Result(value, len(computed) - 1 if rows or not form else None, bool(form), rows, sources)

    def _geometries(self, sizes: tuple[int, ...]) -> list[Geometry | None]:
        def evaluated(values: Sequence[Any]) -> list[int]:
            return [compiler.size_at(value, dict(zip(self._places, sizes, strict=True))) for value in values]

        return [
            Geometry(r.example.dtype, evaluated(r.example.shape), evaluated(r.example.stride()))
            if r.is_deferred
            else None
            for r in self.results
        ]

    def _meeting(self, traced: GraphModule, proof: Proof, attention: Attention) -> Meeting:
        node, queries, keys, terms, is_whole, is_causal = attention
        needed = {term.node for term in terms}
        for step in reversed(traced.graph.nodes):
            needed.update(step.all_input_nodes if step in needed else ())
        require(needed.isdisjoint(proof.random), "its attention's mask is random")
        require(needed.isdisjoint(proof.forms), "its attention's mask follows from the hidden states")
        positions = tuple(i for i, x in enumerate(self._inputs) if x in needed)
        steps = [x for x in traced.graph.nodes if x in needed and x.op != "placeholder"]
        masks = _subgraph(
            traced, [self._inputs[i] for i in positions], steps, tuple(term.node for term in terms)
        )
        forms = [_mask_form(proof, term) for term in terms]
        require(
            len({heads for _, heads, _ in forms} - {1}) < 2, "its attention's masks differ in their heads"
        )
        read = functools.partial(_read, masks.forward, forms) if terms else None
        is_given = not steps and len(terms) == 1 and value_of(terms[0].node).dim() == terms[0].rank == 4
        how = (
            AS_GIVEN
            if is_given
            and terms[0].shows_if is not False
            and forms[0][1] == sizes_of(value_of(terms[0].node))[1][0]
            else read
        )
        is_fused = (found := operator_at(node)) is not None and found.name == SDPA
        settings = rewrite.sdpa_settings(node) if is_fused else {}
        problem = _problem(node, bool(settings.get("dropout_p")), is_causal) if is_fused else None
        return Meeting(queries, keys, read, positions, how, is_whole, problem)


def _is_contiguous(example: Tensor) -> bool:
    shape = compiler.as_traced(example.shape)
    steps = zip(shape, compiler.as_traced(example.stride()), dense_strides(shape), strict=True)
    return all(size == 1 or step == dense for size, step, dense in steps)


def _rows_of(proof: Proof, node: Node) -> RowsOf:
    form = proof.forms[node]
    assert isinstance(form, Packed)
    return RowsOf(proof.lengths.index(form.length), bool(rewrite.row_order(proof, node)))


def _mask_form(proof: Proof, term: Term) -> tuple[int, int, bool | None]:
    """The number of its axes before the queries, the heads among those, and `shows_if`."""
    sizes = sizes_of(value_of(term.node))
    lead = sizes[:-2]
    has_batch = len(sizes) == term.rank and symbols_in(lead[:1]) == [proof.batch]
    is_broadcast = len(sizes) < term.rank or lead[0] == (1,) or not proof.batch
    require(
        symbols_in(lead) == [proof.batch] * has_batch and (has_batch or is_broadcast),
        "its attention's mask has another shape",
    )
    heads = in_order([tuple(factor for axis in lead for factor in axis if factor != proof.batch)])
    return len(lead), heads[0] if heads else 1, term.shows_if  # type: ignore[return-value]


def _read(masks: Callable[..., Any], forms: list[tuple[int, int, bool | None]], *inputs: Any) -> list[Mask]:
    found = []
    for values, (lead, heads, shows_if) in zip(masks(*inputs), forms, strict=True):
        values = values if lead else torch.atleast_2d(values)
        found.append(Mask(values.reshape(-1, heads, *values.shape[-2:]), shows_if))
    return found


def _problem(node: Node, has_dropout: bool, is_causal: bool) -> Problem:
    sizes: Any = [sizes_of(value_of(peepholes.before_repeating(x)[0])) for x in node.args[:3]]
    (q, k, v), mask, result = sizes, argument(node.args, node.kwargs, 3, "attn_mask"), value_of(node)
    head_dim = q[3][0] if q[3] == v[3] and k[1] == v[1] and q[1][0] % k[1][0] == 0 else None
    trains_mask = mask is not None and value_of(mask).requires_grad
    return Problem(
        result.device, result.dtype, q[1][0], k[1][0], head_dim, has_dropout, trains_mask, is_causal
    )
