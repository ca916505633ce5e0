"""Root-mean-square normalisation."""

import torch
from torch import Tensor

from hyperacc.hardware.native import Kernel
from hyperacc.ops.core import layout
from hyperacc.ops.core.arguments import described
from hyperacc.ops.core.operator import Grads, Kernels, Needs, Operator, Tensors

__all__ = ["rms_norm"]

CASTS = ("input", "output", "weight")


def dtypes(x: Tensor, weight: Tensor | None, cast: str) -> tuple[torch.dtype, torch.dtype]:
    """The dtype that the normalised value is rounded to before it meets the weight, and the result's."""
    if cast == "input" and weight is not None:
        return x.dtype, x.dtype if x.dtype is weight.dtype else torch.promote_types(x.dtype, weight.dtype)
    exact = torch.promote_types(x.dtype, torch.float32)
    if weight is None or cast == "output":
        return exact, x.dtype
    if weight.element_size() == 2:
        return weight.dtype, weight.dtype
    return exact, torch.promote_types(exact, weight.dtype)


def scale(x: Tensor, weight: Tensor | None, offset: float) -> Tensor:
    """What the kernels multiply by: `offset + weight` in float32."""
    if weight is None:
        return x.new_ones(x.shape[-1], dtype=torch.float32)
    return (weight.float() + offset if offset else weight.float()).contiguous()


def reference(x: Tensor, weight: Tensor | None, eps: float, offset: float, cast: str) -> Tensor:
    exact = torch.promote_types(x.dtype, torch.float32)
    rounded, result = dtypes(x, weight, cast)
    wide = x.to(exact)
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    if weight is None:
        return normed.to(result)
    factor = weight.to(torch.promote_types(weight.dtype, exact))
    return (normed.to(rounded) * (factor + offset if offset else factor)).to(result)


def allocate(x: Tensor, weight: Tensor | None, eps: float, offset: float, cast: str) -> tuple[Tensor, Tensor]:
    y = torch.empty_like(x, dtype=dtypes(x, weight, cast)[1], memory_format=torch.contiguous_format)
    return y, x.new_empty(size=x.shape[:-1], dtype=torch.float32)  # a named size is parsed faster


_forward_kernel = Kernel("ha_rms_norm_forward")
_backward_kernel = Kernel("ha_rms_norm_backward")


def _cpu_forward(
    outputs: Tensors, x: Tensor, weight: Tensor | None, eps: float, offset: float, cast: str
) -> None:
    y, rstd = outputs
    types = x.dtype, y.dtype, dtypes(x, weight, cast)[0]
    _forward_kernel(x.contiguous(), scale(x, weight, offset), y, rstd, rstd.numel(), x.shape[-1], eps, *types)


def _cpu_backward(
    grad: Tensor,
    stash: Tensors,
    needs: Needs,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float,
    cast: str,
) -> Grads:
    (rstd,) = stash
    rows, width = rstd.numel(), x.shape[-1]
    blocks = max(1, min(rows // 16, x.numel() // 32768, 128))
    dx = x.new_empty(x.shape)
    partial = x.new_empty((blocks, width), dtype=torch.float32) if needs[1] else None
    inputs = grad.contiguous(), x.contiguous(), scale(x, weight, offset), rstd.contiguous()
    types = x.dtype, grad.dtype, dtypes(x, weight, cast)[0]
    _backward_kernel(*inputs, dx, partial, rows, width, blocks, *types)
    return dx, None if partial is None or weight is None else partial.sum(0).to(weight.dtype)


#: Binds csrc/transformer/rmsnorm.cpp.
cpu = Kernels(_cpu_forward, _cpu_backward)
_operator = Operator("rms_norm", reference, allocate, cpu, stash=1)


def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, offset: float = 0.0, cast: str = "output"
) -> Tensor:
    """A fused RMSNorm over the last axis: `(offset + weight) * n`, where `n = x / sqrt(mean(x**2) + eps)`.

    - `x`: `[..., D]`. The result has the same shape, and is computed in at least float32.
    - `weight`: `[D]`, or None for no scale.
    - `offset`: 1 for Gemma, which stores its scale minus one.
    - `cast`: where 16-bit values are rounded, since models differ in that. "output" rounds once, at the end,
      to the dtype of `x` (`torch.nn.RMSNorm`, Olmo2, Gemma). "input" rounds `n` to the dtype of `x`, and a
      wider weight then widens the result (Llama). "weight" rounds `n` to the weight's dtype, which the result
      has too (T5).
    """
    if not x.is_floating_point() or x.dim() == 0:
        raise ValueError(f"x must be floating-point with at least one axis, got {described(x)}")
    if weight is not None and (weight.shape != x.shape[-1:] or not weight.is_floating_point()):
        raise ValueError(f"weight must be floating-point of shape [{x.shape[-1]}], got {described(weight)}")
    if cast not in CASTS:
        raise ValueError(f"cast must be one of {CASTS}, got {cast!r}")
    return normalize(x, weight, float(eps), float(offset), cast)


def normalize(x: Tensor, weight: Tensor | None, eps: float, offset: float, cast: str) -> Tensor:
    """For arguments that are known to fit."""
    return layout.rowwise(lambda rows: _operator(rows, weight, eps, offset, cast), x)
