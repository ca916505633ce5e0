"""The proof's rule for an `autograd.Function` that Dynamo has traced, such as a 4-bit layer's.

Its two graphs run unchanged on packed rows. So they must act on each row alone and read no size, and
backward must be linear in the gradient: it then gives zeros for a row that was left out, and for a merged row
the sum of what its copies would get.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx
from torch.fx import Node

from hyperacc.compat.torch import compiler
from hyperacc.passes.model.capture.graph import returned, value_of
from hyperacc.passes.model.deferred.operators import Kind
from hyperacc.passes.model.packing.axes import factors_of, is_fixed, require, sizes_of, symbols_in
from hyperacc.passes.model.packing.forms import Form, Packed
from hyperacc.passes.model.packing.terms import operator_at

_REASON = "an autograd.Function may mix positions"


def form_of(node: Node, forms: dict[Node, Form], prove: Callable[[fx.Graph], None]) -> Form:
    """`prove(graph)` gives forms to the nodes of a graph whose arguments have theirs."""
    args: Any = node.args
    first, second = (getattr(node.graph.owning_module, body.target).graph for body in args[:2])
    _prove(first, [forms.get(x) if isinstance(x, Node) else None for x in args[2:]], forms, prove)
    results, saved = returned(first)
    form = forms.get(results[0]) if isinstance(results, tuple) and len(results) == 1 else None
    require(isinstance(form, Packed), _REASON)
    grad = _prove(second, [form, *map(forms.get, saved)], forms, prove)[0]
    dependent, linear = {grad}, {grad}
    for step in second.nodes:
        if not dependent.isdisjoint(step.all_input_nodes):
            dependent.add(step)
            linear.update([step] if _is_linear(step, dependent, linear) else [])
    require(all(x is None or x in linear for x in returned(second)), _REASON)
    assert form
    return form


def _prove(graph: fx.Graph, given: Sequence[Any], forms: dict[Node, Form], prove: Any) -> list[Node]:
    arguments = [node for node in graph.nodes if node.op == "placeholder"]
    require(len(arguments) == len(given), _REASON)
    require(all(form is None or (isinstance(form, Packed) and not form.order) for form in given), _REASON)
    forms.update({x: form for x, form in zip(arguments, given, strict=True) if form})
    for node in reversed(graph.nodes):
        is_number = isinstance(value_of(node), int | bool | compiler.SYMBOLIC)
        if node.op.startswith("call_") and is_number and not node.users:
            graph.erase_node(node)
    graph.owning_module.recompile()  # type: ignore[union-attr]
    prove(graph)
    for node in (
        node for node in graph.nodes if node.op.startswith("call_") and not compiler.switches_mode(node)
    ):
        found: Any = operator_at(node)
        require(found and found.kind is not Kind.RANDOM and not found.is_in_place, _REASON)
        require(
            node not in forms or (isinstance(forms[node], Packed) and found.kind is not Kind.RESHAPE), _REASON
        )
        require(all(x in forms or _is_fixed(value_of(x)) for x in node.all_input_nodes), _REASON)
    return arguments


def _is_fixed(value: Any) -> bool:
    return not symbols_in(sizes_of(value)) if isinstance(value, Tensor) else is_fixed(factors_of(value))


def _is_linear(node: Node, dependent: set[Node], linear: set[Node]) -> bool:
    """`dependent` are the nodes that follow from the gradient."""
    if not (found := operator_at(node)):
        return False
    if found.name in ("add", "sub"):
        return len(node.args) == 2 and all(isinstance(x, Node) and x in linear for x in node.args)
    operands = [x for x in (*node.args, *node.kwargs.values()) if isinstance(x, Node) and x in dependent]
    if len(operands) != 1 or operands[0] not in linear or not value_of(node).is_floating_point():
        return False
    is_scaled = found.kind is Kind.CAST or found.name in ("neg", "clone", "div", "truediv", "matmul", "mm")
    return found.name == "mul" or (
        is_scaled and operands[0] is node.args[0] and "rounding_mode" not in node.kwargs
    )
