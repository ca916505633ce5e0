"""Sample calls of cross-entropy."""

import torch.nn.functional as F

from hyperacc import ops
from hyperacc.ops.core.samples import Case, Maker, Sample, liger

SAMPLES = (
    Sample("vocabulary", lambda make: (make(6, 8192), make.integers(8192, 6), -100, 0.0)),
    Sample("smoothed", lambda make: (make(9, 5003), make.integers(3, 9), 1, 0.1)),
    Sample("two-classes", lambda make: (make(30, 2), make.integers(3, 30) - 1, -1, 0.0)),
    Sample("empty", lambda make: (make(0, 5), make.integers(5, 0), -100, 0.0)),
)


def cross_entropy(make: Maker, scale: int = 1) -> Case:
    logits = make(1024 * scale, 32000)
    return Case(
        (logits, make.integers(32000, 1024 * scale)),
        lambda logits, target: F.cross_entropy(logits.float(), target),
        ops.cross_entropy,
        3 * logits.nbytes,
        liger("cross_entropy"),
    )


BENCHMARKS = {"cross_entropy": cross_entropy}
