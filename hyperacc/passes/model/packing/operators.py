"""The operators that a packed graph has besides the block's own.

A packed tensor has stock's axes, with a batch of 1 and all the kept positions on its axis of positions.
`index` [rows] has each row's flat position in the padded batch, and `slots` [batch, length] each position's
row. A position that was left out points to some other row, whose values the mask then hides. The copies of a
merged row all point to that.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperacc.compat.torch import attention
from hyperacc.hardware.backends import is_plain
from hyperacc.ops.core.arguments import widened
from hyperacc.ops.layers.attention import dropout, flash
from hyperacc.passes.model.packing.axes import Axes

#: The symbols in the axes that these functions take.
BATCH, LENGTH = "batch", "length"


def _factors(axes: Axes, batch: Any, length: Any) -> list[Any]:
    return [batch if f == BATCH else length if f == LENGTH else f for axis in axes for f in axis]


def shape_of(axes: Axes, batch: Any, length: Any) -> list[Any]:
    return [math.prod(_factors((axis,), batch, length)) for axis in axes]


def padded_shape(axes: Axes, slots: Tensor) -> torch.Size:
    return torch.Size(shape_of(axes, *slots.shape))


def _places(axes: Axes) -> tuple[int, ...]:
    """Where the batch, if there is one, and the positions stand among the factors."""
    factors = [factor for axis in axes for factor in axis]
    return (factors.index(BATCH), factors.index(LENGTH)) if BATCH in factors else (factors.index(LENGTH),)


def pack(x: Tensor, axes: Axes, index: Tensor, slots: Tensor) -> Tensor:
    """For any tensor that can be broadcast to the axes."""
    places = _places(axes)
    x = x.expand(shape_of(axes, *slots.shape)).reshape(_factors(axes, *slots.shape))
    if len(places) == 1:
        x = x.index_select(places[0], index % slots.shape[1])
    else:
        x = x.movedim(places, (0, 1)).flatten(0, 1).index_select(0, index)[None].movedim((0, 1), places)
    return x.reshape(shape_of(axes, 1, index.shape[0]))


def _copies(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """`index_select`, whose backward adds up the gradients of one row's copies in float32."""
    return (widened(x) if x.requires_grad else x).index_select(axis, index).to(x.dtype)


def narrow(x: Tensor, axes: Axes, rows: Tensor) -> Tensor:
    """Those of a packed tensor's rows."""
    x = _copies(x.reshape(_factors(axes, 1, -1)), _places(axes)[-1], rows)
    return x.reshape(shape_of(axes, 1, rows.shape[0]))


def unpack(x: Tensor, axes: Axes, slots: Tensor) -> Tensor:
    places, x = _places(axes), x.reshape(_factors(axes, 1, -1))
    if len(places) == 1:
        x = x.index_select(places[0], slots[0])
    else:
        x = _copies(x.movedim(places, (0, 1)).squeeze(0), 0, slots.flatten())
        x = x.unflatten(0, slots.shape).movedim((0, 1), places)
    return x.reshape(shape_of(axes, *slots.shape))


def drop(x: Tensor, rate: float, axes: Axes, order: tuple[int, ...], index: Tensor, slots: Tensor) -> Tensor:
    """Dropout with stock's mask, drawn at the padded shape. `order` has the axes by their strides."""
    shape = shape_of(axes, *slots.shape)
    blank = x.new_empty([shape[axis] for axis in order]).permute(
        [order.index(axis) for axis in range(x.dim())]
    )
    if x.is_cpu and not torch.compiler.is_compiling():
        return x * pack(blank.bernoulli_(1 - rate), axes, index, slots).div_(1 - rate)
    is_kept = nn.functional.dropout(torch.ones_like(blank), rate) != 0
    return x * pack(is_kept, axes, index, slots) * (1 / (1 - rate))


class Kernel(NamedTuple):
    """How one batch's attention can do without the padding."""

    #: On CPU, `flash.Settings.spans`. Elsewhere the first row of each sequence, and the end of the last.
    table: Tensor
    #: How many keys before and after itself a query sees, with -1 for all. None if only the mask can tell.
    reach: tuple[int, int] | None
    #: Where rows are merged: the rows of each example's keys, end to end, and off the CPU their `table`.
    key_rows: Tensor | None = None
    key_table: Tensor | None = None


class Tiles(NamedTuple):
    """The merged rows of one batch, cut up for torch's own attention. See `tiles.py`."""

    #: The rows of the queries [tiles, height] and of the keys [tiles, length].
    queries: Tensor
    keys: Tensor
    #: [2, tiles, height]: the first and the last key that each query sees.
    bounds: Tensor
    #: For each row, its flat place among the queries.
    places: Tensor


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    settings: dict[str, Any],
    dtype: torch.dtype,
    copies: int,
    kernel: Kernel | Tiles | None,
    index: Tensor,
    query_slots: Tensor,
    key_slots: Tensor,
) -> Tensor:
    """`scaled_dot_product_attention` with these keywords.

    The mask is stock's, and `dtype` the result's. Stock's call has each head of k and v `copies` times.
    """
    if isinstance(kernel, Tiles):
        (first, last), positions = kernel.bounds[..., None], torch.arange(key_slots.shape[1], device=q.device)
        mask, settings = (
            ((first <= positions) & (positions <= last))[:, None],
            settings | {"is_causal": False},
        )
        index, query_slots, key_slots = kernel.places, kernel.queries, kernel.keys
    elif kernel is not None and (not q.is_cpu or (not torch.compiler.is_compiling() and is_plain((q, k, v)))):
        q, k, v = (x.to(dtype) for x in (q, k, v))
        if kernel.key_rows is not None:
            k, v = (_unpack_heads(x, kernel.key_rows[None]) for x in (k, v))
        if q.is_cpu:
            return _attend_on_cpu(q, k, v, mask, settings, kernel, (*query_slots.shape, key_slots.shape[1]))
        q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
        tables = kernel.table, kernel.table if kernel.key_table is None else kernel.key_table
        result = attention.varlen(q, k, v, tables, query_slots.shape[1], settings.get("scale"), kernel.reach)
        return result.transpose(0, 1)[None]
    q, k, v = _unpack_heads(q, query_slots), _unpack_heads(k, key_slots), _unpack_heads(v, key_slots)
    if copies > 1:
        k, v = (x[:, :, None].expand(-1, -1, copies, -1, -1).flatten(1, 2) for x in (k, v))
    result = nn.functional.scaled_dot_product_attention(q, k, v, mask, **settings)
    return result.transpose(1, 2).flatten(0, 1).index_select(0, index).transpose(0, 1)[None]


def _unpack_heads(x: Tensor, slots: Tensor) -> Tensor:
    rows = _copies(x.squeeze(0).transpose(0, 1), 0, slots.flatten())
    return rows.unflatten(0, slots.shape).transpose(1, 2)


def _attend_on_cpu(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    settings: dict[str, Any],
    kernel: Kernel,
    sizes: tuple[int, ...],
) -> Tensor:
    shape, scale = (sizes[0], q.shape[1], *sizes[1:]), settings.get("scale")
    is_simple = kernel.reach in ((-1, 0), (-1, -1))
    chosen = flash.Settings(
        causal=kernel.reach == (-1, 0),
        scale=q.shape[3] ** -0.5 if scale is None else scale,
        bias=None if is_simple else flash.bias_of(mask, shape),
        noise=dropout.noise_for(shape, settings["dropout_p"]) if settings.get("dropout_p") else None,
        spans=kernel.table,
    )
    return flash.attend(chosen, *(x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v)))
