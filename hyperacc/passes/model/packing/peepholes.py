"""Two patterns in a block's graph that cost a pass over all its rows for nothing."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from hyperacc.passes.model.capture.graph import value_of
from hyperacc.passes.model.packing.axes import is_fixed, sizes_of
from hyperacc.passes.model.packing.terms import name_at

_ALL = slice(None)


def before_repeating(x: Any) -> tuple[Node, int]:
    """For keys or values [batch, heads, positions, width]: the node that they repeat, and how often."""
    if name_at(x) != "reshape" or name_at(expanded := x.args[0]) != "expand":
        return x, 1
    spread = expanded.args[0]
    if name_at(spread) != "getitem" or spread.args[1] != (_ALL, _ALL, None, _ALL, _ALL):
        return x, 1
    sizes: Any = sizes_of(value_of(expanded))
    batch, heads, copies, *rest = sizes
    if sizes_of(value_of(spread.args[0])) != (batch, heads, *rest) or not is_fixed(heads + copies):
        return x, 1
    is_repeat = sizes_of(value_of(x)) == (batch, (heads[0] * copies[0],), *rest)
    return (spread.args[0], copies[0]) if is_repeat else (x, 1)


def _add_scaled_product(base: Tensor, x: Tensor, weight: Tensor, scale: float) -> Tensor:
    return torch.addmm(base.flatten(0, -2), x.flatten(0, -2) * scale, weight.t()).view(base.shape)


def fold_adapters(graph: fx.Graph) -> None:
    """LoRA's `base + linear(x, weight) * scale` scales the narrow x instead, and adds within the product."""
    for node in list(graph.nodes):
        if node.target is not operator.add or not all(isinstance(x, Node) for x in node.args):
            continue
        base, scaled = node.args
        if scaled.target is not operator.mul or not isinstance(scaled.args[1], int | float):
            continue
        product, scale = scaled.args
        if (
            name_at(product) != "linear"
            or product.args[2:] != (None,)
            or len(product.users) + len(scaled.users) > 2
        ):
            continue
        (x, weight, _), values = product.args, [value_of(n) for n in (base, product)]
        is_alike = len({(value.dtype, sizes_of(value)) for value in values}) == 1
        if is_alike and values[1].dim() > 1 and value_of(x).dtype == values[1].dtype != torch.float16:
            node.target, node.args = _add_scaled_product, (base, x, weight, scale)
            graph.erase_node(scaled)
            graph.erase_node(product)
