"""Sample calls of deformable aggregation."""

from __future__ import annotations

from typing import Any

import torch

from hyperacc.ops.core.samples import Maker, Sample


def arguments(
    make: Maker, levels: list[tuple[int, int]], views: tuple[int, int, int, int], channels: int, groups: int
) -> tuple[Any, ...]:
    """`views` counts batch items, anchors, points and cameras."""
    shapes = torch.tensor([levels] * views[3], device=make.device)
    sizes = shapes.prod(2).flatten()
    starts = (sizes.cumsum(0) - sizes).view(views[3], -1)
    features = make(views[0], int(sizes.sum()), channels)
    return (
        features,
        shapes,
        starts,
        make.uniform(-0.1, 1.1, *views, 2),
        make.uniform(0, 1, *views, len(levels), groups),
    )


SAMPLES = (
    Sample("cameras", lambda make: arguments(make, [(4, 6), (2, 3)], (1, 2, 2, 2), 256, 8)),
    Sample("odd", lambda make: arguments(make, [(3, 1)], (2, 2, 1, 3), 33, 3)),
    Sample("empty", lambda make: arguments(make, [(2, 2)], (1, 0, 2, 2), 4, 2)),
)
