"""`batchnorm`: routes for `native_batch_norm` and its backward, in training."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperacc.ops import native
from hyperacc.ops.batchnorm.cpu import STEPS
from hyperacc.ops.batchnorm.reference import MEAN, RSTD, VARIANCE, extents, laid_out_like, memory_format
from hyperacc.ops.core.route import Route, bucket, halved_until, values

#: Values: the fewest that repay a call, the fewest on which we usually win, and the most in a sample.
_FEWEST, _LARGE, _MOST = 1 << 16, 1 << 19, 1 << 20


class Norm(NamedTuple):
    dtype: torch.dtype
    #: That of the parameters and the statistics.
    stats_dtype: torch.dtype
    #: The input's memory is [outer, channels, inner].
    outer: int
    channels: int
    inner: int


def _norm(x: Tensor, *per_channel: Tensor | None) -> Norm | None:
    if not (x.is_cpu and x.layout is torch.strided and x.dtype in native.DTYPES and x.dim() > 1):
        return None
    if x.numel() <= x.shape[1] or not x.is_contiguous(memory_format=memory_format(x)):
        return None
    given = [t for t in per_channel if t is not None]
    dtype = given[0].dtype if given else x.dtype
    fit = all(t.shape == x.shape[1:2] and t.dtype == dtype and t.is_cpu for t in given)
    return Norm(x.dtype, dtype, *extents(x)) if fit and dtype in (x.dtype, torch.float32) else None


class _Route(Route[Norm]):
    def is_small(self, problem: Norm) -> bool:
        return problem.outer * problem.channels * problem.inner < _FEWEST

    def representative(self, problem: Norm) -> Norm:
        # With fewer values in a channel, the input's gradient is mostly rounding error.
        channels, inner = bucket(problem.channels), min(bucket(problem.inner), 3072)
        (outer,) = halved_until([bucket(problem.outer)], lambda outer: outer * channels * inner <= _MOST)
        channels = min(channels, 1536, max(1, _MOST // inner))
        return problem._replace(outer=max(outer, -(-8 // inner)), channels=channels, inner=inner)

    def usually_wins(self, problem: Norm) -> bool:
        is_large = problem.outer * problem.channels * problem.inner >= _LARGE
        return native.is_tuned() and is_large and (problem.inner >= 64 or problem.channels <= 64)

    def _tensors(self, problem: Norm, salt: int) -> tuple[Tensor, Tensor]:
        """An input, and a positive value for each channel."""
        shape = (problem.outer, problem.channels) + (problem.inner,) * (problem.inner > 1)
        each = values(problem.channels, dtype=problem.stats_dtype, salt=salt + 1).abs() + 0.5
        return values(*shape, dtype=problem.dtype, salt=salt), each


class Forward(_Route):
    operator = "native_batch_norm"
    mutates = (3, 4)

    def describe(self, x: Tensor, *rest: Any) -> Norm | None:
        *per_channel, training, _, eps = rest
        return _norm(x, *per_channel) if training and eps > 0 else None

    def run(self, problem: Norm, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
        running_mean, running_var, _, momentum, eps = rest
        stats = STEPS.moments(x, eps)
        if not math.isfinite(stats.sum()):
            return None  # torch's sums decide between infinity and NaN
        for running, row in ((running_mean, MEAN), (running_var, VARIANCE)):
            if running is not None:
                # torch's kernel does not raise their version either.
                running.data.copy_(running.float().lerp(stats[row], momentum))
        saved = (stats[row].to(problem.stats_dtype, copy=True) for row in (MEAN, RSTD))
        return STEPS.normalize(x, stats, weight, bias), *saved

    def sample(self, problem: Norm) -> tuple[Any, ...]:
        x, each = self._tensors(problem, 0)
        return x, each, each.flip(0), each * 2, each * 3, True, 0.1, 1e-5


class Backward(_Route):
    operator = "native_batch_norm_backward"

    def describe(self, grad: Tensor, x: Tensor, weight: Any, *rest: Any) -> Norm | None:
        _, _, mean, rstd, training, _, _ = rest
        fits = (
            training
            and mean is not None
            and rstd is not None
            and (grad.shape, grad.dtype) == (x.shape, x.dtype)
        )
        return _norm(x, weight, mean, rstd) if fits and grad.layout is torch.strided else None

    def run(self, problem: Norm, grad: Tensor, x: Tensor, weight: Any, *rest: Any) -> Any:
        _, _, mean, rstd, _, _, needs = rest
        count = mean.new_full(mean.shape, problem.outer * problem.inner, dtype=torch.float32)
        stats, grad = torch.stack([count, mean.float(), rstd.float(), count]), laid_out_like(x, grad)
        sums = STEPS.sums(grad, x, stats)
        if not math.isfinite(sums.sum()):
            return None
        return (
            STEPS.input_grad(grad, x, stats, weight, sums) if needs[0] else None,
            (sums[1] * stats[RSTD]).to(problem.stats_dtype) if needs[1] else None,
            sums[0].to(problem.stats_dtype, copy=True) if needs[2] else None,
        )

    def sample(self, problem: Norm) -> tuple[Any, ...]:
        (x, weight), (grad, rstd) = self._tensors(problem, 0), self._tensors(problem, 2)
        return grad, x, weight, None, None, weight / 8, rstd, True, 1e-5, [True] * 3


ROUTES = (Forward(), Backward())
