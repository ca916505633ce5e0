"""Sample calls of deformable attention."""

from typing import Any

import torch

from hyperacc import ops
from hyperacc.ops.core.samples import Case, Maker, Sample, mmcv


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


def deform_attn(make: Maker, scale: int = 1) -> Case:
    """An encoder layer: 7,729 pixels and queries, 8 heads of 32, 4 levels, 4 points, sampling anywhere."""
    from transformers.models.deformable_detr.modeling_deformable_detr import MultiScaleDeformableAttention

    levels, module = [(58, 100), (29, 50), (15, 25), (8, 13)], MultiScaleDeformableAttention()
    value, shapes, starts, _, weights = arguments(make, levels, 1, 7729 * scale, 8, 32, 4)
    locations = make.uniform(0, 1, *weights.shape, 2)
    return Case(
        (value, shapes, starts, locations, weights),
        lambda value, shapes, *rest: module(value, shapes, levels, *rest, 64),
        ops.ms_deform_attn,
        5 * value.nbytes + 3 * (locations.nbytes + weights.nbytes),
        mmcv("multi_scale_deform_attn.MultiScaleDeformableAttnFunction.apply", 64),
    )


BENCHMARKS = {"deform_attn": deform_attn}
