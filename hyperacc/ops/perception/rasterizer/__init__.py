"""Soft polygons and 3D Gaussian splatting."""

from hyperacc.ops.perception.rasterizer.gaussians import Camera, Rendering, rasterize_gaussians
from hyperacc.ops.perception.rasterizer.polygon import soft_polygon

__all__ = ["Camera", "Rendering", "rasterize_gaussians", "soft_polygon"]
