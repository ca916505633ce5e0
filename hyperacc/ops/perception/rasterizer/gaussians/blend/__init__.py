"""Blends the splats that each tile lists into [5, H, W]: colour, inverse depth and the light left."""

from __future__ import annotations

import torch

from hyperacc.ops.core.operator import Operator

blend = Operator(
    "gaussian_blend",
    __name__,
    "Tensor splats, Tensor colors, Tensor offsets, Tensor ids, int width, int height",
    stash=2,
    dtypes=(torch.float32,),
    gathers=True,
    opaque=True,
)
