"""The perception operators at production sizes. `scale` multiplies the points or the queries."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperacc import ops
from hyperacc.hardware.backends import use_backend
from hyperacc.hardware.devices import REFERENCE
from hyperacc.ops.core.samples import Maker
from hyperacc.ops.perception.deform_agg import reference as aggregation
from hyperacc.ops.perception.deform_agg import samples as aggregation_samples
from hyperacc.ops.perception.deform_attn import samples as attention_samples
from hyperacc.tools.bench.case import Case


def _mmcv(name: str, *constants: Any, on_cpu: bool = False) -> dict[str, Callable[..., Any]]:
    def call(*tensors: Tensor) -> Any:
        if tensors[0].device.type == "cpu" and not on_cpu:
            raise ImportError("mmcv has no such CPU kernel")
        found = functools.reduce(getattr, name.split("."), importlib.import_module("mmcv.ops"))
        return found(*tensors, *constants)  # type: ignore[operator]

    return {"mmcv": call}


def deform_attn(make: Maker, scale: int = 1) -> Case:
    """An encoder layer: 7,729 pixels and queries, 8 heads of 32, 4 levels, 4 points, sampling anywhere."""
    from transformers.models.deformable_detr.modeling_deformable_detr import MultiScaleDeformableAttention

    levels, module = [(58, 100), (29, 50), (15, 25), (8, 13)], MultiScaleDeformableAttention()
    value, shapes, starts, _, weights = attention_samples.arguments(make, levels, 1, 7729 * scale, 8, 32, 4)
    locations = make.uniform(0, 1, *weights.shape, 2)
    return Case(
        (value, shapes, starts, locations, weights),
        lambda value, shapes, *rest: module(value, shapes, levels, *rest, 64),
        ops.ms_deform_attn,
        5 * value.nbytes + 3 * (locations.nbytes + weights.nbytes),
        _mmcv("multi_scale_deform_attn.MultiScaleDeformableAttnFunction.apply", 64),
    )


def deform_agg(make: Maker, scale: int = 1) -> Case:
    """Sparse4D: batch 6, 1,220 anchors of 13 points, 6 cameras of 70 degrees in a ring, 256 channels."""
    levels, views = [(64, 176), (32, 88), (16, 44), (8, 22)], (6, 1220 * scale, 13, 6)
    features, shapes, starts, _, weights = aggregation_samples.arguments(make, levels, views, 256, 8)
    bearing = make.uniform(0, 360, *views[:2], 1, 1) + 3 * make(*views[:3], 1)
    x = (bearing - 60 * torch.arange(6, device=make.device) + 180) % 360 - 180
    y = make.uniform(0.2, 0.8, *views[:2], 1, 1) + 0.05 * make(*views[:3], 1)
    locations = torch.stack([x / 70 + 0.5, y.expand_as(x)], -1).detach().requires_grad_()
    inputs = features, shapes, starts, locations, weights
    return Case(
        inputs,
        aggregation.forward,
        ops.deformable_aggregation,
        features.nbytes + 2 * weights.nbytes,
        compiles=False,
    )


def _sweep(make: Maker, count: int, features: int) -> Tensor:
    """Like a lidar's: dense near the sensor, and mostly on the ground."""
    distance, angle = 2 + (18 * make(count)).abs(), make.uniform(0, 2 * math.pi, count)
    height = -1.7 + 0.05 * make(count) + (make.uniform(-4, 3, count)).clamp(min=0)
    xyz = torch.stack([distance * angle.cos(), distance * angle.sin(), height], 1)
    return torch.cat([xyz, make(count, features - 3)], 1).detach()


def _voxels(points: int, features: int, *settings: Any) -> Callable[..., Case]:
    def eager(cloud: Tensor) -> Any:
        with use_backend(REFERENCE):
            return ops.voxelization(cloud, *settings)

    def case(make: Maker, scale: int = 1) -> Case:
        inputs, peers = (
            [_sweep(make, points * scale, features)],
            _mmcv("voxelization", *settings, on_cpu=True),
        )
        return Case(inputs, eager, lambda cloud: ops.voxelization(cloud, *settings), 0, peers, compiles=False)

    return case


_BEVFUSION = [0.075, 0.075, 0.2], [-54, -54, -5, 54, 54, 3]
_PILLARS = [0.25, 0.25, 8], [-50, -50, -5, 50, 50, 3]
voxel_bevfusion = _voxels(300_000, 5, *_BEVFUSION, 10, 120_000)
voxel_nuscenes_pillars = _voxels(300_000, 5, *_PILLARS, 64, 30_000)
voxel_kitti_pillars = _voxels(120_000, 4, [0.16, 0.16, 4], [0, -39.68, -3, 69.12, 39.68, 1], 32, 16_000)
voxel_kitti_second = _voxels(120_000, 4, [0.05, 0.05, 0.1], [0, -40, -3, 70.4, 40, 1], 5, 16_000)


def dynamic_scatter(make: Maker, scale: int = 1) -> Case:
    """The maximum of 64 features of 300,000 points in pillars."""
    coors = ops.voxelization(_sweep(make, 300_000 * scale, 3), *_PILLARS, -1)

    def eager(feats: Tensor, coors: Tensor) -> Tensor:
        cells, voxel = coors.unique(dim=0, return_inverse=True)
        zeros, rows = feats.new_zeros(len(cells), feats.shape[1]), voxel[:, None].expand_as(feats)
        return zeros.scatter_reduce(0, rows, feats, "amax", include_self=False)[int(cells[0, 0] < 0) :]

    feats = make(len(coors), 64)
    peers = _mmcv("dynamic_scatter", "max")
    return Case((feats, coors), eager, ops.dynamic_scatter, 3 * feats.nbytes, peers, compiles=False)


def softmax_focal_loss(make: Maker, scale: int = 1) -> Case:
    def eager(logits: Tensor, target: Tensor) -> Tensor:
        entropy = F.cross_entropy(logits, target, reduction="none")
        return (0.25 * (1 - (-entropy).exp()) ** 2 * entropy).mean()

    inputs = make(200_000 * scale, 18), make.integers(18, 200_000 * scale)
    return Case(inputs, eager, ops.softmax_focal_loss, 3 * inputs[0].nbytes, _mmcv("softmax_focal_loss"))


def sigmoid_focal_loss(make: Maker, scale: int = 1) -> Case:
    import torchvision

    def eager(logits: Tensor, target: Tensor) -> Tensor:
        wanted = F.one_hot(target, 18).to(logits.dtype)
        return torchvision.ops.sigmoid_focal_loss(logits, wanted, reduction="sum") / len(logits)

    inputs = make(200_000 * scale, 18), make.integers(18, 200_000 * scale)
    return Case(inputs, eager, ops.sigmoid_focal_loss, 3 * inputs[0].nbytes, _mmcv("sigmoid_focal_loss"))


CASES = {
    "deform_attn": deform_attn,
    "deform_agg": deform_agg,
    "voxel_bevfusion": voxel_bevfusion,
    "voxel_nuscenes_pillars": voxel_nuscenes_pillars,
    "voxel_kitti_pillars": voxel_kitti_pillars,
    "voxel_kitti_second": voxel_kitti_second,
    "dynamic_scatter": dynamic_scatter,
    "softmax_focal_loss": softmax_focal_loss,
    "sigmoid_focal_loss": sigmoid_focal_loss,
}
