"""Sample calls of the cell computation."""

from hyperacc.ops.core.samples import Sample
from hyperacc.ops.perception.voxel.grid import Grid

_GRID = Grid.of([0.25, 0.125, 2], [-2, -1, -1, 2, 1.5, 1]).arguments

SAMPLES = (
    Sample("cloud", lambda make: (make(700, 5, grad=False), *_GRID)),
    Sample("empty", lambda make: (make(0, 3, grad=False), *_GRID)),
)
