"""`python -m hyperacc.ops.core.selftest OPERATOR DEVICE` runs one Triton self-test for the guard."""

import sys

import torch

from hyperacc.guard import probe
from hyperacc.hardware.backends import use_backend
from hyperacc.hardware.devices import TRITON
from hyperacc.ops.core.operator import OPERATORS
from hyperacc.ops.core.samples import Maker


def run_samples(name: str, device: str) -> str | None:
    """Compare the Triton kernel with the reference on the operator's samples, in this process."""
    operator = OPERATORS[name]
    for sample in operator.module("samples").SAMPLES:
        for dtype in (d for d in (torch.float32, torch.float16) if d in operator.dtypes):
            arguments = sample.arguments(Maker(dtype, device))
            expected = probe.evaluate(operator.reference, arguments)
            with use_backend(TRITON):
                actual = probe.evaluate(operator, arguments)
            if found := probe.disagreement(expected, actual, probe.TOLERANCE[dtype]):
                return f"{name} on {sample.name} in {dtype}: {found}"
    return None


if __name__ == "__main__":
    sys.exit(run_samples(*sys.argv[1:]))
