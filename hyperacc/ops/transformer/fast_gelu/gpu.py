"""The gated kernel without its second input."""

from torch import Tensor

from hyperacc.ops.core.operator import Grads, Needs, Tensors
from hyperacc.ops.transformer.gated_mlp import gpu as gated


def forward(outputs: Tensors, x: Tensor) -> None:
    gated.forward(outputs, x, None, True)


def backward(grad: Tensor, stash: Tensors, needs: Needs, x: Tensor) -> Grads:
    return gated.backward(grad, stash, needs, x, None, True)
