"""`batchnorm`: routes for `native_batch_norm` and its backward, in training."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperacc.compat.torch.modules import BatchNormBase
from hyperacc.guard.route import WORK_PER_VALUE, Result, Route, bucket, halved_until, randn
from hyperacc.guard.sites import Fusion
from hyperacc.hardware import native
from hyperacc.ops.layers.syncbn.cpu import tiling
from hyperacc.ops.layers.syncbn.reference import extents, laid_out_like, memory_format

#: Values: the fewest that repay a call, the fewest on which it usually wins, and the most in a sample.
_MIN_VALUES, _WINNING_VALUES, _MAX_VALUES = 1 << 16, 1 << 17, 1 << 20

_forward = native.Kernel("ha_batch_norm_forward")
_backward = native.Kernel("ha_batch_norm_backward")


class Norm(NamedTuple):
    dtype: torch.dtype
    #: That of the parameters and the statistics.
    stats_dtype: torch.dtype
    #: The input's memory is [outer, channels, inner].
    outer: int
    channels: int
    inner: int


def _describe(x: Tensor, *per_channel: Tensor | None) -> Norm | None:
    if not (x.is_cpu and x.layout is torch.strided and x.dtype in native.DTYPES and x.dim() > 1):
        return None
    if x.numel() <= x.shape[1] or not x.is_contiguous(memory_format=memory_format(x)):
        return None
    given = [t for t in per_channel if t is not None]
    dtype = given[0].dtype if given else x.dtype
    fit = all(t.shape == x.shape[1:2] and t.dtype == dtype and t.is_cpu and t.is_contiguous() for t in given)
    return Norm(x.dtype, dtype, *extents(x)) if fit and dtype in (x.dtype, torch.float32) else None


def _per_channel(x: Tensor, problem: Norm) -> Tensor:
    return x.new_empty(problem.channels, dtype=problem.stats_dtype)


def _settings(problem: Norm) -> tuple[native.Argument, ...]:
    shape, _ = tiling(problem.outer, problem.channels, problem.inner)
    return shape, problem.dtype, problem.stats_dtype


class _Route(Route[Norm]):
    def is_small(self, problem: Norm) -> bool:
        return problem.outer * problem.channels * problem.inner < _MIN_VALUES

    def work(self, problem: Norm) -> int:
        return 3 * WORK_PER_VALUE * problem.outer * problem.channels * problem.inner

    def representative(self, problem: Norm) -> Norm:
        # With fewer values in a channel, the input's gradient is mostly rounding error.
        channels, inner = bucket(problem.channels), min(bucket(problem.inner), 3072)
        (outer,) = halved_until([bucket(problem.outer)], lambda n: n * channels * inner <= _MAX_VALUES)
        channels = min(channels, 1536, max(1, _MAX_VALUES // inner))
        return problem._replace(outer=max(outer, -(-8 // inner)), channels=channels, inner=inner)

    def usually_wins(self, problem: Norm) -> bool:
        is_large = problem.outer * problem.channels * problem.inner >= _WINNING_VALUES
        return native.is_tuned() and is_large and (problem.inner == 1 or problem.inner >= 64)

    def _tensors(self, problem: Norm, seed: int) -> tuple[Tensor, Tensor]:
        """An input, and a positive value for each channel."""
        x = randn(problem.outer, problem.channels, problem.inner, dtype=problem.dtype, seed=seed)
        each = randn(problem.channels, dtype=problem.stats_dtype, seed=seed + 1).abs() + 0.5
        return x.squeeze(2), each


class Forward(_Route):
    operator = "native_batch_norm"
    mutates = (3, 4)

    def describe(self, x: Tensor, *rest: Any) -> Norm | None:
        *per_channel, training, _, eps = rest
        return _describe(x, *per_channel) if training and eps > 0 else None

    def run(self, problem: Norm, x: Tensor, *rest: Any) -> Result | None:
        weight, bias, running_mean, running_var, _, momentum, eps = rest
        results = torch.empty_like(x), _per_channel(x, problem), _per_channel(x, problem)
        done = native.struct(0)
        inputs = x, weight, bias, running_mean, running_var  # as in torch, no version counter rises
        _forward(*inputs, *results, done, momentum, eps, *_settings(problem))
        return results if done[0] else None  # torch's sums decide between infinity and NaN

    def sample(self, problem: Norm) -> tuple[object, ...]:
        x, each = self._tensors(problem, 0)
        return x, each, each.flip(0), each * 2, each * 3, True, 0.1, 1e-5


class Backward(_Route):
    operator = "native_batch_norm_backward"

    def describe(self, grad: Tensor, x: Tensor, weight: Tensor | None, *rest: Any) -> Norm | None:
        _, _, mean, rstd, training, _, _ = rest
        has_stats = training and mean is not None and rstd is not None
        fits = has_stats and (grad.shape, grad.dtype) == (x.shape, x.dtype)
        return _describe(x, weight, mean, rstd) if fits and grad.layout is torch.strided else None

    def run(self, problem: Norm, grad: Tensor, x: Tensor, weight: Tensor | None, *rest: Any) -> Result | None:
        _, _, mean, rstd, _, _, (needs_dx, needs_dweight, needs_dbias) = rest
        results = (
            torch.empty_like(x) if needs_dx else None,
            _per_channel(x, problem) if needs_dweight else None,
            _per_channel(x, problem) if needs_dbias else None,
        )
        done = native.struct(0)
        _backward(laid_out_like(x, grad), x, weight, mean, rstd, *results, done, *_settings(problem))
        return results if done[0] else None

    def sample(self, problem: Norm) -> tuple[object, ...]:
        (x, weight), (grad, rstd) = self._tensors(problem, 0), self._tensors(problem, 2)
        return grad, x, weight, None, None, weight / 8, rstd, True, 1e-5, [True] * 3


FUSION = Fusion(routes=(Forward(), Backward()), serves=lambda layer: isinstance(layer, BatchNormBase))
