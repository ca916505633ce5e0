"""Lists the splats of each tile, nearest first. Equal depths keep their order."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperacc.hardware.backends import backend_for
from hyperacc.hardware.devices import CPU
from hyperacc.hardware.native import Kernel
from hyperacc.ops.core.arguments import constant
from hyperacc.ops.perception.rasterizer.gaussians.splats import DEPTH, RADIUS, TILE, tiles_in

_place = Kernel("ha_gaussian_tiles")

#: The fewest splats that repay a thread.
_MIN_RUN = 4096


def lists(splats: Tensor, width: int, height: int) -> tuple[Tensor, Tensor]:
    """int64 `offsets` and int32 `ids`. Tile t, counted by rows, has ids[offsets[t] : offsets[t + 1]]."""
    make_lists = _by_counting if backend_for(splats) == CPU else by_sorting
    return make_lists(splats, width, height)


def _by_counting(splats: Tensor, width: int, height: int) -> tuple[Tensor, Tensor]:
    splats = splats.contiguous()
    # Positive floats are in the order of their bits, and torch has a radix sort for integers.
    order = splats[:, DEPTH].contiguous().view(torch.int32).argsort(stable=True)
    runs = min(torch.get_num_threads(), -(-len(splats) // _MIN_RUN))
    sizes = len(splats), runs, width, height
    counts = order.new_zeros((runs, tiles_in(width) * tiles_in(height)))
    _place(splats, order, counts, None, *sizes)
    offsets = F.pad(counts.sum(0).cumsum(0), (1, 0))
    cursors = offsets[:-1] + counts.cumsum(0) - counts
    ids = order.new_empty(int(offsets[-1]), dtype=torch.int32)
    _place(splats, order, cursors, ids, *sizes)
    return offsets, ids


def by_sorting(splats: Tensor, width: int, height: int) -> tuple[Tensor, Tensor]:
    across, down = tiles_in(width), tiles_in(height)
    order = splats[:, DEPTH].argsort(stable=True)
    centers, radii = splats[order, :2], splats[order, RADIUS, None]
    limit = constant([across, down], splats.device, splats.dtype)
    low, high = (
        (edge / TILE).clamp(min=0).minimum(limit).long()
        for edge in (centers - radii, centers + radii + (TILE - 1))
    )
    spans = (high - low) * (radii > 0)
    areas = spans.prod(1)
    owners = torch.repeat_interleave(areas)
    within = torch.arange(len(owners), device=splats.device) - (areas.cumsum(0) - areas)[owners]
    corners, wide = (low[:, 1] * across + low[:, 0])[owners], spans[owners, 0]
    tiles, by_tile = (corners + within // wide * across + within % wide).int().sort(stable=True)
    every_tile = torch.arange(across * down + 1, dtype=torch.int32, device=tiles.device)
    return torch.searchsorted(tiles, every_tile), order[owners[by_tile]].int()
