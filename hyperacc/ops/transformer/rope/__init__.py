"""Rotary position embeddings."""

import torch
from torch import Tensor

from hyperacc.hardware import native
from hyperacc.ops.core import layout
from hyperacc.ops.core.operator import Grads, Kernels, Needs, Operator, Tensors, like_input

__all__ = ["rope"]


def reference(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    width = cos.shape[-1]
    head = x[..., :width].to(torch.promote_types(x.dtype, torch.float32))
    if interleaved:
        turned = torch.stack((-head[..., 1::2], head[..., 0::2]), -1).flatten(-2)
    else:
        turned = torch.cat((-head[..., width // 2 :], head[..., : width // 2]), -1)
    result = (head * cos + turned * sin).to(x.dtype)
    return result if width == x.shape[-1] else torch.cat((result, x[..., width:]), -1)


def geometry(x: Tensor, cos: Tensor, sin: Tensor) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    """The kernels' inputs, then three sizes, the three strides of x and of the tables, and both widths."""
    x = (x if x.stride(-1) == 1 else x.contiguous())[(None,) * (4 - x.dim())]
    cos, sin = (table.contiguous().expand(*x.shape[:3], -1) for table in (cos, sin))
    return (x, cos, sin), (*x.shape[:3], *x.stride()[:3], *cos.stride()[:3], x.shape[3], cos.shape[3])


_kernel = native.Kernel("ha_rope")


def _cpu_forward(
    outputs: Tensors, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, transposed: bool = False
) -> None:
    inputs, sizes = geometry(x, cos.float(), sin.float())
    _kernel(*inputs, outputs[0], native.struct(*sizes), interleaved, transposed, x.dtype)


def _cpu_backward(
    grad: Tensor, stash: Tensors, needs: Needs, _: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> Grads:
    results = [grad.new_empty(grad.shape)]
    _cpu_forward(results, grad, cos, sin, interleaved, transposed=True)
    return results


#: Binds csrc/transformer/rope.cpp.
cpu = Kernels(_cpu_forward, _cpu_backward)
_operator = Operator("rope", reference, like_input, cpu, linear=True)


def fits(x: Tensor, table: Tensor) -> bool:
    """True if the table broadcasts against `x` and covers an even number of its channels."""
    if not (x.is_floating_point() and table.is_floating_point() and 0 < table.dim() <= x.dim()):
        return False
    leading = zip(reversed(table.shape[:-1]), reversed(x.shape[:-1]), strict=False)
    width = table.shape[-1]
    return width % 2 == 0 and width <= x.shape[-1] and all(a in (1, b) for a, b in leading)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, *, keep_layout: bool = True) -> Tensor:
    """One tensor, in its own dtype. The tables must fit it."""
    if (
        x.dim() > 4
        or not cos.shape[-1]
        or (torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad))
    ):
        return reference(x, cos, sin, interleaved)
    missing = (None,) * (x.dim() - cos.dim())
    order = layout.memory_order(x, fixed=1) if keep_layout else None
    return layout.in_order(lambda *t: _operator(*t, interleaved), order, x, cos[missing], sin[missing])


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    unsqueeze_dim: int | None = 1,
    *,
    interleaved: bool = False,
    keep_dtype: bool = False,
) -> tuple[Tensor, Tensor]:
    """`x * cos + rot(x) * sin` for q and k, where rot maps each pair of channels (a, b) to (-b, a).

    q is [B, H, T, D], and k may have fewer heads. The tables are [B or 1, T, R], and gain an axis at
    `unsqueeze_dim` (-2 for the vision form, None for none). Only the first R channels turn. A pair is
    (i, i + R/2), or two neighbours if `interleaved`. Wider tables widen the result unless `keep_dtype`.
    """
    if unsqueeze_dim is not None:
        cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    if cos.shape != sin.shape or not (fits(q, cos) and fits(k, sin)):
        named = {"q": q, "k": k, "cos": cos, "sin": sin}
        shapes = ", ".join(f"{name} {list(t.shape)}" for name, t in named.items())
        raise ValueError(
            "cos and sin must be floating-point, broadcast against q and k, and cover an even number of "
            f"their channels; after unsqueezing got {shapes}"
        )
    q, k = (x if keep_dtype else x.to(torch.promote_types(x.dtype, cos.dtype)) for x in (q, k))
    return rotate(q, cos, sin, interleaved), rotate(k, cos, sin, interleaved)
