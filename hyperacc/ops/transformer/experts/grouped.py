"""A Linear layer for each expert, on rows that are sorted by expert."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperacc.compat.torch.modes import is_batched, is_transformed
from hyperacc.hardware import native
from hyperacc.hardware.devices import adapter
from hyperacc.ops.layers.matmul import gemm


class Groups(NamedTuple):
    #: Each row's expert, in order, and the row at which each expert's end.
    experts: Tensor
    ends: Tensor
    #: The same on the host, where the experts are taken one by one.
    spans: list[slice] | None
    own_gemm: bool

    @classmethod
    def of(cls, experts: Tensor, weight: Tensor, widths: tuple[int, ...], own_gemm: bool) -> Groups:
        numbers = torch.arange(len(weight), dtype=experts.dtype, device=experts.device)
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        is_aligned = all(width * weight.itemsize % 16 == 0 for width in widths)
        if is_aligned and adapter(weight.device).has_grouped_gemm(weight.dtype):
            return cls(experts, ends, None, False)
        spans = [slice(*pair) for pair in itertools.pairwise([0, *ends.tolist()])]
        is_served = weight.is_cpu and weight.dtype == torch.float32 and native.is_tuned()
        return cls(experts, ends, spans, own_gemm and is_served and len(experts) > 0 and weight.numel() > 0)

    @property
    def bounds(self) -> list[int]:
        return [0, *(span.stop for span in self.spans or ())]


def grouped_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, groups: Groups
) -> Tensor:
    """Each weight is [outputs, inputs], or the reverse if `transposed`. Rows of no expert hold anything."""
    if groups.spans is None:
        y = torch.nn.functional.grouped_mm(x, weight if transposed else weight.mT, offs=groups.ends)
        if bias is None:
            return y
        # One more row takes the gradient of the rows that belong to no expert.
        return y.add_(torch.nn.functional.pad(bias, (0, 0, 0, 1))[groups.experts.clamp(max=len(bias))])
    if is_transformed():
        return _plainly(x, weight if transposed else weight.mT, bias, groups.spans)
    return _OneByOne.apply(x, weight, bias, transposed, groups)  # type: ignore[no-untyped-call]


def _plainly(x: Tensor, matrices: Tensor, bias: Tensor | None, spans: list[slice]) -> Tensor:
    parts = [x[span] @ matrix for span, matrix in zip(spans, matrices, strict=True)]
    if bias is not None:
        parts = [part + row for part, row in zip(parts, bias, strict=True)]
    return torch.nn.functional.pad(torch.cat(parts), (0, 0, 0, len(x) - spans[-1].stop))


def _multiply(a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None) -> None:
    if not (a.numel() and b.numel()):
        out.zero_()
    elif out.is_cpu and out.itemsize == 2:  # `matmul` has a route for these, which `out=` would miss
        out.copy_(a @ b if bias is None else torch.addmm(bias, a, b))
    elif bias is None:
        torch.mm(a, b, out=out)
    else:
        torch.addmm(bias, a, b, out=out)


def _products(x: Tensor, matrices: Tensor, bias: Tensor | None, groups: Groups) -> Tensor:
    spans = groups.spans or []
    if groups.own_gemm:
        y = gemm.multiply_groups(x, matrices, bias, groups.bounds)
    else:
        y = x.new_empty((len(x), matrices.shape[2]))
        for expert, span in enumerate(spans):
            _multiply(x[span], matrices[expert], y[span], None if bias is None else bias[expert])
    y[spans[-1].stop :] = 0
    return y


class _OneByOne(torch.autograd.Function):
    """Each product is written where it belongs, and the weight's gradient has the weight's layout."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, groups: Groups
    ) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.transposed, ctx.groups = transposed, groups
        return _products(x, weight if transposed else weight.mT, bias, groups)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), groups, needs = ctx.saved_tensors, ctx.groups, ctx.needs_input_grad
        is_plain = torch.is_grad_enabled() or is_batched(grad)
        dx = dweight = dbias = None
        if needs[0]:
            matrices = weight.mT if ctx.transposed else weight
            dx = (
                _plainly(grad, matrices, None, groups.spans)
                if is_plain
                else _products(grad, matrices, None, groups)
            )
        left, right = (x, grad) if ctx.transposed else (grad, x)
        if needs[1] and is_plain:
            dweight = torch.stack([left[span].t() @ right[span] for span in groups.spans])
        elif needs[1] and groups.own_gemm:
            dweight = gemm.sum_groups(left, right, groups.bounds)
        elif needs[1]:
            dweight = weight.new_empty(weight.shape)
            for span, out in zip(groups.spans, dweight, strict=True):
                _multiply(left[span].t(), right[span], out)
        if needs[2]:
            dbias = torch.stack([grad[span].sum(0) for span in groups.spans])
        return dx, dweight, dbias, None, None
