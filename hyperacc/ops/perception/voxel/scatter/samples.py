"""Sample calls of the reductions of dynamic scatter."""

import torch

from hyperacc.ops.core.samples import Maker, Sample
from hyperacc.ops.perception.voxel.scatter import MAX, MEAN, SUM


def _arguments(make: Maker, points: int, channels: int, voxels: int, mode: int) -> tuple[object, ...]:
    voxel = (torch.arange(points, dtype=torch.int32, device=make.device) + 1) % (voxels + 1) - 1
    return make(points, channels), voxel, voxel[voxel >= 0].bincount().int(), mode


SAMPLES = (
    Sample("max", lambda make: _arguments(make, 40, 64, 1, MAX)),
    Sample("mean", lambda make: _arguments(make, 300, 5, 70, MEAN)),
    Sample("sum", lambda make: _arguments(make, 9, 131, 4, SUM)),
    Sample("empty", lambda make: _arguments(make, 0, 3, 0, MAX)),
)
