"""Sample calls of GELU."""

import torch.nn.functional as F

from hyperacc import ops
from hyperacc.ops.core.samples import Case, Maker, Sample

SAMPLES = (
    Sample("usual", lambda make: (make(2, 5, 256),)),
    Sample("long-and-odd", lambda make: (make(37, 1001),)),
    Sample("scalar", lambda make: (make(),)),
    Sample("empty", lambda make: (make(4, 0),)),
)


def new_gelu(make: Maker, scale: int = 1) -> Case:
    from transformers import activations

    x = make(4096 * scale, 2048)
    return Case((x,), activations.NewGELUActivation(), ops.fast_gelu, 5 * x.nbytes)


def torch_gelu(make: Maker, scale: int = 1) -> Case:
    x = make(4096 * scale, 2048)
    return Case((x,), lambda x: F.gelu(x, approximate="tanh"), ops.fast_gelu, 5 * x.nbytes)


BENCHMARKS = {"new_gelu": new_gelu, "torch_gelu": torch_gelu}
