"""Sample calls of soft polygons."""

from hyperacc.ops.core.samples import Sample

SAMPLES = (
    Sample("boundary", lambda make: (make.uniform(-2, 20, 2, 4, 2), 37, 18, 2.0, 0, False)),
    Sample("mask", lambda make: (make.uniform(0, 30, 1, 5, 2), 13, 35, 4.0, 1, False)),
    Sample("hard-mask", lambda make: (make.uniform(0, 9, 2, 3, 2), 9, 7, 1.0, 2, False)),
    Sample("upstream-rule", lambda make: (make.uniform(0, 9, 2, 3, 2), 9, 7, 2.0, 0, True)),
    Sample("empty", lambda make: (make(0, 4, 2), 5, 3, 1.0, 1, False)),
)
