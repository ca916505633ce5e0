"""Fused operators. Each is usable alone, differentiable, and runs on any device."""

from hyperacc.ops.deform_attn import ms_deform_attn
from hyperacc.ops.entropy import cross_entropy
from hyperacc.ops.gated import geglu, swiglu
from hyperacc.ops.gelu import fast_gelu
from hyperacc.ops.linear_entropy import linear_cross_entropy
from hyperacc.ops.masking import dropout, dropout_add
from hyperacc.ops.operator import backend_for
from hyperacc.ops.rmsnorm import rms_norm
from hyperacc.ops.rotary import rope

__all__ = [
    "backend_for",
    "cross_entropy",
    "dropout",
    "dropout_add",
    "fast_gelu",
    "geglu",
    "linear_cross_entropy",
    "ms_deform_attn",
    "rms_norm",
    "rope",
    "swiglu",
]
