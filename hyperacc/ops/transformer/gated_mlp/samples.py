"""Sample calls of the gated activations."""

import torch.nn.functional as F

from hyperacc import ops
from hyperacc.ops.core.samples import Case, Maker, Sample, liger

SAMPLES = (
    Sample("swiglu", lambda make: (make(2, 5, 256), make(2, 5, 256), False)),
    Sample("geglu", lambda make: (make(37, 1001), make(37, 1001), True)),
    Sample("halves", lambda make: (*make(3, 2, 2062).chunk(2, -1), False)),
    Sample("frozen-gate", lambda make: (make(3, grad=False), make(3), True)),
    Sample("empty", lambda make: (make(0, 8), make(0, 8), False)),
)


def swiglu(make: Maker, scale: int = 1) -> Case:
    gate, up = make(4096 * scale, 2048), make(4096 * scale, 2048)
    return Case(
        (gate, up),
        lambda g, u: F.silu(g) * u,
        ops.swiglu,
        8 * up.nbytes,
        liger("swiglu"),
    )


def geglu(make: Maker, scale: int = 1) -> Case:
    gate, up = make(4096 * scale, 2048), make(4096 * scale, 2048)
    return Case(
        (gate, up),
        lambda g, u: F.gelu(g, approximate="tanh") * u,
        ops.geglu,
        8 * up.nbytes,
        liger("geglu"),
    )


BENCHMARKS = {"swiglu": swiglu, "geglu": geglu}
