"""Attention over merged rows by torch's own kernel, for a device or a dtype without one of ours.

Each example's own queries are cut into tiles of equal height, and a tile attends to all its example's keys.
So one call serves any number of groups, and a prefix's queries are in it once.
"""

from __future__ import annotations

import torch

from hyperacc.hardware.devices import adapter
from hyperacc.passes.model.deferred.layout import host_range
from hyperacc.passes.model.packing.operators import Tiles
from hyperacc.passes.model.packing.plan import MergedPacking

#: Each tile has a copy of its example's keys. With this many for each example, they take twice stock's.
_MOST_TILES = 2
#: On an accelerator, batches of one padded shape have at most this many counts of tiles.
_TILE_COUNTS = 8


def tiles_of(packing: MergedPacking, window: int, most_share: float) -> Tiles | None:
    """A query sees `window` keys before itself, or with -1 all. None if the tiles would have more than this
    share of the padded batch's queries.
    """
    device, length, sizes = adapter(packing.layout.device), packing.length, packing.ends - packing.starts
    step = 1 if device.is_host else -(-_MOST_TILES * len(sizes) // _TILE_COUNTS)

    def count_at(height: int) -> int:
        return -(-int((-(-sizes // height)).sum()) // step) * step

    heights = [-(-length >> halvings) for halvings in range(length.bit_length())]
    counts = {height: count_at(height) for height in heights}
    fitting = [height for height in heights if counts[height] <= _MOST_TILES * len(sizes)]
    height = min(fitting, key=lambda height: height * counts[height])
    if height * counts[height] > most_share * len(sizes) * length:
        return None
    examples, numbers = (host_range(-(-length // height)) * height < sizes[:, None]).nonzero().unbind(1)
    positions = (packing.starts[examples] + numbers * height)[:, None] + host_range(height)
    ends = packing.ends[examples, None]
    index = (positions < ends).flatten().nonzero().flatten()
    # Spare places repeat the last query, spare tiles the last tile, and the fillers the last row.
    index = index[host_range(packing.layout.capacity).clamp(max=len(index) - 1)]
    filled = host_range(counts[height]).clamp(max=len(examples) - 1)
    examples, last = examples[filled], positions.minimum(ends - 1)[filled]
    first = packing.apart.starts[examples, None].maximum(last - (window if window >= 0 else length))
    keys = packing.layout.slots.clamp(min=0).view(-1, length)[examples]
    return Tiles(*map(device.send, (keys.gather(1, last), keys, torch.stack([first, last]), index)))
