"""Rewrites a decoding step's graph: attention reads the cache without a copy, and CPU gets our kernels."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from hyperacc.compat.torch.tensors import read_address
from hyperacc.hardware import native
from hyperacc.passes.model.capture.graph import value_of
from hyperacc.passes.model.deferred.operators import argument
from hyperacc.passes.model.packing.axes import sizes_of
from hyperacc.passes.model.packing.proof import SDPA
from hyperacc.passes.model.packing.terms import name_at

_linear_kernel = native.Kernel("ha_decoding_linear")
_attention_kernel = native.Kernel("ha_decoding_attention")

#: With more rows, a product is no longer bound by reading its weight. CPUs may have units for 16 bits.
_MOST_ROWS, _MOST_ROWS_16_BIT = 64, 16
#: A smaller weight does not repay the call.
_LEAST_WEIGHT = 1 << 12
_ALL = slice(None)


def rewrite(graph: fx.Graph) -> bool:
    """True if it has put one of our kernels in."""
    has_kernel = False
    for node in list(graph.nodes):
        if name_at(node) == "linear":
            has_kernel |= _rewrite_linear(node)
        elif name_at(node) == SDPA:
            has_kernel |= _rewrite_attention(node)
    return has_kernel


def _is_served(*values: Tensor) -> bool:
    return native.is_tuned() and all(x.is_cpu and x.dtype in native.DTYPES for x in values)


def _rewrite_linear(node: fx.Node) -> bool:
    x, weight, bias = (argument(node.args, node.kwargs, *at) for at in enumerate(("input", "weight", "bias")))
    w, y = value_of(weight), value_of(node)
    fits = weight.op == "placeholder" and w.dim() == 2 and w.is_contiguous() and w.numel() >= _LEAST_WEIGHT
    if bias is not None:
        b = value_of(bias)
        fits = fits and (b.dtype, b.shape, b.stride()) == (w.dtype, w.shape[:1], (1,))
    if not (fits and w.dtype in (y.dtype, torch.float32) and _is_served(value_of(x), w, y)):
        return False
    node.op, node.target, node.args, node.kwargs = "call_function", linear, (x, weight, bias, y.dtype), {}
    return True


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`dtype` is the result's, which autocast may have chosen."""
    n, k = weight.shape
    if (m := x.numel() // k) > (_MOST_ROWS if dtype is torch.float32 else _MOST_ROWS_16_BIT):
        return F.linear(x, weight, bias)
    x, y = x.contiguous(), x.new_empty((*x.shape[:-1], n), dtype=dtype)
    bias_address = None if bias is None else read_address(bias)
    _linear_kernel(x, read_address(weight), bias_address, y, m, n, k, x.dtype, weight.dtype, dtype)
    return y


def _before_repeating(node: Any) -> list[Any]:
    """The nodes of transformers' `repeat_kv` that give this one, and then the heads that it repeats."""
    chain = [node]
    for name in ("reshape", "expand", "getitem"):
        if name_at(chain[-1]) != name or len(chain[-1].users) > 1:
            return [node]
        chain.append(chain[-1].args[0])
    repeated, _, with_axis, heads = chain
    if tuple(with_axis.args[1]) != (_ALL, _ALL, None, _ALL, _ALL):
        return [node]
    before, after = sizes_of(value_of(heads)), sizes_of(value_of(repeated))
    return chain if len(after) == 4 and (before[0], *before[2:]) == (after[0], *after[2:]) else [node]


def _rewrite_attention(node: fx.Node) -> bool:
    names = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
    q, k, v, mask, dropout, is_causal = (argument(node.args, node.kwargs, *at) for at in enumerate(names))
    if dropout or is_causal or mask is None or any(value_of(x).dim() != 4 for x in (q, k, v, mask)):
        return False
    queries, seen = sizes_of(value_of(q)), sizes_of(value_of(mask))
    chains = _before_repeating(k), _before_repeating(v)
    keys, values = (sizes_of(value_of(chain[-1])) for chain in chains)
    is_plain = (
        queries[0] == keys[0] == seen[0] and keys[:3] == values[:3] and seen[1:] == ((1,), (1,), keys[2])
    )
    if not is_plain or queries[2] != (1,):
        return False
    operands = q, chains[0][-1], chains[1][-1]
    examples = [value_of(x) for x in (*operands, node)]
    has_kernel = _is_served(*examples) and len({x.dtype for x in examples}) == 1
    has_kernel = has_kernel and value_of(mask).dtype is torch.bool and keys == values
    scale = node.kwargs.get("scale")
    node.op, node.target = "call_function", attend if has_kernel else attend_in_groups
    node.args, node.kwargs = (*operands, mask, scale), {}
    for unused in (*chains[0][:-1], *chains[1][:-1]):
        node.graph.erase_node(unused)
    return has_kernel


def attend_in_groups(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """For one query [rows, heads, 1, width]. The heads that share keys take the place of the queries."""
    rows, heads, _, width = q.shape
    grouped = q.reshape(rows, keys.shape[1], -1, width)
    return F.scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).reshape(
        rows, heads, 1, -1
    )


def attend(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    (rows, heads, length, width), strides = keys.shape, keys.stride()
    if strides != values.stride() or strides[2:] != (width, 1) or mask.stride(3) != 1:
        return attend_in_groups(q, keys, values, mask, scale)
    q, y = q.contiguous(), q.new_empty(q.shape)
    sizes = native.struct(rows, heads, q.shape[1] // heads, length, width, *strides[:2], mask.stride(0))
    _attention_kernel(q, keys, values, mask, y, sizes, width**-0.5 if scale is None else scale, q.dtype)
    return y
