"""Fused operators. Each is usable alone, differentiable, and runs on any device."""

import sys

# `make generate` writes this from each feature's `__all__`.
from hyperacc.hardware.backends import backend_for
from hyperacc.ops.layers.syncbn import SyncBatchNorm
from hyperacc.ops.perception.bev_pool import bev_pool
from hyperacc.ops.perception.deform_agg import deformable_aggregation
from hyperacc.ops.perception.deform_attn import ms_deform_attn
from hyperacc.ops.perception.deform_conv import modulated_deform_conv2d
from hyperacc.ops.perception.focal_loss import sigmoid_focal_loss, softmax_focal_loss
from hyperacc.ops.perception.rasterizer import Camera, Rendering, rasterize_gaussians, soft_polygon
from hyperacc.ops.perception.rotated_boxes import box_iou_rotated, nms_rotated
from hyperacc.ops.perception.sparse_conv import sparse_conv, sparse_conv_pairs
from hyperacc.ops.perception.voxel import dynamic_scatter, voxelization
from hyperacc.ops.transformer.cross_entropy import cross_entropy
from hyperacc.ops.transformer.dropout import dropout, dropout_add
from hyperacc.ops.transformer.experts import Gate, routed_experts
from hyperacc.ops.transformer.fast_gelu import fast_gelu
from hyperacc.ops.transformer.gated_mlp import geglu, swiglu
from hyperacc.ops.transformer.linear_cross_entropy import linear_cross_entropy
from hyperacc.ops.transformer.rmsnorm import rms_norm
from hyperacc.ops.transformer.rope import rope

__all__ = [
    "Camera",
    "Gate",
    "Rendering",
    "SyncBatchNorm",
    "backend_for",
    "bev_pool",
    "box_iou_rotated",
    "cross_entropy",
    "deformable_aggregation",
    "dropout",
    "dropout_add",
    "dynamic_scatter",
    "fast_gelu",
    "geglu",
    "linear_cross_entropy",
    "modulated_deform_conv2d",
    "ms_deform_attn",
    "nms_rotated",
    "rasterize_gaussians",
    "rms_norm",
    "rope",
    "routed_experts",
    "sigmoid_focal_loss",
    "soft_polygon",
    "softmax_focal_loss",
    "sparse_conv",
    "sparse_conv_pairs",
    "swiglu",
    "voxelization",
]
# End of what it writes.

# A pickled model names the module that defined each class and function, in the release that saved it.
_FORMER_MODULES = """
    batchnorm batchnorm.layer deform_agg deform_attn entropy focal gated gaussians gaussians.camera
    gaussians.rendering gelu linear_entropy masking operator polygon rmsnorm rotary scatter voxel
"""
sys.modules.update({f"{__name__}.{name}": sys.modules[__name__] for name in _FORMER_MODULES.split()})
