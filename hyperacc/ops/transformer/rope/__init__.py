"""Rotary position embeddings."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyperacc.hardware import native
from hyperacc.ops.core.arguments import widened
from hyperacc.ops.core.operator import Grads, Kernels, Needs, Operator, Tensors

__all__ = ["rope"]

Axes = tuple[int, ...]


def reference(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, keep_layout: bool) -> Tensor:
    width = cos.shape[-1]
    head = widened(x[..., :width])
    if interleaved:
        turned = torch.stack((-head[..., 1::2], head[..., 0::2]), -1).flatten(-2)
    else:
        turned = torch.cat((-head[..., width // 2 :], head[..., : width // 2]), -1)
    result = (head * cos + turned * sin).to(x.dtype)
    return result if width == x.shape[-1] else torch.cat((result, x[..., width:]), -1)


def allocate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, keep_layout: bool) -> tuple[Tensor]:
    """With `keep_layout`, the leading axes have the order in memory that those of x have."""
    strides = x.stride()
    follows_x = keep_layout and strides[-1] == 1 and 0 not in strides
    return (torch.empty_like(x) if follows_x else x.new_empty(x.shape),)


@functools.lru_cache(maxsize=1024)
def _sizes(shape: Axes, x_strides: Axes, y_strides: Axes, table: Axes) -> Axes:
    table = (1,) * (len(shape) - len(table)) + table
    table_strides = [math.prod(table[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(table)]
    order = sorted(range(len(shape) - 1), key=lambda axis: -y_strides[axis])
    leading = [(1, 0, 0)] * (3 - len(order)) + [(shape[a], x_strides[a], table_strides[a]) for a in order]
    return *itertools.chain(*zip(*leading, strict=True)), shape[-1], table[-1]


def geometry(x: Tensor, cos: Tensor, sin: Tensor, y: Tensor) -> tuple[tuple[Tensor, ...], Axes]:
    """The kernels' tensors, then three sizes, the three strides of x and of the tables, and both widths.

    The axes are in the order that they have in the memory of y, which the kernels write row by row.
    """
    x = x if x.stride(-1) == 1 else x.contiguous()
    return (x, cos.contiguous(), sin.contiguous(), y), _sizes(x.shape, x.stride(), y.stride(), cos.shape)


def around(turn: Callable[..., None]) -> Kernels:
    """A backend from its `turn(y, x, cos, sin, interleaved, transposed)`. Backward is the transpose."""

    def forward(outputs: Tensors, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, _: bool) -> None:
        turn(outputs[0], x, cos, sin, interleaved, False)

    def backward(grad: Tensor, stash: Tensors, needs: Needs, _: Tensor, *others: Any) -> Grads:
        results = allocate(grad, *others)
        turn(results[0], grad, *others[:3], True)
        return results

    return Kernels(forward, backward)


_kernel = native.Kernel("ha_rope")


def _cpu_turn(y: Tensor, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, transposed: bool) -> None:
    tensors, sizes = geometry(x, cos.float(), sin.float(), y)
    _kernel(*tensors, native.struct(*sizes), interleaved, transposed, x.dtype)


#: Binds csrc/transformer/rope.cpp.
cpu = around(_cpu_turn)
_operator = Operator("rope", reference, allocate, cpu, linear=True)


def fits(x: Tensor, table: Tensor) -> bool:
    """True if the table broadcasts against `x` and covers an even number of its channels."""
    return x.is_floating_point() and table.is_floating_point() and _shapes_fit(x.shape, table.shape)


def _shapes_fit(x: Axes, table: Axes) -> bool:
    if not 0 < len(table) <= len(x) or table[-1] % 2 or table[-1] > x[-1]:
        return False
    for axis in range(-len(table), -1):  # noqa: SIM110, a generator takes three times as long
        if table[axis] not in (1, x[axis]):
            return False
    return True


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, *, keep_layout: bool = True) -> Tensor:
    """One tensor, in its own dtype. The tables must fit it."""
    if (
        x.dim() > 4
        or not cos.shape[-1]
        or (torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad))
    ):
        return reference(x, cos, sin, interleaved, keep_layout)
    return _operator(x, cos, sin, interleaved, keep_layout)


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
    """Fused rotary position embeddings, like transformers' `apply_rotary_pos_emb`.

    Computes `x * cos + rot(x) * sin` for `q` and `k`, where `rot` maps each pair of channels (a, b) to (-b,
    a).

    - `q`, `k`: `[B, heads, T, D]`. `k` may have fewer heads.
    - `cos`, `sin`: `[B or 1, T, R]`. Only the first R of the D channels are rotated.
    - `unsqueeze_dim`: where `cos` and `sin` get an axis for the heads. Use -2 for `[T, heads, D]`, as in
      vision encoders, and None if they already broadcast.
    - `interleaved`: a pair is two neighbouring channels, and not channels i and i + R/2.
    - `keep_dtype`: keep the dtypes of `q` and `k`, even if `cos` and `sin` have a wider one.

    Returns the rotated `q` and `k`.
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
