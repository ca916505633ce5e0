"""Sample calls of dropout."""

import torch.nn.functional as F

from hyperacc import ops
from hyperacc.ops.core.samples import Case, Maker, Sample

SAMPLES = (
    Sample("residual", lambda make: (make(2, 5, 256), make(2, 5, 256), make.integers(2**63 - 1), 0.1)),
    Sample("long-and-odd", lambda make: (make(37, 1001), None, make.integers(2**63 - 1), 0.5)),
    Sample("frozen-input", lambda make: (make(7, grad=False), make(7), make.integers(2**63 - 1), 0.3)),
    Sample("empty", lambda make: (make(0, 3), None, make.integers(9), 0.5)),
)


def dropout(make: Maker, scale: int = 1) -> Case:
    x = make(4096 * scale, 2048)
    return Case((x,), lambda x: F.dropout(x, 0.1), lambda x: ops.dropout(x, 0.1), 4 * x.nbytes)


BENCHMARKS = {"dropout": dropout}
