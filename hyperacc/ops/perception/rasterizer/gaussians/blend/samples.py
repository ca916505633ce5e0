"""Sample calls of the blending."""

import torch

from hyperacc.ops.core.samples import Maker, Sample
from hyperacc.ops.perception.rasterizer.gaussians import tiles


def _call(
    make: Maker, count: int, width: int, height: int, sharpness: float, opacity: tuple[float, float]
) -> tuple[object, ...]:
    conic = (sharpness, 2 * sharpness), (-sharpness / 2, sharpness / 2), (sharpness, 2 * sharpness)
    ranges = (0, width), (0, height), *conic, opacity, (1, 5), (9, 9)
    splats = torch.stack([make.uniform(low, high, count, grad=False) for low, high in ranges], 1)
    lists = tiles.by_sorting(splats, width, height)
    return splats.requires_grad_(), make.uniform(0, 1, count, 3), *lists, width, height


SAMPLES = (
    Sample("four-tiles", lambda make: _call(make, 4, 27, 19, 0.1, (0.2, 0.9))),
    Sample("opaque", lambda make: _call(make, 6, 7, 5, 0.02, (0.9, 1.1))),
    Sample("empty", lambda make: _call(make, 0, 20, 5, 0.1, (0, 1))),
)
