"""Binds csrc/perception/gaussian_harmonics.cpp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hyperacc.hardware.native import Kernel
from hyperacc.ops.perception.rasterizer.gaussians.harmonics import binding

_forward = Kernel("ha_gaussian_harmonics_forward", "pppppppiii")
_backward = Kernel("ha_gaussian_harmonics_backward", "pppppppppiii")


def forward(outputs: Sequence[Tensor], *arguments: Any) -> None:
    _forward(*outputs, *binding.inputs(*arguments))


def backward(grad: Tensor, stash: Any, needs: Any, *arguments: Any) -> Any:
    return binding.backward(_backward, grad, stash, needs, *arguments)
