"""`python -m hyperacc.ops.core.selftest DEVICE OPERATOR...` prints a line for each Triton self-test."""

import json
import sys

import torch

from hyperacc.guard import probe
from hyperacc.hardware.backends import use_backend
from hyperacc.hardware.devices import TRITON, adapter
from hyperacc.ops.core.operator import OPERATORS
from hyperacc.ops.core.samples import Maker


def run_samples(name: str, device: str) -> str | None:
    """Compare the Triton kernel with the reference on the operator's samples, in this process."""
    operator, dtypes = OPERATORS[name], [torch.float32, torch.float16]
    if adapter(torch.device(device)).has_bfloat16():
        dtypes.append(torch.bfloat16)
    for sample in operator.module("samples").SAMPLES:
        for dtype in (d for d in dtypes if d in operator.dtypes):
            arguments = sample.arguments(Maker(dtype, device))
            expected = probe.evaluate(operator.reference, arguments)
            with use_backend(TRITON):
                actual = probe.evaluate(operator, arguments)
            if found := probe.disagreement(expected, actual, probe.TOLERANCE[dtype]):
                return f"{name} on {sample.name} in {dtype}: {found}"
    return None


if __name__ == "__main__":
    for given in sys.argv[2:]:
        print(json.dumps([given, run_samples(given, sys.argv[1])]), flush=True)
