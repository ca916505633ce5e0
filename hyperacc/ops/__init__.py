"""Fused operators. Each is usable alone, differentiable, and runs on any device."""

from hyperacc.ops.operator import backend_for
from hyperacc.ops.rmsnorm import rms_norm

__all__ = ["backend_for", "rms_norm"]
