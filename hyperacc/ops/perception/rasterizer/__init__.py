"""Soft polygons and 3D Gaussian splatting."""
