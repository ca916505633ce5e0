"""Records what mmcv's compiled CPU kernels give, for the tests to compare with where they are not installed.

conda-forge has them: micromamba create -n mmcv -c conda-forge "mmcv=2.2.0=cpu*"
"""

import json
import math
from pathlib import Path

import mmcv
import torch
from mmcv import ops

FILE = Path(__file__).parents[1] / "tests/data/mmcv_compiled.json"
SPECIAL = [
    [0, 0, 4, 2, 0],
    [0, 0, 4, 2, 0],  # identical
    [0, 0, 2, 4, math.pi / 2],  # the same, described otherwise
    [4, 0, 4, 2, 0],  # touches along an edge
    [4, 2, 4, 2, 0],  # and at a corner
    [2, 0, 4, 2, 0],  # slid along its edges
    [0, 0, 2, 2, 0],  # half of it, so an IoU exactly at a threshold
    [0, 0, 1, 0.5, 0.75],  # inside
    [0, 0, 0, 2, 0],  # a line
    [0, 0, 0, 0, 0],  # a point
    [0, 0, -4, 2, 0],  # a negative area
    [0, 0, -4, -2, 0],
    [90, 90, 4, 2, 1],  # far away
]


def uniform(low: float, high: float, *shape: int) -> torch.Tensor:
    """In 64ths, which JSON holds exactly."""
    return (64 * (low + (high - low) * torch.rand(shape))).round() / 64


def rotated(boxes: torch.Tensor) -> dict:
    scores = torch.arange(len(boxes), 0, -1.0)
    thresholds = (0.0, 0.01, 0.2, 0.5, 0.99)
    found = {mode: ops.box_iou_rotated(boxes, boxes, mode) for mode in ("iou", "iof")}
    found["aligned"] = ops.box_iou_rotated(boxes, boxes.roll(1, 0), aligned=True, clockwise=False)
    found["kept"] = {limit: ops.nms_rotated(boxes, scores, limit)[1] for limit in thresholds}
    found["kept_with_labels"] = ops.nms_rotated(boxes, scores, 0.2, scores % 3)[1]
    return {"boxes": boxes} | found


def deform_conv(spread: float) -> dict:
    """Two groups of each kind, with padding. No spread is how the layer starts."""
    inputs = [uniform(-1, 1, 1, 2, 3, 4), uniform(-spread, spread, 1, 24, 2, 4), uniform(0, 1, 1, 12, 2, 4)]
    inputs += [uniform(-1, 1, 4, 1, 2, 3), uniform(-1, 1, 4)]
    settings = [(2, 1), (1, 1), (1, 1), 2, 2]
    output = ops.modulated_deform_conv2d(*(t.requires_grad_() for t in inputs), *settings)
    grad = uniform(-1, 1, *output.shape)
    results = [output, *torch.autograd.grad(output, inputs, grad)]
    return {"inputs": inputs, "settings": settings, "grad": grad, "results": results}


if __name__ == "__main__":
    torch.manual_seed(0)
    scattered = torch.cat([uniform(-4, 4, 24, 2), uniform(0.5, 5, 24, 2), uniform(-4, 4, 24, 1)], 1)
    record = {
        "about": f"Computed by mmcv {mmcv.__version__}'s CPU kernels, with scripts/record_mmcv.py.",
        "special": rotated(torch.tensor(SPECIAL)),
        "scattered": rotated(scattered),
        "deform_conv": [deform_conv(0), deform_conv(2)],
    }
    FILE.write_text(json.dumps(record, default=torch.Tensor.tolist, separators=(",", ":")) + "\n")
