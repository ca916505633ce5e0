"""`python -m hyperacc.guard OPERATOR DEVICE` runs one Triton self-test."""

import sys

from hyperacc.guard.selftest import run_samples

if __name__ == "__main__":
    sys.exit(run_samples(*sys.argv[1:]))
