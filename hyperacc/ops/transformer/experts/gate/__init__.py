"""The gated activation of experts, on the two halves of one projection."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperacc.hardware.native import Kernel
from hyperacc.ops.core.arguments import widened
from hyperacc.ops.core.operator import Grads, Kernels, Needs, Operator, Tensors


class Gate(NamedTuple):
    """The activation between the two projections of `routed_experts`. `Gate()` is SwiGLU.

    It computes `g * sigmoid(g * (linear + cubic * g**2)) * (u + offset)`. `g` is the gate projection, clamped
    to at most `limit`, and `u` is the up projection, clamped to between `-limit` and `limit`.

    The gate is the first half of the projection's channels, or with `interleaved` the even channels.
    """

    interleaved: bool = False
    linear: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    offset: float = 0.0


SWIGLU = Gate()
GEGLU = Gate(linear=2 * math.sqrt(2 / math.pi), cubic=0.044715 * 2 * math.sqrt(2 / math.pi))


def reference(
    x: Tensor, interleaved: bool, linear: float, cubic: float, limit: float, offset: float
) -> Tensor:
    wide = widened(x)
    gate, up = (wide[:, 0::2], wide[:, 1::2]) if interleaved else wide.tensor_split(2, 1)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (gate * torch.sigmoid(gate * (linear + cubic * gate * gate)) * (up + offset)).to(x.dtype)


def allocate(x: Tensor, *_: object) -> tuple[Tensor]:
    return (x.new_empty((x.shape[0], x.shape[1] // 2)),)


_forward_kernel = Kernel("ha_expert_gate_forward")
_backward_kernel = Kernel("ha_expert_gate_backward")


def _cpu_forward(outputs: Tensors, x: Tensor, *form: Any) -> None:
    _forward_kernel(x.contiguous(), outputs[0], *outputs[0].shape, *form, x.dtype)


def _cpu_backward(grad: Tensor, stash: Tensors, needs: Needs, x: Tensor, *form: Any) -> Grads:
    dx = x.new_empty(x.shape)
    _backward_kernel(grad.contiguous(), x.contiguous(), dx, *grad.shape, *form, x.dtype)
    return (dx,)


#: Binds csrc/transformer/experts.cpp.
cpu = Kernels(_cpu_forward, _cpu_backward)
#: `activate(x, *gate)`, for x [rows, 2 * width].
activate = Operator("expert_gate", reference, allocate, cpu)
