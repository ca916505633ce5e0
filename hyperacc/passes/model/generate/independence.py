"""Proves that the rows of a decoding step do not affect each other, by a rule for each operator.

Every tensor that follows from the batch must have the rows outermost, and each operator must leave them
apart. Equal prompts can then be computed once, and a row that has ended can be left out.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from hyperacc.compat.torch import compiler
from hyperacc.passes.model.capture.graph import name_of, value_of
from hyperacc.passes.model.deferred.operators import Kind, Operator, argument, dims_of, dropout_rate
from hyperacc.passes.model.generate.cache import extended
from hyperacc.passes.model.packing.axes import factors_of, sizes_of
from hyperacc.passes.model.packing.proof import SDPA
from hyperacc.passes.model.packing.terms import name_at, operator_at

#: They take the number of rows as a size, and not as a value.
_SIZED = ("expand", "zeros", "ones", "new_zeros", "new_ones", "arange")
#: If their operands and their result have the rows outermost, they cannot have mixed them.
_APART = ("expand_as", "getattr")


def draws_random_numbers(graph: fx.Graph) -> bool:
    for node in graph.nodes:
        found, kwargs = operator_at(node), dict(node.kwargs)
        if (
            found
            and found.kind is Kind.RANDOM
            and (found.name != "dropout" or dropout_rate(node.args, kwargs))
        ):
            return True
        if found and found.name == SDPA and argument(node.args, kwargs, 4, "dropout_p"):
            return True
    return False


def mixes_rows(graph: fx.Graph, rows: Any) -> str | None:
    """The first operator that may, or None. `rows` is the graph's size for their number."""
    if not isinstance(rows, torch.SymInt):
        return None  # there is only one
    (symbol,) = factors_of(rows)
    proof = _Proof(str(symbol))
    for node in graph.nodes:
        if node.op != "output" and not proof.holds_for(node):
            return name_of(node)
    return None


def _tensors_of(node: fx.Node) -> list[Tensor]:
    value = value_of(node)
    return [x for x in (value if isinstance(value, tuple | list) else [value]) if isinstance(x, Tensor)]


class _Proof:
    def __init__(self, symbol: str) -> None:
        self._symbol = symbol
        #: The nodes whose values are the numbers of the rows, as in `arange(rows)[:, None]`.
        self._counters: set[fx.Node] = set()

    def _mentions(self, size: Any) -> bool:
        if isinstance(size, tuple | list):
            return any(map(self._mentions, size))
        symbols = size.node.expr.free_symbols if isinstance(size, compiler.SYMBOLIC) else ()
        return self._symbol in map(str, symbols)

    def _has_rows(self, node: fx.Node) -> bool:
        return any(self._mentions(size) for x in _tensors_of(node) for size in x.shape)

    def _has_rows_outermost(self, x: Tensor) -> bool:
        is_multiple = x.dim() > 0 and sizes_of(x)[0].count(self._symbol) == 1
        return is_multiple and not any(map(self._mentions, x.shape[1:]))

    def holds_for(self, node: fx.Node) -> bool:
        operands = [x for x in node.all_input_nodes if self._has_rows(x)]
        reads_count = any(self._mentions(value_of(x)) for x in node.all_input_nodes)
        results = _tensors_of(node)
        if not (operands or reads_count or self._has_rows(node)):
            return True
        if not results:  # a size, or arithmetic on one
            return not operands or name_at(node) in ("size", "getattr")
        if not all(map(self._has_rows_outermost, results)):
            return False
        if node.op == "placeholder" or node.target is extended:
            return True
        found = operator_at(node)
        if found is None or (reads_count and found.kind is not Kind.RESHAPE and found.name not in _SIZED):
            return False
        if found.name == "getitem":
            return self._indexes_apart(node)
        if found.name == "arange" or self._counters.intersection(operands):
            self._counters.add(node)
            return found.kind in (Kind.RESHAPE, Kind.CAST) or (found.name == "arange" and len(node.args) == 1)
        return self._leaves_apart(node, found, operands)

    def _indexes_apart(self, node: fx.Node) -> bool:
        source, index = node.args
        if not isinstance(value_of(source), Tensor):  # type: ignore[arg-type]
            return True  # an item of a tuple
        first, *others = index if isinstance(index, tuple) else (index,)
        if not self._counters.isdisjoint(x for x in others if isinstance(x, fx.Node)):
            return False
        if source in self._counters:
            self._counters.add(node)
        if not self._has_rows(source):  # type: ignore[arg-type]
            return first not in self._counters if isinstance(first, fx.Node) else True  # rows of a table
        if first is Ellipsis:
            return sum(x is not None for x in others) < value_of(source).dim()  # type: ignore[arg-type]
        return first in self._counters if isinstance(first, fx.Node) else first == slice(None)

    def _leaves_apart(self, node: fx.Node, found: Operator, operands: list[fx.Node]) -> bool:
        (kind, name, _), ranks = found, {x.dim() for operand in operands for x in _tensors_of(operand)}
        if kind is Kind.ALONG:
            dims = dims_of(name, node.args, dict(node.kwargs)) or [0]
            return all(dim % (rank + (name == "stack")) for dim in dims for rank in ranks)
        if kind is Kind.LAYER or name == "embedding":
            return operands == [node.args[0]] and min(ranks) > (kind is Kind.LAYER)
        if kind is Kind.PRODUCT:
            return min(ranks, default=0) > 1
        if name == "dropout":
            return not dropout_rate(node.args, dict(node.kwargs))
        if name in ("tril", "triu", SDPA):
            return min(ranks) > 2
        return kind in (Kind.POINTWISE, Kind.CAST, Kind.RESHAPE, Kind.PERMUTE) or name in (*_SIZED, *_APART)
