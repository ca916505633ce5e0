"""Fused operators. Each is usable alone, differentiable, and runs on any device."""

from hyperacc.hardware.backends import backend_for
from hyperacc.ops.layers.syncbn import SyncBatchNorm
from hyperacc.ops.perception.deform_agg import deformable_aggregation
from hyperacc.ops.perception.deform_attn import ms_deform_attn
from hyperacc.ops.perception.focal_loss import sigmoid_focal_loss, softmax_focal_loss
from hyperacc.ops.perception.rasterizer.gaussians import Camera, rasterize_gaussians
from hyperacc.ops.perception.rasterizer.polygon import soft_polygon
from hyperacc.ops.perception.voxel import voxelization
from hyperacc.ops.perception.voxel.scatter import dynamic_scatter
from hyperacc.ops.transformer.cross_entropy import cross_entropy
from hyperacc.ops.transformer.dropout import dropout, dropout_add
from hyperacc.ops.transformer.fast_gelu import fast_gelu
from hyperacc.ops.transformer.gated_mlp import geglu, swiglu
from hyperacc.ops.transformer.linear_cross_entropy import linear_cross_entropy
from hyperacc.ops.transformer.rmsnorm import rms_norm
from hyperacc.ops.transformer.rope import rope

__all__ = [
    "Camera",
    "SyncBatchNorm",
    "backend_for",
    "cross_entropy",
    "deformable_aggregation",
    "dropout",
    "dropout_add",
    "dynamic_scatter",
    "fast_gelu",
    "geglu",
    "linear_cross_entropy",
    "ms_deform_attn",
    "rasterize_gaussians",
    "rms_norm",
    "rope",
    "sigmoid_focal_loss",
    "soft_polygon",
    "softmax_focal_loss",
    "swiglu",
    "voxelization",
]
