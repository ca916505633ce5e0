"""The proof's rules for a mixture of experts without a capacity.

Such a layer sorts its rows by expert, multiplies each group by that expert's weights, and puts the rows
back. The order differs when rows are left out, but each row still meets only its own expert.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch.fx import Node

from hyperacc.passes.model.capture.graph import value_of
from hyperacc.passes.model.deferred.operators import argument
from hyperacc.passes.model.packing.axes import in_order, is_fixed, sizes_of
from hyperacc.passes.model.packing.forms import Form, Packed, Routing


def form_of(node: Node, name: str, forms: dict[Node, Form]) -> Form | None:
    """None where no rule of this module applies."""
    args: Any = node.args
    kwargs: Any = node.kwargs
    first, second = (forms.get(x) if isinstance(x, Node) else None for x in (*args, None, None)[:2])
    if isinstance(first, Packed):
        if name == "sort" and len(first.axes) == 1 and not (first.order or args[1:]):
            return None if kwargs.get("descending") else replace(first, order=node, is_key=True)
        if name == "getitem" and first.order and first.order is args[0]:
            return first if args[1] == 0 else Routing(first.order, "permutation", first.axes[0])
        if name == "getitem" and _is(second, "permutation"):
            return _gathered(first, second, forms)
        if name == "histc" and first.is_key and first.order and not args[1:]:
            has_bin_for_each = kwargs.get("min") == 0 and kwargs.get("bins") == kwargs["max"] + 1
            return Routing(first.order, "counts") if has_bin_for_each else None
        if name == "grouped_mm" and first.order:
            offsets = forms.get(argument(args, node.kwargs, 2, "offs"))
            weights = sizes_of(value_of(args[1]))
            fits = offsets == Routing(first.order, "offsets") and len(weights) == 3 and len(first.axes) == 2
            if fits and not second and all(map(is_fixed, weights)) and len(node.all_input_nodes) == 3:
                return replace(first, axes=(first.axes[0], weights[2]), is_key=False)
        if name == "index_copy" and len(args) == 4 and args[1] == 0:
            return _put_back(forms.get(args[2]), forms.get(args[3]), first)
    if isinstance(first, Routing) and first.role == "counts" and name == "cumsum":
        return replace(first, role="offsets")
    if isinstance(first, Routing) and first.role == "permutation" and name in ("floordiv", "floor_divide"):
        # Each token has `args[1]` rows, one for each of its experts.
        *tokens, copies = first.axis
        return replace(first, axis=tuple(tokens)) if copies == args[1] else first if args[1] == 1 else None
    return None


def _is(form: Form | None, role: str) -> bool:
    return isinstance(form, Routing) and form.role == role


def _gathered(rows: Packed, permutation: Any, forms: dict[Node, Form]) -> Form | None:
    if rows.order or in_order(rows.axes[:1]) != in_order([permutation.axis]):
        return None
    keys: Any = forms[permutation.order]
    return replace(rows, axes=(keys.axes[0], *rows.axes[1:]), order=permutation.order)


def _put_back(permutation: Any, rows: Form | None, target: Packed) -> Form | None:
    """Every row of the target is overwritten."""
    if not (_is(permutation, "permutation") and isinstance(rows, Packed) and rows.order is permutation.order):
        return None
    return Packed(rows.axes, rows.length) if permutation.axis == rows.axes[0] == target.axes[0] else None
