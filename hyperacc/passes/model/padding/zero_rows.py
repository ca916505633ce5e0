"""Leaves the rows whose gradient is zero out of backward's matrix products.

A Linear layer's backward multiplies its gradient G [rows, outputs] twice: G W for the input, in which a zero
row gives a zero row, and G' X or X' G for the weight, in which it adds nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyperacc.compat.torch import modes
from hyperacc.compat.torch.tensors import read_address
from hyperacc.forward_context import context
from hyperacc.guard import probe
from hyperacc.hardware import native
from hyperacc.ops.layers.matmul import gemm
from hyperacc.passes.base import Pass

#: With a smaller share of zero rows, or on auto fewer multiplications, finding them does not pay.
_LEAST_SHARE, _LEAST_MULTIPLIES = 1 / 4, 1 << 24
#: After so many products in a row without zero rows, only one in so many is searched.
_MOST_MISSES = 8

_nonzero_rows = native.Kernel("ha_nonzero_rows")


def live_rows(grad: Tensor) -> Tensor | None:
    """The rows that are not zero, or None if too few are."""
    if grad.stride(1) != 1:
        return None
    if grad.dtype in native.DTYPES and native.available():
        is_live = grad.new_empty(len(grad), dtype=torch.bool)
        _nonzero_rows(read_address(grad), *grad.shape, grad.stride(0), is_live, grad.dtype)
    else:
        is_live = grad.any(1)
    rows = is_live.nonzero().flatten()
    return rows if len(rows) <= (1 - _LEAST_SHARE) * len(grad) else None


def is_finite(x: Tensor) -> bool:
    """Zero times infinity is NaN, which loss scaling and anomaly detection must still see."""
    return math.isfinite(x.sum())


def _kernel_error() -> str | None:
    """How our products of chosen rows differ from torch's on random matrices, or None if they agree."""
    generator = torch.Generator().manual_seed(0)
    with probe.isolated(), torch.autocast("cpu", enabled=False):
        grad, x, weight = (
            torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
            for shape in ((4200, 70), (4200, 50), (70, 50))
        )
        grad[::2] = 0
        rows = grad.any(1).nonzero().flatten()
        actual = [gemm.multiply_rows(grad, w, rows) for w in (weight, weight.t().contiguous().t())]
        actual.append(gemm.sum_rows(grad, x, rows))
        return probe.disagreement([grad @ weight] * 2 + [grad.t() @ x], actual, probe.tolerance(grad))


class ZeroRows:
    """Serves `mm` on CPU."""

    def __init__(self, work: Pass) -> None:
        #: Since the step began: the products that came through here, and the multiplications spared.
        self._products = self._spared = 0
        self._outcome, self._fault = work.outcome, work.fault
        self.least_multiplies = _LEAST_MULTIPLIES if work.auto else 1
        #: Our product reads chosen rows in place. For torch's, they must be copied.
        self._own_gemm = work.options.enabled("matmul") and native.is_tuned()
        self._is_checked = False
        #: The backward pass that was counted last.
        self._pass = -1
        #: The backward pass in which rows were last looked for, and its products since some were found.
        self._searched, self._misses = -1, 0

    def __call__(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tensor:
        a, b = args
        task, self._products = modes.graph_task_id(), self._products + 1
        if task == -1 or torch.is_grad_enabled():
            return stock(a, b)
        # Once attention has mixed the rows, the layers below it have no zero rows but the padding.
        self._misses = self._misses if task == self._searched else 0
        if self._misses >= _MOST_MISSES and self._misses % _MOST_MISSES:
            self._misses += 1
            return stock(a, b)
        if not self._fits(a, b):
            return stock(a, b)
        self._searched, self._misses = task, self._misses + 1
        if (rows := live_rows(a)) is not None:
            if not is_finite(b):
                return stock(a, b)
            self._count(a, b, 1 - len(rows) / len(a))
            if self._has_kernel(a, rows):
                return gemm.multiply_rows(a, b, rows)
            return a.new_zeros((len(a), b.shape[1])).index_copy_(0, rows, stock(a.index_select(0, rows), b))
        for grad, other in ((a.t(), b), (b, a.t())) if a.stride(0) == 1 else ():
            if (rows := live_rows(grad)) is not None and is_finite(other):
                self._count(a, b, 1 - len(rows) / len(grad))
                if self._has_kernel(a, rows) and b.stride(1) == 1:
                    return gemm.sum_rows(a.t(), b, rows)
                return stock(a.t().index_select(0, rows).t(), b.index_select(0, rows))
        return stock(a, b)

    def _has_kernel(self, a: Tensor, rows: Tensor) -> bool:
        if not (self._own_gemm and a.dtype == torch.float32 and len(rows) > 0):
            return False
        if not self._is_checked:
            if error := _kernel_error():
                self._own_gemm = False
                self._fault(f"our product of chosen rows is not used, because {error}")
            self._is_checked = True
        return self._own_gemm

    def _fits(self, a: Tensor, b: Tensor) -> bool:
        if not (a.dim() == b.dim() == 2 and a.layout is b.layout is torch.strided and a.is_cpu and b.is_cpu):
            return False
        is_valid = a.shape[1] == len(b) and a.dtype == b.dtype and a.is_floating_point()
        is_large = a.numel() * b.shape[1] >= self.least_multiplies
        return is_valid and is_large and not (self._outcome.withdrawn or context.in_probe)

    def end_step(self) -> bool:
        """Every product of the step has paid for coming through here."""
        has_paid = self._spared > self._products * self.least_multiplies / 2
        self._products = self._spared = 0
        return has_paid

    def _count(self, a: Tensor, b: Tensor, share: float) -> None:
        self._spared += int(a.numel() * b.shape[1] * share)
        self._misses = 0
        self.count_pass()

    def count_pass(self) -> None:
        """Each backward pass counts once."""
        if self._pass != modes.graph_task_id():
            self._pass = modes.graph_task_id()
            self._outcome.calls += 1
            if not self._outcome.details["rows"]:
                self._outcome.default_reason = "backward only: rows whose gradient is zero"
