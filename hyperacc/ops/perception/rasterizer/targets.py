"""The extensions of both rasterizers."""

from hyperacc.ops.perception.rasterizer.gaussians import targets as gaussians
from hyperacc.ops.perception.rasterizer.polygon import targets as polygon

EXTENSIONS = polygon.EXTENSIONS + gaussians.EXTENSIONS
