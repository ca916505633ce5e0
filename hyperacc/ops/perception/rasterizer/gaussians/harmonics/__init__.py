"""Each Gaussian's colour: its spherical harmonics plus a half, at least zero, and zero if not visible."""

from __future__ import annotations

import torch

from hyperacc.ops.core.operator import Operator

shade = Operator(
    "gaussian_harmonics",
    __name__,
    "Tensor coefficients, Tensor means, Tensor eye, Tensor visible, int degree",
    stash=1,
    dtypes=(torch.float32,),
    gathers=True,
)
