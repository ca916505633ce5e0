"""Writes out `multi_head_attention_forward`, which Dynamo keeps as one node, in operators that have rules."""

from __future__ import annotations

import inspect
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch.fx import Node

from hyperacc.passes.model.capture.graph import value_of

_UNSUPPORTED = ("bias_k", "bias_v", "add_zero_attn", "use_separate_proj_weight", "static_k", "static_v")


def write_out(graph: fx.Graph) -> None:
    for node in [node for node in graph.nodes if node.target is F.multi_head_attention_forward]:
        bound = inspect.signature(F.multi_head_attention_forward).bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        if _fits(node, bound.arguments):
            with graph.inserting_before(node):
                result = _attention(graph, **bound.arguments)
            for user in list(node.users):
                user.replace_all_uses_with(result)
                graph.erase_node(user)
            graph.erase_node(node)


def _fits(node: Node, given: dict[str, Any]) -> bool:
    reads_weights = any(u.target is not operator.getitem or (u.args[1] != 0 and u.users) for u in node.users)
    padding, mask = (given[name] and value_of(given[name]) for name in ("key_padding_mask", "attn_mask"))
    if padding is None or not padding.is_floating_point() or value_of(given["query"]).dim() != 3:
        return False
    is_added = mask is None or (mask.is_floating_point() and mask.dim() == 2)
    return is_added and not (reads_weights or any(given[name] for name in _UNSUPPORTED))


def _attention(graph: fx.Graph, num_heads: int, key_padding_mask: Node, attn_mask: Any, **given: Any) -> Node:
    """The query, the key and the value are [positions, batch, width]."""

    def call(function: Any, *args: Any, **kwargs: Any) -> Node:
        node = graph.call_function(function, args, kwargs)
        values, keywords = fx.map_arg((args, kwargs), value_of)
        node.meta["example_value"] = function(*values, **keywords)
        return node

    def heads(x: Node, part: int) -> Node:
        span = slice(part * width, (part + 1) * width)
        weight, bias = (
            given[n] and call(operator.getitem, given[n], span) for n in ("in_proj_weight", "in_proj_bias")
        )
        split = call(torch.unflatten, call(F.linear, x, weight, bias), -1, (num_heads, width // num_heads))
        return call(torch.permute, split, (1, 2, 0, 3))

    width, rate = given["embed_dim_to_check"], given["dropout_p"] if given["training"] else 0.0
    q, k, v = (heads(given[name], part) for part, name in enumerate(("query", "key", "value")))
    mask = call(operator.getitem, key_padding_mask, (slice(None), None, None))
    mask = mask if attn_mask is None else call(torch.add, mask, attn_mask)
    if given["need_weights"]:  # torch then takes no fused kernel, and so draws other random numbers
        scaled = call(torch.mul, q, (width // num_heads) ** -0.5)
        scores = call(torch.add, call(torch.matmul, scaled, call(torch.transpose, k, -2, -1)), mask)
        result = call(torch.matmul, call(F.dropout, call(torch.softmax, scores, -1), rate), v)
    else:
        result = call(F.scaled_dot_product_attention, q, k, v, mask, rate)
    joined = call(torch.flatten, call(torch.permute, result, (2, 0, 1, 3)), 2)
    return call(F.linear, joined, given["out_proj_weight"], given["out_proj_bias"])
