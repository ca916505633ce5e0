"""Sample calls of the experts' activation."""

from hyperacc.ops.core.samples import Sample
from hyperacc.ops.transformer.experts.gate import GEGLU, SWIGLU, Gate

SAMPLES = (
    Sample("mixtral", lambda make: (make(10, 512), *SWIGLU)),
    Sample("gpt-oss", lambda make: (make(7, 2102), *Gate(True, 1.702, 0.0, 0.7001, 1.0))),
    Sample("geglu", lambda make: (make(3, 38), *GEGLU)),
    Sample("empty", lambda make: (make(0, 8), *SWIGLU)),
)
