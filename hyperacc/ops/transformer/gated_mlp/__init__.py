"""The activation and product of gated MLPs. Backward recomputes the activation instead of keeping it."""

import torch
from torch import Tensor

from hyperacc.hardware.native import Kernel
from hyperacc.ops.core import layout
from hyperacc.ops.core.arguments import described, widened
from hyperacc.ops.core.layout import as_rows
from hyperacc.ops.core.operator import Grads, Kernels, Needs, Operator, Tensors, like_input

__all__ = ["geglu", "swiglu"]


def reference(gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
    wide = widened(gate)
    # Not F.gelu, which may be patched to lead to our own kernel.
    activated = torch.ops.aten.gelu(wide, approximate="tanh") if gelu else torch.nn.functional.silu(wide)
    return (activated * up).to(gate.dtype)


_forward_kernel = Kernel("ha_activation_forward")
_backward_kernel = Kernel("ha_activation_backward")


def operands(gate: Tensor, up: Tensor | None) -> tuple[tuple[Tensor, Tensor | None], tuple[int, ...]]:
    """The two inputs as rows, and their rows, width and row strides."""
    if up is None:
        (x,) = as_rows(gate)
        return (x, None), (*x.shape, x.stride(0), 0)
    x, other = as_rows(gate, up)
    return (x, other), (*x.shape, x.stride(0), other.stride(0))


def _cpu_forward(outputs: Tensors, gate: Tensor, up: Tensor | None = None, gelu: bool = True) -> None:
    inputs, sizes = operands(gate, up)
    _forward_kernel(*inputs, outputs[0], *sizes, gelu, gate.dtype)


def _cpu_backward(
    grad: Tensor, stash: Tensors, needs: Needs, gate: Tensor, up: Tensor | None = None, gelu: bool = True
) -> Grads:
    inputs, sizes = operands(gate, up)
    results = gate.new_empty(gate.shape), None if up is None else up.new_empty(up.shape)
    _backward_kernel(grad.contiguous(), *inputs, *results, *sizes, gelu, gate.dtype)
    return results


#: Binds csrc/transformer/gated_mlp.cpp. Without `up` it computes the activation alone, by default GELU.
cpu = Kernels(_cpu_forward, _cpu_backward)
_operator = Operator("gated", reference, like_input, cpu)


def gated(gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
    if gate.shape != up.shape or not (gate.is_floating_point() and up.is_floating_point()):
        got = f"{described(gate)} and {described(up)}"
        raise ValueError(f"gate and up must be floating-point tensors of one shape, got {got}")
    dtype = torch.promote_types(gate.dtype, up.dtype)
    return layout.elementwise(lambda *pair: _operator(*pair, gelu), gate.to(dtype), up.to(dtype))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Returns `F.silu(gate) * up` from one kernel. Both tensors have the same shape."""
    return gated(gate, up, False)


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    """Returns `F.gelu(gate, approximate="tanh") * up` from one kernel. Both tensors have the same shape."""
    return gated(gate, up, True)
