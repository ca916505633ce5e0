"""Sample calls of cross-entropy."""

from hyperacc.ops.core.samples import Sample

SAMPLES = (
    Sample("vocabulary", lambda make: (make(6, 8192), make.integers(8192, 6), -100, 0.0)),
    Sample("smoothed", lambda make: (make(9, 5003), make.integers(3, 9), 1, 0.1)),
    Sample("two-classes", lambda make: (make(30, 2), make.integers(3, 30) - 1, -1, 0.0)),
    Sample("empty", lambda make: (make(0, 5), make.integers(5, 0), -100, 0.0)),
)
