"""Sample calls of rotated IoU."""

import math

import torch
from torch import Tensor

from hyperacc import ops
from hyperacc.hardware.backends import use_backend
from hyperacc.hardware.devices import REFERENCE
from hyperacc.ops.core.samples import Case, Maker, Sample, mmcv


def boxes(make: Maker, count: int, extent: float = 4) -> Tensor:
    """With centres up to `extent` from the origin along each axis."""
    parts = (-extent, extent, count, 2), (0.5, 5, count, 2), (-math.pi, math.pi, count, 1)
    return torch.cat([make.uniform(*part, grad=False) for part in parts], 1)


SAMPLES = (
    Sample("all pairs", lambda make: (boxes(make, 30), boxes(make, 17), False, False)),
    Sample("aligned", lambda make: (boxes(make, 9, 1), boxes(make, 9, 1), True, True)),
    Sample("empty", lambda make: (boxes(make, 0), boxes(make, 3), False, False)),
)


def _detections(make: Maker, objects: int, each: int) -> Tensor:
    """A cluster of boxes on each object, with an object to each 100 square metres."""
    truth = boxes(make, objects, 5 * math.sqrt(objects)).repeat_interleave(each, 0)
    return truth + 0.1 * make(objects * each, 5, grad=False)


def rotated_iou(make: Maker, scale: int = 1) -> Case:
    """4,000 detections against 200 others."""
    found = _detections(make, 100 * scale, 42)
    second = torch.arange(len(found), device=found.device) % 21 == 0
    eager, peers = use_backend(REFERENCE)(ops.box_iou_rotated), mmcv("box_iou_rotated", on_cpu=True)
    return Case((found[~second], found[second]), eager, ops.box_iou_rotated, 0, peers, compiles=False)


def rotated_nms(make: Maker, scale: int = 1) -> Case:
    """1,000 detections of 100 objects, at CenterPoint's threshold."""

    def nms(boxes: Tensor, scores: Tensor) -> Tensor:
        return ops.nms_rotated(boxes, scores, 0.2)

    inputs = _detections(make, 100 * scale, 10), make.uniform(0, 1, 1000 * scale, grad=False)
    return Case(
        inputs, use_backend(REFERENCE)(nms), nms, 0, mmcv("nms_rotated", 0.2, on_cpu=True), compiles=False
    )


BENCHMARKS = {"rotated_iou": rotated_iou, "rotated_nms": rotated_nms}
