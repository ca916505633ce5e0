"""Sample calls of dropout."""

from hyperacc.ops.core.samples import Sample

SAMPLES = (
    Sample("residual", lambda make: (make(2, 5, 256), make(2, 5, 256), make.integers(2**63 - 1), 0.1)),
    Sample("long-and-odd", lambda make: (make(37, 1001), None, make.integers(2**63 - 1), 0.5)),
    Sample("frozen-input", lambda make: (make(7, grad=False), make(7), make.integers(2**63 - 1), 0.3)),
    Sample("empty", lambda make: (make(0, 3), None, make.integers(9), 0.5)),
)
