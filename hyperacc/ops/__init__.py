"""Fused operators. Each is usable alone, differentiable, and runs on any device."""

from hyperacc.ops.batchnorm import SyncBatchNorm
from hyperacc.ops.deform_agg import deformable_aggregation
from hyperacc.ops.deform_attn import ms_deform_attn
from hyperacc.ops.entropy import cross_entropy
from hyperacc.ops.focal import sigmoid_focal_loss, softmax_focal_loss
from hyperacc.ops.gated import geglu, swiglu
from hyperacc.ops.gaussians import Camera, rasterize_gaussians
from hyperacc.ops.gelu import fast_gelu
from hyperacc.ops.linear_entropy import linear_cross_entropy
from hyperacc.ops.masking import dropout, dropout_add
from hyperacc.ops.operator import backend_for
from hyperacc.ops.polygon import soft_polygon
from hyperacc.ops.rmsnorm import rms_norm
from hyperacc.ops.rotary import rope
from hyperacc.ops.scatter import dynamic_scatter
from hyperacc.ops.voxel import voxelization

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
