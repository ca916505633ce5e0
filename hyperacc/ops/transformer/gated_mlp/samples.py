"""Sample calls of the gated activations."""

from hyperacc.ops.core.samples import Sample

SAMPLES = (
    Sample("swiglu", lambda make: (make(2, 5, 256), make(2, 5, 256), False)),
    Sample("geglu", lambda make: (make(37, 1001), make(37, 1001), True)),
    Sample("halves", lambda make: (*make(3, 2, 2062).chunk(2, -1), False)),
    Sample("frozen-gate", lambda make: (make(3, grad=False), make(3), True)),
    Sample("empty", lambda make: (make(0, 8), make(0, 8), False)),
)
