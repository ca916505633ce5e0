"""Sample calls of deformable aggregation."""

from typing import Any

import torch

from hyperacc import ops
from hyperacc.ops.core.samples import Case, Maker, Sample
from hyperacc.ops.perception.deform_agg import reference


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


def deform_agg(make: Maker, scale: int = 1) -> Case:
    """Sparse4D: batch 6, 1,220 anchors of 13 points, 6 cameras of 70 degrees in a ring, 256 channels."""
    levels, views = [(64, 176), (32, 88), (16, 44), (8, 22)], (6, 1220 * scale, 13, 6)
    features, shapes, starts, _, weights = arguments(make, levels, views, 256, 8)
    bearing = make.uniform(0, 360, *views[:2], 1, 1) + 3 * make(*views[:3], 1)
    x = (bearing - 60 * torch.arange(6, device=make.device) + 180) % 360 - 180
    y = make.uniform(0.2, 0.8, *views[:2], 1, 1) + 0.05 * make(*views[:3], 1)
    locations = torch.stack([x / 70 + 0.5, y.expand_as(x)], -1).detach().requires_grad_()
    inputs = features, shapes, starts, locations, weights
    return Case(
        inputs,
        reference,
        ops.deformable_aggregation,
        features.nbytes + 2 * weights.nbytes,
        compiles=False,
    )


BENCHMARKS = {"deform_agg": deform_agg}
