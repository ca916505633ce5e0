"""Proves that a block's positions meet only in attention, by a rule for each operator.

The hidden states are the float arguments with an axis of positions. Whatever does not follow from them,
such as a mask or a position bias, is computed as in stock. Everything else must get a form (see `forms.py`).
A position that no query attends to can then be left out, and the others keep stock's values.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor, fx
from torch.fx import Node

from hyperacc.compat.torch import compiler
from hyperacc.passes.model.capture import fusion
from hyperacc.passes.model.capture.graph import name_of, value_of
from hyperacc.passes.model.deferred.operators import Kind, Operator, argument, dims_of, dropout_rate
from hyperacc.passes.model.packing import custom, routing, terms
from hyperacc.passes.model.packing.axes import (
    Axes,
    Unproved,
    carried,
    factors_of,
    is_fixed,
    regrouped,
    require,
    sizes_of,
    symbols_in,
)
from hyperacc.passes.model.packing.forms import Attention, Form, Packed, Scores
from hyperacc.passes.model.packing.terms import name_at, operator_at

SDPA = "scaled_dot_product_attention"
_CUSTOM = "autograd.Function"
_PAIRING = ("matmul", "bmm", "baddbmm")


def _is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(value_of(node), Tensor)


def _sizes(node: Any) -> Axes:
    return sizes_of(value_of(node))


def _steps(graph: fx.Graph) -> list[tuple[Node, Operator]]:
    """The nodes that compute something."""
    steps = []
    for node in graph.nodes:
        if compiler.is_custom_function(node):
            steps.append((node, Operator(Kind.OTHER, _CUSTOM)))
        elif node.op.startswith("call_") and not (fusion.is_marker(node) or compiler.switches_mode(node)):
            if not (found := operator_at(node)):
                raise Unproved(f"{name_of(node)} has no rule")
            steps.append((node, found))
        elif node.op == "get_attr":
            require(all(map(compiler.is_custom_function, node.users)), "it has a constant or a nested graph")
    return steps


def _equate_sizes(node: Node) -> None:
    """A device's fused attention may not have shown Dynamo which of its operands' sizes must be equal."""
    q, k, v = (value_of(x).shape for x in node.args[:3])  # type: ignore[arg-type]
    pairs = [(q[0], k[0]), (q[0], v[0]), (k[-2], v[-2])]
    if mask := argument(node.args, node.kwargs, 3, "attn_mask"):
        pairs += zip(reversed(value_of(mask).shape), (k[-2], *reversed(q[:-1])), strict=False)
    for own, other in pairs:
        bool(own == other)  # Dynamo guards on the answer, and gives equal sizes one symbol


def _symbols(graph: fx.Graph) -> tuple[str | None, list[str]]:
    """Those of the batch and of the lengths, as attention has them. A batch of one has none."""
    batches, lengths = set(), []
    for node in graph.nodes:
        if name_at(node) == SDPA and len(node.args) >= 3:
            _equate_sizes(node)
    for node in graph.nodes:
        name = found.name if (found := operator_at(node)) else None
        if name == "baddbmm" and len(node.args) == 1:  # the rules expect the factors by position
            rest = dict(node.kwargs)
            node.args, node.kwargs = (*node.args, rest.pop("batch1"), rest.pop("batch2")), rest
        if name == SDPA and len(node.args) >= 3 and len(_sizes(node)) == 4:
            sizes = (*_sizes(node)[:-1], _sizes(node.args[1])[-2])
        elif name in _PAIRING and len(_sizes(node)) > 2:
            sizes = _sizes(node)
        else:
            continue
        if not any(map(is_fixed, sizes[-2:])):
            batches.add(tuple(symbols_in(sizes[:-2])))
            require(
                all(len(size) == 1 and str(size[0]).isidentifier() for size in sizes[-2:]),
                "it attends to a cache",
            )
            lengths += symbols_in(sizes[-2:])
    if not lengths:
        return None, []
    (batch, *others) = batches
    require(
        not others and len(batch) < 2 and not set(batch) & set(lengths), "its attention regroups the batch"
    )
    return next(iter(batch), None), list(dict.fromkeys(lengths))


class Proof:
    """Raises `Unproved`. It makes later nodes refer to an in-place operator instead of to its target."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.forms: dict[Node, Form] = {}
        self.attentions: list[Attention] = []
        self.random: list[Node] = []
        _steps(graph)  # an operator without a rule is the first reason to give
        self.batch, self.lengths = _symbols(graph)
        require(self.lengths, "it has no attention")
        arguments = [node for node in graph.nodes if node.op == "placeholder" and _is_tensor(node)]
        for size in (size for node in arguments for size in value_of(node).shape):
            if not set(symbols_in([factors_of(size)])) <= {self.batch, *self.lengths}:
                int(size)  # Dynamo now guards on this value, and the size is a number wherever it occurs
        for node in arguments:
            self._argument(node)
        self._places: dict[Node, int] = {}
        self._prove(graph)
        dense = {attention.keys for attention in self.attentions if not attention.terms}
        #: The lengths along which positions can be left out.
        self.masked = {attention.keys for attention in self.attentions} - dense
        require(self.masked or all(found.is_causal for found in self.attentions), "its attention has no mask")

    def _prove(self, graph: fx.Graph) -> None:
        self._places |= {node: place for place, node in enumerate(graph.nodes)}
        for node, operator in _steps(graph):
            if operator.name == _CUSTOM:
                self.forms[node] = custom.form_of(node, self.forms, self._prove)
            else:
                self._step(node, operator)

    def _argument(self, node: Node) -> None:
        value, sizes = value_of(node), _sizes(node)
        require(compiler.is_plain_example(value), f"it reads a {type(value).__name__}")
        is_state = value.is_floating_point() and len(sizes) > 1 and is_fixed(sizes[-1]) and sizes[-1] != (1,)
        if is_state and all(len(size) == 1 for size in sizes) and (form := self._packed(sizes)):
            self.forms[node] = form

    def _packed(self, axes: Axes | None) -> Packed | None:
        symbols = symbols_in(axes or ())
        if self.batch in symbols:
            symbols.remove(self.batch)
        return Packed(axes, symbols[0]) if axes and len(symbols) == 1 and symbols[0] in self.lengths else None

    def _step(self, node: Node, operator: Operator) -> None:
        name = operator.name
        if name == "type_as" and not node.kwargs:  # it reads nothing but the dtype of the second tensor
            node.op, node.target = "call_method", "to"
            node.args = node.args[0], value_of(node).device, value_of(node).dtype
        if operator.is_in_place:
            self._in_place(node, name)
        if operator.kind is Kind.RANDOM and (name != "dropout" or dropout_rate(node.args, dict(node.kwargs))):
            self.random.append(node)
        live = [self.forms[x] for x in node.all_input_nodes if x in self.forms]
        if not live:
            require(name != SDPA, "its attention reads no hidden state")
        elif name != "size":
            form = routing.form_of(node, name, self.forms) or self._form(node, operator, live)
            require(form, f"{name} may mix positions")
            self.forms[node] = form  # type: ignore[assignment]

    def _in_place(self, node: Node, name: str) -> None:
        """Packing changes what is a view and what a copy, so only a new, unviewed tensor may be written."""
        target: Any = node.args[0]
        earlier = [
            x for x in target.users if self._places[x] < self._places[node] and not fusion.is_marker(x)
        ]
        require(all(map(_makes_new_tensor, (target, *earlier))), f"{name} writes to a shared tensor")
        target.replace_all_uses_with(node, lambda user: self._places[user] > self._places[node])

    def _form(self, node: Node, operator: Operator, live: list[Form]) -> Form | None:
        if any(isinstance(form, Scores) for form in live):
            return self._of_scores(node, operator, live)
        packed = [form for form in live if isinstance(form, Packed)]
        if len(packed) < len(live) or len({form.order for form in packed}) > 1:
            return None
        if operator.name == SDPA:
            return self._attention(node)
        if operator.name in _PAIRING and sum(x in self.forms for x in node.args[-2:]) == 2:
            return self._scores(node, operator.name)
        order, value = packed[0].order, value_of(node)
        side = [
            x for x in node.all_input_nodes if _is_tensor(x) and x not in self.forms and symbols_in(_sizes(x))
        ]
        if order and (side or operator.kind in (Kind.RESHAPE, Kind.RANDOM)):
            return None
        if not self._acts_on_features(node, operator, side):
            return None
        sizes = sizes_of(value[0] if isinstance(value, tuple | list) else value)
        if operator.kind is Kind.RESHAPE:
            source: Any = self.forms.get(node.args[0])  # type: ignore[arg-type]
            is_reinterpreted = value.dtype != value_of(node.args[0]).dtype  # type: ignore[arg-type]
            return self._packed(regrouped(source.axes, sizes)) if source and not is_reinterpreted else None
        form = self._packed(carried([form.axes for form in packed], sizes))
        return form and replace(form, order=order, is_key=packed[0].is_key and operator.kind is Kind.CAST)

    def _acts_on_features(self, node: Node, operator: Operator, side: list[Node]) -> bool:
        """`side` are the operands with symbolic sizes that do not follow from hidden states."""
        (kind, name, _), args, kwargs = operator, node.args, dict(node.kwargs)
        live = [x for x in node.all_input_nodes if x in self.forms]
        if kind is Kind.POINTWISE:
            return True
        if name == "cat" and sum(_sizes(x) != ((0,),) for x in args[0]) == 1:  # type: ignore[union-attr]
            return True  # the first entry of a cache
        if kind is Kind.ALONG:
            operands, dims = [_sizes(x) for x in (*live, *side) if _is_tensor(x)], dims_of(name, args, kwargs)
            layouts = {tuple(None if is_fixed(size) else size for size in sizes) for sizes in operands}
            if len(layouts) != 1 or (side and name not in ("cat", "concat", "stack")):
                return False
            return name == "stack" or bool(dims and all(is_fixed(operands[0][dim]) for dim in dims))
        if kind is Kind.RESHAPE or name in ("expand", "expand_as"):
            return args[0] in live
        if name == "getitem" and args[0] not in live:  # rows of a table, by an index for each position
            return not side and live == [args[1]] and value_of(live[0]).dtype.itemsize > 1
        x: Any = args[name == "addmm"] if args else None
        if side or live != [x]:
            return False
        if kind is Kind.PRODUCT or name == "linear":
            return name != "baddbmm" and is_fixed(_sizes(x)[-1])
        if kind is Kind.LAYER:
            count = len(_constant(argument(args, kwargs, 1, "normalized_shape")))
            return all(map(is_fixed, _sizes(x)[-count:]))
        if name == "getitem":
            return not _is_tensor(x) or _keeps_positions(_sizes(x), args[1])
        if name == "dropout":
            rate = dropout_rate(args, kwargs)
            return isinstance(rate, int | float) and 0 <= rate < 1
        is_transpose = name == "getattr" and args[1] in ("T", "mT")
        return kind in (Kind.CAST, Kind.PERMUTE) or is_transpose or name in ("embedding", "empty_like")

    def _begins_with_batch(self, axes: Axes) -> bool:
        """For the axes before a matrix's two."""
        return symbols_in(axes) == ([self.batch] if self.batch else []) and (
            not self.batch or axes[0][0] == self.batch
        )

    def _matrix(self, node: Any, positions: int) -> Packed | None:
        """Its form, if it is [batch, ..., rows, columns] with the positions on this of the last two axes."""
        form = self.forms.get(node)
        if not isinstance(form, Packed) or form.order or len(form.axes) < 3:
            return None
        fits = form.axes[positions] == (form.length,) and is_fixed(form.axes[-3 - positions])
        return form if fits and self._begins_with_batch(form.axes[:-2]) else None

    def _attention(self, node: Node) -> Form | None:
        q, k, v = forms = [self._matrix(x, -2) for x in node.args[:3]]
        mask = argument(node.args, node.kwargs, 3, "attn_mask")
        if not (q and k and v) or any(len(f.axes) != 4 or len(f.axes[0]) > 1 for f in forms if f):
            return None
        require(mask not in self.forms, "its attention's mask follows from the hidden states")
        settings = (*node.args[4:], *(x for name, x in node.kwargs.items() if name != "attn_mask"))
        require(not any(isinstance(x, Node) for x in settings), "its attention has a computed setting")
        is_causal = bool(argument(node.args, node.kwargs, 5, "is_causal"))
        require(mask is None or not is_causal, "its attention has two masks")
        if argument(node.args, node.kwargs, 4, "dropout_p"):
            self.random.append(node)
        self.attentions.append(Attention(node, q.length, k.length, *terms.of_attention(mask, 4), is_causal))
        return self._packed(_sizes(node))

    def _scores(self, node: Node, name: str) -> Form | None:
        q, k = self._matrix(node.args[-2], -2), self._matrix(node.args[-1], -1)
        if not (q and k) or len(q.axes) != len(k.axes) or q.axes[0] != k.axes[0]:
            return None
        is_added = name == "baddbmm" and node.kwargs.get("beta", 1) == 1
        return Scores(q.length, k.length, terms.added(node.args[0], 3) if is_added else ())  # type: ignore[arg-type]

    def _of_scores(self, node: Node, operator: Operator, live: list[Form]) -> Form | None:
        (kind, name, _), scores = operator, live[0]
        if not isinstance(scores, Scores) or not _is_tensor(node):
            return None
        sizes, source = _sizes(node), next(x for x in node.all_input_nodes if x in self.forms)
        if name in ("matmul", "bmm") and source is node.args[0] and (v := self._matrix(node.args[1], -2)):
            if not scores.are_weights:
                self.attentions.append(Attention(node, scores.queries, scores.keys, ()))
            return (
                self._packed((*v.axes[:1], *sizes[1:]))
                if len(sizes) == len(v.axes) == len(_sizes(source))
                else None
            )
        pair = (scores.queries,), (scores.keys,)
        if len(sizes) < 3 or sizes[-2:] != pair or not self._begins_with_batch(sizes[:-2]):
            return None
        if not all(isinstance(form, Scores) for form in live):
            return None
        if kind in (Kind.CAST, Kind.RESHAPE) or name == "dropout":
            is_same = len(live) == 1 and source is node.args[0] and value_of(node).is_floating_point()
            if not is_same:
                return None
            # Dropout of scores would turn a hidden one into zero.
            return (
                Scores(scores.queries, scores.keys)
                if name == "dropout" and not scores.are_weights
                else scores
            )
        if name == "softmax" and dims_of(name, node.args, dict(node.kwargs)) in ([-1], [len(sizes) - 1]):
            found = () if scores.are_weights else scores.terms
            self.attentions.append(Attention(node, scores.queries, scores.keys, found))
            return replace(scores, terms=found, are_weights=True)
        if kind is not Kind.POINTWISE:
            return None
        if len(live) == 1 and scores.are_weights and name == "mul":
            return scores
        if len(live) == 1 and not scores.are_weights:
            others = [x for x in node.all_input_nodes if x is not source and _is_tensor(x)]
            if name == "add" and not node.kwargs:
                found = tuple(term for x in others for term in terms.added(x, len(sizes)))
                return replace(scores, terms=scores.terms + found)
            if (hiding := terms.hidden_by(node, len(sizes))) and hiding[1] is source:
                return replace(scores, terms=(*scores.terms, hiding[0]))
        return Scores(scores.queries, scores.keys)  # nothing is known to be hidden any more


