"""Finds the masks that a graph applies to its attention scores."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from hyperacc.passes.model.capture.graph import value_of
from hyperacc.passes.model.deferred.operators import Kind, Operator, argument, operator_of
from hyperacc.passes.model.packing.axes import sizes_of
from hyperacc.passes.model.packing.forms import Term
from hyperacc.passes.model.packing.masks import hiding_limit


def operator_at(node: Node) -> Operator | None:
    target = getattr(Tensor, str(node.target), None) if node.op == "call_method" else node.target
    return operator_of(target, node.args, dict(node.kwargs)) if node.op.startswith("call_") else None


def name_at(node: Any) -> str | None:
    return found.name if isinstance(node, Node) and (found := operator_at(node)) else None


def source_of(node: Node) -> Node:
    """The earliest node with the same values, up to broadcasting. Blocks often get that one as it is."""
    while (found := operator_at(node)) and node.args and isinstance(before := node.args[0], Node):
        own, other = value_of(node), value_of(before)
        if not isinstance(other, Tensor) or (own.dtype, own.device, own.dim()) != (
            other.dtype,
            other.device,
            other.dim(),
        ):
            break
        index = node.args[1] if found.name == "getitem" else None
        is_slice = isinstance(index, tuple) and all(isinstance(i, slice) or i is Ellipsis for i in index)
        if not (
            found.kind is Kind.CAST
            or found.name == "expand"
            or (is_slice and sizes_of(own) == sizes_of(other))
        ):
            break
        node = before
    return node


def _number(value: Any) -> float | None:
    if name_at(value) in ("tensor", "scalar_tensor"):
        value = value.args[0]
    elif name_at(value) == "full":
        value = argument(value.args, value.kwargs, 1, "fill_value")
    return value if isinstance(value, int | float) else None


def hidden_by(node: Node, rank: int) -> tuple[Term, Any] | None:
    """For a `where` or `masked_fill` that puts in a hugely negative number: its mask and other operand."""
    if (
        name_at(node) not in ("where", "masked_fill")
        or len(node.args) != 3
        or not value_of(node).is_floating_point()
    ):
        return None
    first, second, third = node.args
    if node.target is torch.where:
        choices = [(first, True, second, third), (first, False, third, second)]
    else:
        choices = [(second, name_at(node) == "where", first, third)]
    for mask, shows_if, rest, fill in choices:
        if (number := _number(fill)) is not None and number <= hiding_limit(value_of(node).dtype):
            assert isinstance(mask, Node)
            return Term(source_of(mask), shows_if, rank), rest
    return None


def added(node: Node, rank: int) -> tuple[Term, ...]:
    """The terms within a tensor that is added to the scores. A trained bias counts as part of the scores."""
    node = source_of(node)
    if not value_of(node).requires_grad or node.op == "placeholder":
        return (Term(node, None, rank),)
    if found := hidden_by(node, rank):
        return (found[0],)
    if name_at(node) != "add" or node.kwargs:
        return ()
    operands = [x for x in node.all_input_nodes if isinstance(value_of(x), Tensor)]
    return tuple(term for x in operands for term in added(x, rank))


def of_attention(mask: Node | None, rank: int) -> tuple[tuple[Term, ...], bool]:
    """For the mask of `scaled_dot_product_attention`: its terms, and whether it has nothing else."""
    if mask is None:
        return (), True
    if value_of(mask).dtype == torch.bool:
        return (Term(source_of(mask), True, rank),), True
    return added(mask, rank), not value_of(mask).requires_grad
