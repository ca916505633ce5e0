"""Sample calls of the cell computation."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyperacc import ops
from hyperacc.hardware.backends import use_backend
from hyperacc.hardware.devices import REFERENCE
from hyperacc.ops.core.samples import Case, Maker, Sample, mmcv
from hyperacc.ops.perception.voxel import Grid

_GRID = Grid.of([0.25, 0.125, 2], [-2, -1, -1, 2, 1.5, 1]).arguments

SAMPLES = (
    Sample("cloud", lambda make: (make(700, 5, grad=False), *_GRID)),
    Sample("empty", lambda make: (make(0, 3, grad=False), *_GRID)),
)


def lidar_sweep(make: Maker, count: int, features: int) -> Tensor:
    """Like a lidar's: dense near the sensor, and mostly on the ground."""
    distance, angle = 2 + (18 * make(count)).abs(), make.uniform(0, 2 * math.pi, count)
    height = -1.7 + 0.05 * make(count) + (make.uniform(-4, 3, count)).clamp(min=0)
    xyz = torch.stack([distance * angle.cos(), distance * angle.sin(), height], 1)
    return torch.cat([xyz, make(count, features - 3)], 1).detach()


def _voxels(points: int, features: int, *settings: Any) -> Callable[..., Case]:
    def voxelize(cloud: Tensor) -> object:
        return ops.voxelization(cloud, *settings)

    def case(make: Maker, scale: int = 1) -> Case:
        inputs = [lidar_sweep(make, points * scale, features)]
        peers = mmcv("voxelization", *settings, on_cpu=True)
        return Case(inputs, use_backend(REFERENCE)(voxelize), voxelize, 0, peers, compiles=False)

    return case


BEVFUSION = [0.075, 0.075, 0.2], [-54, -54, -5, 54, 54, 3]


_PILLARS = [0.25, 0.25, 8], [-50, -50, -5, 50, 50, 3]


def dynamic_scatter(make: Maker, scale: int = 1) -> Case:
    """The maximum of 64 features of 300,000 points in pillars."""
    coors = ops.voxelization(lidar_sweep(make, 300_000 * scale, 3), *_PILLARS, -1)

    def eager(feats: Tensor, coors: Tensor) -> Tensor:
        cells, voxel = coors.unique(dim=0, return_inverse=True)
        zeros, rows = feats.new_zeros(len(cells), feats.shape[1]), voxel[:, None].expand_as(feats)
        return zeros.scatter_reduce(0, rows, feats, "amax", include_self=False)[int(cells[0, 0] < 0) :]

    feats = make(len(coors), 64)
    peers = mmcv("dynamic_scatter", "max")
    return Case((feats, coors), eager, ops.dynamic_scatter, 3 * feats.nbytes, peers, compiles=False)


BENCHMARKS = {
    "voxel_bevfusion": _voxels(300_000, 5, *BEVFUSION, 10, 120_000),
    "voxel_nuscenes_pillars": _voxels(300_000, 5, *_PILLARS, 64, 30_000),
    "voxel_kitti_pillars": _voxels(120_000, 4, [0.16, 0.16, 4], [0, -39.68, -3, 69.12, 39.68, 1], 32, 16_000),
    "voxel_kitti_second": _voxels(120_000, 4, [0.05, 0.05, 0.1], [0, -40, -3, 70.4, 40, 1], 5, 16_000),
    "dynamic_scatter": dynamic_scatter,
}