def _constant(value: Any) -> Any:
    return value_of(value) if isinstance(value, Node) else value


def _makes_new_tensor(node: Node) -> bool:
    """Its result shares no memory with its arguments, or with a tensor that anything else can reach."""
    if not (found := operator_at(node)):
        return False
    if found.name == "getitem":
        source: Any = node.args[0]
        return (before := operator_at(source)) is not None and before.name in ("topk", "sort", "max", "min")
    if found.kind is Kind.ALONG:
        return found.name not in ("split", "chunk", "unbind", "narrow", "select")
    is_made = found.name.startswith(
        ("zeros", "ones", "full", "empty", "new_", "arange", "rand", "size", "grouped_mm", SDPA)
    )
    return is_made or found.kind in (Kind.POINTWISE, Kind.LAYER, Kind.PRODUCT)


def _keeps_positions(sizes: Axes, index: Any) -> bool:
    """Whether an index takes the whole of each symbolic axis."""
    entries = [entry for entry in (index if isinstance(index, tuple) else (index,)) if entry is not None]
    if any(
        isinstance(e, bool | list) or (_is_tensor(e) and value_of(e).dtype.itemsize == 1) for e in entries
    ):
        return False
    if any(entry is Ellipsis for entry in entries):
        at = entries.index(Ellipsis)
        entries[at : at + 1] = [slice(None)] * (len(sizes) - len(entries) + 1)
    return all(
        is_fixed(size) or is_whole_slice(entry, size) for size, entry in zip(sizes, entries, strict=False)
    )


def is_whole_slice(entry: Any, size: Any = None) -> bool:
    """A symbolic end counts if it is this size."""
    if not isinstance(entry, slice) or entry.start not in (None, 0) or entry.step not in (None, 1):
        return False
    return entry.stop is None or (isinstance(entry.stop, Node) and factors_of(value_of(entry.stop)) == size)
