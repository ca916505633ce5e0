"""Picks the rows of an output layer's input that a loss needs, also where `padding` has left some out."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from hyperacc.hardware.devices import adapter
from hyperacc.passes.model.deferred import functions, rows
from hyperacc.passes.model.deferred.layout import Layout, host_range
from hyperacc.passes.model.deferred.tensor import as_plain
from hyperacc.passes.model.ignored_labels.recipes import Recipe


class Chosen(NamedTuple):
    #: Flat positions in the lazy tensor, on its device.
    positions: Tensor
    #: The row of the output layer's input for each. They may be the host's.
    rows: Tensor


def packing_of(recipe: Recipe) -> Layout | None:
    """Which rows of the output layer's input exist, unless all do."""
    found = rows.stored(recipe.sources[0].term.x)
    return found.layout if found and len(found.leading) == 1 else None


def at(recipe: Recipe, positions: Tensor | None) -> Chosen | None:
    return None if positions is None else Chosen(positions, recipe.rows.flatten()[positions])


def labelled(recipe: Recipe, packing: Layout | None, has_label: Tensor) -> Chosen | None:
    """Found on the host. None if all rows have a label. Without any, a packed input gives one that exists."""
    if recipe.is_whole:
        table, has_label = host_range(len(has_label)), has_label.cpu()
    else:
        table, has_label = torch.stack([recipe.rows.flatten(), has_label.to(recipe.rows.device)]).cpu()
    if has_label.all():
        return None
    positions = has_label.nonzero().flatten()
    if packing and not len(positions):
        positions = (packing.slots[table] >= 0).nonzero().flatten()[:1]
    return Chosen(adapter(recipe.rows.device).send(positions), table[positions])


def existing(recipe: Recipe, packing: Layout) -> tuple[Chosen, Layout]:
    """The positions whose rows exist, and the layout of a result that has a number for each of those."""
    table = host_range(packing.count) if recipe.is_whole else recipe.rows.flatten().cpu()
    layout = Layout((packing.slots[table] >= 0).nonzero().flatten(), len(table), recipe.rows.device)
    return Chosen(layout.index, table[layout.where]), layout


def classes(inputs: list[Tensor], where: Tensor | None, target: Tensor) -> Tensor | None:
    """As `Scoring.classes`, for those rows of inputs that `shared_prefix` has merged."""
    merged = rows.common_merging(inputs)
    if not merged or where is None or not target.is_cpu:
        return None
    return merged.classes[where] + 2 * merged.count * target  # a class lies between -count and count


def inputs_at(x: Tensor, where: Tensor | None) -> Tensor:
    """Those rows, or all of them."""
    if where is None:
        return as_plain(x)
    found = functions.select(x, where.cpu()) if rows.is_deferred(x) else None
    if found is not None:
        return found
    return as_plain(x).index_select(0, adapter(x.device).send(where) if where.is_cpu else where)
