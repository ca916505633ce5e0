"""Sample calls of deformable attention."""

from __future__ import annotations

from typing import Any

import torch

from hyperacc.ops.core.samples import Maker, Sample


def arguments(
    make: Maker, levels: list[tuple[int, int]], batch: int, queries: int, heads: int, width: int, points: int
) -> tuple[Any, ...]:
    shapes = torch.tensor(levels, device=make.device)
    sizes, each = shapes.prod(1), (batch, queries, heads, len(levels), points)
    value = make(batch, int(sizes.sum()), heads, width)
    return (
        value,
        shapes,
        sizes.cumsum(0) - sizes,
        make.uniform(-0.2, 1.2, *each, 2),
        make.uniform(0, 1, *each),
    )


SAMPLES = (
    Sample("pyramid", lambda make: arguments(make, [(6, 7), (3, 4)], 1, 9, 2, 32, 2)),
    Sample("odd", lambda make: arguments(make, [(5, 3), (1, 1), (2, 1)], 2, 3, 1, 37, 1)),
    Sample("empty", lambda make: arguments(make, [(2, 2)], 1, 0, 2, 4, 2)),
)
