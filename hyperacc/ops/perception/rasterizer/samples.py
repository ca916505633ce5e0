"""The rasterizers at production sizes. The eager side is their vectorised PyTorch reference."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyperacc import ops
from hyperacc.hardware.backends import use_backend
from hyperacc.hardware.devices import REFERENCE
from hyperacc.ops.core.samples import Case, Maker


def _against_reference(draw: Callable[..., Tensor], *inputs: Tensor) -> Case:
    eager = use_backend(REFERENCE)(draw)
    return Case([t.detach().requires_grad_() for t in inputs], eager, draw, 0, compiles=False)


def soft_lanes(make: Maker, scale: int = 1) -> Case:
    """MapVR's matching: 100 lanes of 20 points, each closed by its own reverse, on 128 x 64 pixels."""
    count = 100 * scale
    stretch = torch.tensor([1, 2], device=make.device)
    start, end = (make.uniform(0, 64, count, 1, 2) * stretch for _ in range(2))
    lanes = start + (end - start) * torch.linspace(0, 1, 20, device=make.device)[:, None] + make(count, 20, 2)
    vertices = torch.cat([lanes, lanes.flip(1) + 0.01], 1)
    return _against_reference(lambda v: ops.soft_polygon(v, 64, 128, 2.0, upstream_gradient=True), vertices)


def soft_masks(make: Maker, scale: int = 1) -> Case:
    """MapVR's loss: 20 polygons of 20 points, on 256 x 128 pixels."""
    count, angles = 20 * scale, torch.arange(20, device=make.device) * (math.pi / 10)
    outlines = torch.stack([angles.cos(), angles.sin()], 1) * make.uniform(25, 35, count, 20, 1)
    vertices = make.uniform(20, 108, count, 1, 2) * torch.tensor([1, 2], device=make.device) + outlines
    return _against_reference(lambda v: ops.soft_polygon(v, 128, 256, 4.0, "mask"), vertices)


def gaussians(make: Maker, scale: int = 1) -> Case:
    """100,000 Gaussians with harmonics of degree 3 on 800 x 800 pixels, as for a synthetic NeRF scene."""
    count, view = 100_000 * scale, torch.eye(4, device=make.device)
    view[2, 3] = 4
    camera, white = ops.Camera.pinhole(view, 800, 800, 1111.0), torch.ones(3, device=make.device)

    def draw(means: Tensor, opacities: Tensor, *rest: Tensor) -> Tensor:
        named: dict[str, Any] = dict(zip(("scales", "rotations", "harmonics"), rest, strict=True))
        return ops.rasterize_gaussians(means, opacities, camera, background=white, **named).image

    means, opacities = make.uniform(-1.3, 1.3, count, 3), (2 * make(count)).sigmoid()
    scales = 0.006 * (0.6 * make(count, 3)).exp()
    return _against_reference(draw, means, opacities, scales, make(count, 4), 0.3 * make(count, 16, 3))


BENCHMARKS = {case.__name__: case for case in (soft_lanes, soft_masks, gaussians)}
