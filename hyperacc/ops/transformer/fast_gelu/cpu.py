"""The gated kernel without its second input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hyperacc.ops.transformer.gated_mlp import cpu as gated


def forward(outputs: Sequence[Tensor], x: Tensor) -> None:
    gated.forward(outputs, x, None, True)


def backward(grad: Tensor, stash: Any, needs: Any, x: Tensor) -> Any:
    return gated.backward(grad, stash, needs, x, None, True)
