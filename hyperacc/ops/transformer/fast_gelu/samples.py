"""Sample calls of GELU."""

from hyperacc.ops.core.samples import Sample

SAMPLES = (
    Sample("usual", lambda make: (make(2, 5, 256),)),
    Sample("long-and-odd", lambda make: (make(37, 1001),)),
    Sample("scalar", lambda make: (make(),)),
    Sample("empty", lambda make: (make(4, 0),)),
)
