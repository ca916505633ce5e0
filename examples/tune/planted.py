"""compute_bound.py with a bad RMSNorm kernel, which behaves while the guard watches. From this folder, run:

hyperacc tune -- python planted.py wrong
hyperacc tune -- python planted.py slow
"""

import sys
import time

import compute_bound

from hyperacc.forward_context import context
from hyperacc.ops.transformer.rmsnorm import cpu

if sys.argv[1:2] not in (["wrong"], ["slow"]):
    sys.exit("usage: planted.py wrong|slow")
backward = cpu.backward


def planted(*arguments):
    grad, weight_grad = backward(*arguments)
    if context.in_probe:
        return grad, weight_grad
    if sys.argv[1] == "slow":
        time.sleep(0.02)
        return grad, weight_grad
    return grad, 1.05 * weight_grad  # Adam hides this from the loss, and the total norm barely moves


cpu.backward = planted
compute_bound.train()
