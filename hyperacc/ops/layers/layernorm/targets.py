"""`layernorm`: routes for `native_layer_norm` and its backward."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperacc.guard.route import WORK_PER_VALUE, Result, Route, is_contiguous_float32, randn
from hyperacc.guard.sites import Fusion
from hyperacc.hardware import native

#: Values: the fewest that repay a call, and those of a sample.
_MIN_VALUES, _SAMPLE_VALUES = 1 << 17, 1 << 18
#: Backward sums in float32 over one row, and over one block of rows.
_MAX_WIDTH, _ROWS_IN_BLOCK = 1 << 14, 128

_forward = native.Kernel("ha_layer_norm_forward")
_backward = native.Kernel("ha_layer_norm_backward")


class Matrix(NamedTuple):
    rows: int
    width: int


def _describe(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None) -> Matrix | None:
    shape, width = tuple(shape), math.prod(shape)
    if not (shape and is_contiguous_float32(x) and x.shape[-len(shape) :] == shape and width <= _MAX_WIDTH):
        return None
    fit = all(t is None or (t.shape == shape and is_contiguous_float32(t)) for t in (weight, bias))
    return Matrix(x.numel() // width, width) if fit else None


class _Route(Route[Matrix]):
    def is_small(self, problem: Matrix) -> bool:
        return problem.rows * problem.width < _MIN_VALUES

    def representative(self, problem: Matrix) -> Matrix:
        width = 24 if problem.width < 64 else 96 if problem.width < 256 else 768
        return Matrix(_SAMPLE_VALUES // width, width)

    def work(self, problem: Matrix) -> int:
        return 2 * WORK_PER_VALUE * problem.rows * problem.width

    def usually_wins(self, problem: Matrix) -> bool:
        return native.is_tuned() and problem.width < 256


class Forward(_Route):
    operator = "native_layer_norm"

    def describe(
        self, x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Matrix | None:
        return _describe(x, shape, weight, bias) if eps > 0 else None

    def run(
        self,
        problem: Matrix,
        x: Tensor,
        shape: Sequence[int],
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
    ) -> Result | None:
        per_row = *x.shape[: -len(shape)], *[1] * len(shape)
        results, done = (x.new_empty(x.shape), x.new_empty(per_row), x.new_empty(per_row)), native.struct(0)
        weight, bias = (
            x.new_ones(shape) if weight is None else weight,
            x.new_zeros(shape) if bias is None else bias,
        )
        _forward(x, weight, bias, *results, done, *problem, eps)
        return results if done[0] else None  # torch's sums decide between infinity and NaN

    def sample(self, problem: Matrix) -> tuple[object, ...]:
        return (
            randn(*problem) + 1,
            [problem.width],
            randn(problem.width, seed=1),
            randn(problem.width, seed=2),
            1e-5,
        )


class Backward(_Route):
    operator = "native_layer_norm_backward"

    def describe(self, grad: Tensor, x: Tensor, shape: Sequence[int], *rest: Any) -> Matrix | None:
        mean, rstd, weight, bias, (_, needs_dweight, needs_dbias) = rest
        if (needs_dweight and weight is None) or (needs_dbias and bias is None):
            return None
        problem = _describe(x, shape, weight, bias)
        if (
            problem is None
            or grad.shape != x.shape
            or not all(map(is_contiguous_float32, (grad, mean, rstd)))
        ):
            return None
        return problem if mean.numel() == rstd.numel() == problem.rows else None

    def run(self, problem: Matrix, grad: Tensor, x: Tensor, shape: Sequence[int], *rest: Any) -> Result:
        mean, rstd, weight, _, needs = rest
        blocks = math.ceil(problem.rows / _ROWS_IN_BLOCK)
        dx, partial = x.new_empty(x.shape), x.new_zeros((blocks, 2, *shape))
        _backward(
            grad,
            x,
            x.new_ones(shape) if weight is None else weight,
            mean,
            rstd,
            dx,
            partial,
            *problem,
            blocks,
        )
        return dx if needs[0] else None, *(partial[:, i].sum(0) if needs[i + 1] else None for i in range(2))

    def sample(self, problem: Matrix) -> tuple[object, ...]:
        x, shape, weight, bias, _ = Forward().sample(problem)
        mean, rstd = randn(problem.rows, 1, seed=3), randn(problem.rows, 1, seed=4).abs() + 0.5
        return randn(*problem, seed=5), x, shape, mean, rstd, weight, bias, [True] * 3


FUSION = Fusion(routes=(Forward(), Backward()), serves=lambda layer: isinstance(layer, torch.nn.LayerNorm))
