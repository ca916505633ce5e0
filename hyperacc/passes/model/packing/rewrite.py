"""Makes the packed form of a graph, by the forms that the proof has found.

Its inputs are `index` and `slots` for each length, a `Kernel` or None for each fused attention, and then
the block's own tensors. Of those, the ones that begin with the batch and the positions arrive packed.

A model's last block has a second form, whose tail runs on fewer rows: see `tail_of`. It takes two more inputs
first: the `index` of those rows, and their numbers among the kept ones.
"""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

from torch import Tensor, fx
from torch.fx import GraphModule, Node

from hyperacc.compat.torch import compiler
from hyperacc.passes.model.capture import fusion
from hyperacc.passes.model.capture.graph import value_of
from hyperacc.passes.model.deferred.operators import Kind, argument, dropout_rate
from hyperacc.passes.model.packing import operators, peepholes
from hyperacc.passes.model.packing.axes import (
    Axes,
    carried,
    factors_of,
    in_order,
    is_fixed,
    require,
    sizes_of,
    symbols_in,
)
from hyperacc.passes.model.packing.forms import Packed, Scores
from hyperacc.passes.model.packing.proof import SDPA, Proof
from hyperacc.passes.model.packing.terms import name_at, operator_at

_SDPA_SETTINGS = ("dropout_p", "is_causal")


def row_order(proof: Proof, node: Node) -> bool | None:
    """For a tensor that begins with the batch and the positions: whether the positions come first."""
    form = proof.forms.get(node)
    if not isinstance(form, Packed) or form.order:
        return None
    symbols = [proof.batch, form.length] if proof.batch else [form.length]
    first = in_order(form.axes)[: len(symbols)]
    return False if first == symbols else True if first[::-1] == symbols else None


def arrives_packed(proof: Proof, node: Node) -> bool:
    return (
        row_order(proof, node) is not None
        and not symbols_in(sizes_of(value_of(node))[2:])
        and value_of(node).dim() > 2
    )


def sdpa_settings(node: Node) -> dict[str, Any]:
    given = dict(zip(_SDPA_SETTINGS, node.args[4:], strict=False), **node.kwargs)
    return {name: value for name, value in given.items() if name != "attn_mask"}


def tail_of(graph: fx.Graph, proof: Proof) -> set[Node]:
    """The packed nodes that lead to no attention, and so are needed only at the positions that are read."""
    fused = {found.node for found in proof.attentions}
    before: set[Node] = set()
    for node in reversed(graph.nodes):
        forms = (proof.forms.get(x) for x in (node, *node.all_input_nodes))
        is_attention = node in fused or (
            node in proof.forms and any(isinstance(form, Scores) for form in forms)
        )
        if is_attention or node in before or node.op == "placeholder":
            before.update((node, *node.all_input_nodes))
    return {node for node in graph.nodes if node in proof.forms and node not in before}


