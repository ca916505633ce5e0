"""What the two deformable operators share: sampling from the levels of a flattened pyramid."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor


def levels(rows: Tensor, shapes: Tensor, starts: Tensor) -> list[Tensor]:
    """The [N, C, H, W] maps that begin at the rows `starts` of [N, rows, C]."""
    sides, firsts, count = shapes.reshape(-1, 2).tolist(), starts.flatten().tolist(), rows.shape[1]
    sizes = [height * width for height, width in sides]
    for (height, width), first in zip(sides, firsts, strict=True):
        if min(height, width) < 1 or not 0 <= first <= count - height * width:
            raise IndexError(
                f"a level of {height}x{width} that starts at row {first} does not fit in {count} rows"
            )
    if [*firsts, count] == [0, *itertools.accumulate(sizes)]:
        parts = rows.split(sizes, 1)  # whose backward fills one gradient, not one for each slice
    else:
        parts = [rows[:, first : first + size] for first, size in zip(firsts, sizes, strict=True)]
    return [part.transpose(1, 2).unflatten(2, side) for part, side in zip(parts, sides, strict=True)]


def sample(maps: Tensor, locations: Tensor) -> Tensor:
    """[N, C, A, B] from [N, C, H, W] at normalised (x, y) [N, A, B, 2]. Off the map or NaN gives zero."""
    near = torch.where(locations.abs() < 4, locations, -4.0)
    return F.grid_sample(maps, 2 * near - 1, mode="bilinear", padding_mode="zeros", align_corners=False)


def check_levels(shapes: Tensor, starts: Tensor, counts: tuple[int, ...]) -> None:
    if shapes.shape != (*counts, 2) or starts.shape != counts:
        raise ValueError(
            f"the level shapes must be {[*counts, 2]} and their starts {list(counts)}, "
            f"got {list(shapes.shape)} and {list(starts.shape)}"
        )
    if shapes.is_floating_point() or starts.is_floating_point():
        raise TypeError(f"level shapes and starts must be integers, got {shapes.dtype} and {starts.dtype}")


def on_borders(locations: Tensor, sizes: Tensor) -> Tensor:
    """Where a location lies between two cells of a map of `sizes` (W, H), which rounding chooses between.

    Each side has its own slope, so two correct kernels may differ there. Models start exactly there.
    """
    position = locations.detach().float() * sizes - 0.5
    return ((position - position.round()).abs() < 1e-3).any(-1, keepdim=True)
