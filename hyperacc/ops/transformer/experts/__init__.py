"""A mixture of experts whose weights are stacked: routing, both products, activation and weighted sum."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hyperacc.compat.torch.assertions import assert_on_device
from hyperacc.compat.torch.modes import is_batched, is_transformed
from hyperacc.ops.core.arguments import described
from hyperacc.ops.transformer.experts.combine import combine
from hyperacc.ops.transformer.experts.gate import SWIGLU, Gate, activate
from hyperacc.ops.transformer.experts.grouped import Groups, grouped_linear

__all__ = ["Gate", "routed_experts"]


class _Dispatch(torch.autograd.Function):
    """Copies each token to its rows. torch's own backward would add them up with atomics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, positions: Tensor, count: Tensor) -> Tensor:
        ctx.save_for_backward(positions, count)
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        add_up = combine.reference if is_batched(grad) else combine
        return add_up(grad, None, *ctx.saved_tensors), None, None, None


def fits(x: Tensor, ids: Tensor, weights: Tensor, *stacked: Tensor | None, transposed: bool) -> bool:
    gate_up, down, gate_up_bias, down_bias = stacked
    if gate_up is None or down is None or (x.dim(), ids.dim(), gate_up.dim(), down.dim()) != (2, 2, 3, 3):
        return False
    experts, hidden, inner = (down.mT if transposed else down).shape
    return (
        (gate_up.mT if transposed else gate_up).shape == (experts, 2 * inner, hidden)
        and (gate_up_bias is None or gate_up_bias.shape == (experts, 2 * inner))
        and (down_bias is None or down_bias.shape == (experts, hidden))
        and x.shape == (len(ids), hidden)
        and ids.shape == weights.shape
        and ids.dtype in (torch.int32, torch.int64)
        and all(t.is_floating_point() for t in (x, weights, gate_up))
        and all(t is None or t.dtype == gate_up.dtype for t in stacked)
    )


def routed_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    gate: Gate = SWIGLU,
    transposed: bool = False,
    own_gemm: bool = True,
) -> Tensor:
    """A mixture-of-experts layer after its router: the weighted sum of K gated MLPs for each token.

    - `x`: `[T, H]`, the tokens.
    - `ids`, `weights`: `[T, K]`, each token's experts and their routing weights. An id of E or more stands
      for no expert.
    - `gate_up`, `down`: `[E, 2 * I, H]` and `[E, H, I]`, the stacked projections of E experts of width I. The
      matmuls run in their dtype, even under autocast.
    - `gate_up_bias`, `down_bias`: `[E, 2 * I]` and `[E, H]`.
    - `gate`: the activation, as a `Gate`. The default is SwiGLU.
    - `transposed`: `gate_up` and `down` have their last two axes swapped.
    - `own_gemm`: False uses torch's matmul, even on a CPU where hyperacc's is faster.

    Returns `[T, H]` in the dtype of `x`.
    """
    if not fits(x, ids, weights, gate_up, down, gate_up_bias, down_bias, transposed=transposed):
        given = (x, ids, weights, gate_up, down, gate_up_bias, down_bias)
        raise ValueError(
            "expected x [T, H], integer ids and weights [T, K], and of one dtype gate_up [E, 2 I, H], down "
            f"[E, H, I] and their biases, got {', '.join(described(t) for t in given if t is not None)}"
        )
    experts, order = ids.flatten().sort(stable=True)
    if experts.is_cpu and len(experts) and experts[0] < 0:
        raise IndexError(f"an expert's id must not be negative, got {int(experts[0])}")
    if not experts.is_cpu and len(experts):
        assert_on_device(experts[0] >= 0, "an expert's id must not be negative")
    positions = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    groups = Groups.of(experts, gate_up, tuple(down.shape[1:]), own_gemm)
    routing, tokens = (positions.view(ids.shape), groups.ends[-1:]), order // max(1, ids.shape[1])
    with torch.autocast(x.device.type, enabled=False):
        rows = x.to(gate_up.dtype)
        rows = rows[tokens] if is_transformed() else _Dispatch.apply(rows, tokens, *routing)  # type: ignore[no-untyped-call]
        rows = activate(grouped_linear(rows, gate_up, gate_up_bias, transposed, groups), *gate)
        return combine(grouped_linear(rows, down, down_bias, transposed, groups), weights, *routing).to(
            x.dtype
        )
