"""Sample calls of the focal losses."""

from hyperacc.ops.core.samples import Sample

SAMPLES = (
    Sample("sigmoid", lambda make: (make(32, 80), make.integers(81, 32), None, 2.0, 0.25, False)),
    Sample("soft", lambda make: (make(1, 37), make.uniform(0, 1, 1, 37, grad=False), None, 1.5, -1.0, False)),
    Sample(
        "softmax",
        lambda make: (make(70, 18), make.integers(19, 70) - 1, make(18, grad=False), 2.0, 0.25, True),
    ),
    Sample("wide", lambda make: (make(3, 1100), make.integers(1100, 3), None, 0.5, 1.0, True)),
    Sample("empty", lambda make: (make(0, 5), make.integers(5, 0), None, 2.0, 0.25, True)),
)
