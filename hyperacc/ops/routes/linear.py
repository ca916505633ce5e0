"""Routes for `nn.Linear`.

torch sends float32 products to MKL, which on AMD CPUs is behind our own product and often oneDNN. On
CPUs without 16-bit instructions it multiplies bfloat16 and float16 many times slower than float32, although
their products are exact in float32 and both ways accumulate there.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperacc import compat
from hyperacc.ops import native
from hyperacc.ops.operator import CPU, autocast_dtype
from hyperacc.ops.replacement import Replacement, Site, leading_excerpt, with_weight_and_bias
from hyperacc.ops.routes import product
from hyperacc.swapping import interceptor, stock_class

#: Below this many weights, the Python around a call costs more than any route saves.
_SMALLEST = 1 << 15
#: Elements of a 16-bit result or gradient that are held in float32 at a time.
_PIECE = 1 << 22

_onednn = functools.cache(compat.onednn_linear)


class _OneDnn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        linear = _onednn()
        assert linear is not None
        # Detached, because autograd forbids in-place changes to a view made inside a Function.
        return linear(x.contiguous(), weight.contiguous(), bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        linear = _onednn()
        if linear is None or torch.is_grad_enabled() or compat.is_batched(grad):
            return _plain_backward(ctx, grad, x, weight)
        rows, inputs = grad.reshape(-1, grad.shape[-1]).contiguous(), x.reshape(-1, x.shape[-1]).contiguous()
        dx = linear(rows, weight.contiguous().t()).view(x.shape) if ctx.needs_input_grad[0] else None
        dweight = None
        if ctx.needs_input_grad[1]:
            # oneDNN copies its first operand to transpose it, so that should be the smaller one.
            if rows.shape[1] > inputs.shape[1]:
                dweight = linear(inputs.t().contiguous(), rows.t()).t().contiguous()
            else:
                dweight = linear(rows.t().contiguous(), inputs.t())
        return dx, dweight, rows.sum(0) if ctx.needs_input_grad[2] else None


class _Own(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product.forward(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        if torch.is_grad_enabled() or compat.is_batched(grad):
            return _plain_backward(ctx, grad, x, weight)
        grad = grad.contiguous()
        dbias = grad.flatten(0, -2).sum(0) if needs[2] else None
        return *product.backward(grad, x, weight, *needs[:2]), dbias


def _float32_route() -> Any:
    return _Own if native.is_tuned() else _OneDnn if _onednn() else None


class _Widened(torch.autograd.Function):
    """A 16-bit Linear computed in float32, a few output features at a time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        inputs = x.reshape(-1, x.shape[-1]).float()
        result = x.new_empty((*x.shape[:-1], len(weight)))
        for part in _pieces(len(inputs), len(weight)):
            piece = F.linear(inputs, weight[part].float(), None if bias is None else bias[part].float())
            result.view(len(inputs), -1)[:, part] = piece
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        if torch.is_grad_enabled() or compat.is_batched(grad):
            return _plain_backward(ctx, grad, x, weight)
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        rows, inputs = grad.reshape(-1, grad.shape[-1]), x.reshape(-1, x.shape[-1]).float()
        dx, dweight = torch.empty_like(inputs), weight.new_empty(weight.shape if needs_weight else 0)
        with torch.autocast("cpu", enabled=False):
            for part in _pieces(*rows.shape):
                piece = rows[:, part].float()
                if needs_x:
                    dx.addmm_(piece, weight[part].float(), beta=1 if part.start else 0)
                if needs_weight:
                    dweight[part] = piece.t() @ inputs
        return (
            dx.to(x.dtype).reshape(x.shape) if needs_x else None,
            dweight if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )


def _pieces(rows: int, features: int) -> list[slice]:
    step = max(512, _PIECE // rows)
    return [slice(start, start + step) for start in range(0, features, step)]


def _plain_backward(ctx: Any, grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor | None, ...]:
    rows = grad.reshape(-1, grad.shape[-1])
    dbias = rows.sum(0) if ctx.needs_input_grad[2] else None
    return grad @ weight, rows.t() @ x.reshape(-1, x.shape[-1]), dbias


def _computed_in(tensors: tuple[Any, ...]) -> torch.dtype | None:
    """The dtype in which torch would multiply, or None if it would raise."""
    dtypes = {t.dtype for t in tensors if t is not None}
    if (cast := autocast_dtype(tensors[0])) and dtypes <= {torch.float32, torch.bfloat16, torch.float16}:
        return cast
    return dtypes.pop() if len(dtypes) == 1 else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dtype = _computed_in((x, weight, bias))
    if dtype == torch.float32:
        return _float32_route().apply(x, weight, bias)
    with torch.autocast("cpu", enabled=False):
        return _Widened.apply(*(None if t is None else t.to(dtype) for t in (x, weight, bias)))


class _Route(Replacement):
    slowest = 0.95

    def original(self, owner: Any, *tensors: Any) -> Any:
        return F.linear(*tensors)

    def fused(self, owner: Any, *tensors: Any) -> Any:
        return linear(*tensors)

    def form(self, *tensors: Any) -> Hashable:
        return super().form(*tensors), tensors[1].shape  # our product trusts its sizes

    def backend(self, *tensors: Any) -> str | None:
        x, weight, _ = tensors
        dtype = _computed_in(tensors)
        served = dtype in (torch.bfloat16, torch.float16) or (
            dtype == torch.float32 and _float32_route() is not None
        )
        fits = x.dim() > 1 and weight.dim() == 2 and x.shape[-1] == weight.shape[1]
        return CPU if served and fits and x.device.type == "cpu" else None

    def is_always_timed(self, *tensors: Any) -> bool:
        return _computed_in(tensors) != torch.float32  # with AMX, widening would be many times slower

    def excerpt(self, *tensors: Any) -> Any:
        x, weight, bias = tensors
        return x[leading_excerpt(x, elements=1 << 15)], weight[:4096], None if bias is None else bias[:4096]


_routed = interceptor("matmul")(with_weight_and_bias)


def find(model: nn.Module, *, even_small: bool) -> Iterator[Site]:
    for m in model.modules():
        plain = stock_class(m).forward is nn.Linear.forward
        if plain and isinstance(m, nn.Linear) and (even_small or m.in_features * m.out_features >= _SMALLEST):
            yield Site(m, _routed, _Route(), (m.in_features, m.out_features))