class Rewriter:
    def __init__(
        self, traced: GraphModule, proof: Proof, outputs: list[Node], tail: Collection[Node] = ()
    ) -> None:
        self._proof, self._graph = proof, fx.Graph()
        self._index: dict[str, Node] = {}
        self._slots: dict[str, Node] = {}
        self._new: dict[Node, Any] = {}
        #: For each node that the tail reads from before it: its rows there.
        self._narrowed: dict[Node, Node] = {}
        self._tail, self._is_in_tail = tail, False
        if tail:
            self._tail_index, self._tail_rows = map(self._graph.placeholder, ("tail_index", "tail_rows"))
        #: Repeated keys and values, which attention no longer reads.
        self._unused: list[Any] = []
        for length in proof.lengths:
            self._index[length] = self._graph.placeholder(f"index_{length}")
            self._slots[length] = self._graph.placeholder(f"slots_{length}")
        fused = [found.node for found in proof.attentions if name_at(found.node) == SDPA]
        self._kernels = {node: self._graph.placeholder(f"kernel_{node.name}") for node in fused}
        inputs = [node for node in traced.graph.nodes if node.op == "placeholder"]
        for node in inputs:
            if isinstance(value_of(node), Tensor):
                self._new[node] = self._graph.placeholder(node.name)
                self._new[node].meta["example_value"] = value_of(node)
        for node in inputs:
            self._argument(node)
        for node in traced.graph.nodes:
            if node.op not in ("placeholder", "output"):
                self._is_in_tail = node in tail
                self._new[node] = self._step(node)
        self._graph.output(tuple(self._new[node] for node in outputs))
        for node in map(self._new.__getitem__, dict.fromkeys(self._unused)):
            while not node.users and name_at(node) in ("reshape", "expand", "getitem"):
                source = node.args[0]
                self._graph.erase_node(node)
                node = source
        peepholes.fold_adapters(self._graph)
        self.module = GraphModule(traced, self._graph)

    def _argument(self, node: Node) -> None:
        proof, value = self._proof, value_of(node)
        if isinstance(form := proof.forms.get(node), Packed):
            if not arrives_packed(proof, node):
                self._new[node] = self._pack(self._new[node], form.axes, form.length)
                self._new[node].meta["example_value"] = value
        elif not isinstance(value, Tensor) and node.users:
            (size, *others) = factors_of(value)
            require(
                not others and (isinstance(size, int) or size in (proof.batch, *proof.lengths)),
                "another size varies",
            )
            slots = self._slots[size if size in proof.lengths else proof.lengths[0]]
            is_known = isinstance(size, int)
            self._new[node] = (
                size if is_known else self._graph.call_method("size", (slots, int(size != proof.batch)))
            )

    def _named(self, axes: Axes) -> Axes:
        """With the names that the operators have for the symbols."""
        names: dict[Any, str] = dict.fromkeys(self._proof.lengths, operators.LENGTH)
        names[self._proof.batch] = operators.BATCH
        return tuple(tuple(names.get(factor, factor) for factor in axis) for axis in axes)

    def _call(self, function: Any, *args: Any) -> Node:
        return self._graph.call_function(function, args)

    def _pack(self, x: Node, axes: Axes, length: str) -> Node:
        return self._call(operators.pack, x, self._named(axes), *self._tables(length))

    def _tables(self, length: str) -> tuple[Node, Node]:
        return self._tail_index if self._is_in_tail else self._index[length], self._slots[length]

    def _operand(self, node: Any) -> Any:
        if not self._is_in_tail or node in self._tail or not (form := self._proof.forms.get(node)):
            return self._new[node]
        require(
            isinstance(form, Packed) and not form.order and isinstance(value_of(node), Tensor),
            "its tail is mixed",
        )
        assert isinstance(form, Packed)
        if node not in self._narrowed:
            self._narrowed[node] = self._call(
                operators.narrow, self._new[node], self._named(form.axes), self._tail_rows
            )
            self._narrowed[node].meta["example_value"] = value_of(node)
        return self._narrowed[node]

    def _step(self, node: Node) -> Any:
        proof, found = self._proof, operator_at(node)
        first = node.args[0] if node.args else None
        form, source = proof.forms.get(node), proof.forms.get(first) if isinstance(first, Node) else None
        if found and found.name == "size" and isinstance(source, Packed):
            shape = self._call(operators.padded_shape, self._named(source.axes), self._slots[source.length])
            dim = argument(node.args, node.kwargs, 1, "dim")
            return shape if dim is None else self._call(operator.getitem, shape, dim)
        if isinstance(form, Scores):
            return self._graph.node_copy(node, self._padded)
        if fusion.is_marker(node):
            return self._graph.node_copy(node, lambda x: self._new.get(x))
        if not (found and isinstance(form, Packed)):
            return self._graph.node_copy(node, self._operand)
        if isinstance(source, Scores):
            new = self._pack(self._graph.node_copy(node, self._padded), form.axes, form.length)
        elif found.name == SDPA:
            new = self._attention(node, form)
        elif found.kind is Kind.RESHAPE or found.name in ("expand", "expand_as"):
            # Any view may have become a copy, and the other way round.
            sizes = [max(size, -1) for size in operators.shape_of(self._named(form.axes), 1, -1)]
            method = "reshape" if found.kind is Kind.RESHAPE else "expand"
            new = self._graph.call_method(method, (self._operand(first), sizes))
        elif found.name == "dropout" and (rate := dropout_rate(node.args, dict(node.kwargs))):
            strides = compiler.as_traced(value_of(node.args[0]).stride())  # type: ignore[arg-type]
            require(all(strides), "it drops values of an expanded tensor")
            order = tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))
            x, axes = self._operand(node.args[0]), self._named(form.axes)
            new = self._call(operators.drop, x, rate, axes, order, *self._tables(form.length))
        else:
            return self._each_row(node, form, found.kind, found.name)
        new.meta["example_value"] = value_of(node)
        return new

    def _padded(self, node: Node) -> Node:
        if not isinstance(form := self._proof.forms.get(node), Packed):
            return self._new[node]
        return self._call(operators.unpack, self._new[node], self._named(form.axes), self._slots[form.length])

    def _each_row(self, node: Node, form: Packed, kind: Kind, name: str) -> Node:
        def operand(x: Node) -> Node:
            value = value_of(x)
            if (
                x in self._proof.forms
                or not isinstance(value, Tensor)
                or not symbols_in(sizes := sizes_of(value))
            ):
                return self._operand(x)
            if kind is Kind.POINTWISE:  # a size of 1 may stand for the batch or the positions
                sizes = ((1,),) * (len(form.axes) - len(sizes)) + sizes
                axes: Any = tuple(
                    own if is_fixed(axis) else axis for own, axis in zip(sizes, form.axes, strict=True)
                )
            else:
                axes = carried([form.axes], sizes)
            return self._pack(self._new[x], axes, form.length)

        new = self._graph.node_copy(node, operand)
        if name == "getitem" and isinstance(index := node.args[1], tuple | slice):
            # The proof has shown that a slice with a symbolic end takes everything.
            entries = index if isinstance(index, tuple) else (index,)
            pairs = zip(entries, new.args[1] if isinstance(index, tuple) else (new.args[1],), strict=True)  # type: ignore[arg-type]
            new.update_arg(1, tuple(slice(None) if _ends_with_symbol(old) else entry for old, entry in pairs))
        return new

    def _attention(self, node: Node, form: Packed) -> Node:
        keys: Any = self._proof.forms[node.args[1]]  # type: ignore[index]
        mask = argument(node.args, node.kwargs, 3, "attn_mask")
        (k, copies), (v, value_copies) = map(peepholes.before_repeating, node.args[1:3])
        if copies != value_copies or not all(x in self._proof.forms for x in (k, v)):
            k, v, copies = *node.args[1:3], 1  # type: ignore[assignment]
        tensors = fx.map_arg((node.args[0], k, v, mask), self._new.__getitem__)
        tables = self._index[form.length], self._slots[form.length], self._slots[keys.length]
        call = sdpa_settings(node), value_of(node).dtype, copies
        self._unused += node.args[1:3] if copies > 1 else ()
        return self._call(operators.attend, *tensors, *call, self._kernels[node], *tables)


def _ends_with_symbol(entry: object) -> bool:
    stop = entry.stop if isinstance(entry, slice) else None
    return isinstance(stop, Node) and not is_fixed(factors_of(value_of(stop)))
