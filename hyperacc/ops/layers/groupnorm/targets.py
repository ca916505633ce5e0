"""`groupnorm`: routes for `native_group_norm` and its backward, on contiguous images and in channels_last."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperacc.guard.route import WORK_PER_VALUE, Result, Route, is_contiguous_float32, is_dense_float32, randn
from hyperacc.guard.sites import Fusion
from hyperacc.hardware import native
from hyperacc.ops.layers.norm_act import kernels
from hyperacc.ops.layers.norm_act.activations import IDENTITY
from hyperacc.ops.layers.transpose import image_strides, in_layout

#: Values: the fewest that repay a call, and those of a sample.
_MIN_VALUES, _SAMPLE_VALUES = 1 << 17, 1 << 18

_forward = native.Kernel("ha_group_norm_forward")
_backward = native.Kernel("ha_group_norm_backward")


class Groups(NamedTuple):
    images: int
    channels: int
    pixels: int
    #: The channels in one group.
    group: int
    channels_last: bool


def _describe(x: Tensor, per_channel: tuple[Tensor | None, ...], sizes: list[int]) -> Groups | None:
    images, channels, pixels, groups = sizes
    if (
        not is_dense_float32(x)
        or x.shape[:2] != (images, channels)
        or x.numel() != images * channels * pixels
    ):
        return None
    # With one channel or one pixel, the layouts differ only in strides that torch reads in its own way.
    if min(channels, pixels) < 2 or groups < 1 or channels % groups:
        return None
    channels_last = x.dim() == 4 and x.stride() == image_strides(x.shape, channels_last=True)
    fit = all(t is None or (t.shape == (channels,) and is_contiguous_float32(t)) for t in per_channel)
    is_served = fit and (channels_last or x.is_contiguous())
    return Groups(images, channels, pixels, channels // groups, channels_last) if is_served else None


def _sample_image(problem: Groups, seed: int) -> Tensor:
    if problem.channels_last:
        return randn(problem.images, problem.pixels // 2, 2, problem.channels, seed=seed).permute(0, 3, 1, 2)
    return randn(*problem[:3], seed=seed)


class _Route(Route[Groups]):
    def is_small(self, problem: Groups) -> bool:
        return math.prod(problem[:3]) < _MIN_VALUES

    def representative(self, problem: Groups) -> Groups:
        pixels = 16 if problem.pixels < 64 else 64 if problem.pixels < 256 else 512
        return Groups(_SAMPLE_VALUES // (128 * pixels), 128, pixels, 4, problem.channels_last)

    def work(self, problem: Groups) -> int:
        return 2 * WORK_PER_VALUE * math.prod(problem[:3])

    def usually_wins(self, problem: Groups) -> bool:
        return native.is_tuned() and problem.channels_last


class Forward(_Route):
    operator = "native_group_norm"

    def describe(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, *settings: Any
    ) -> Groups | None:
        *sizes, eps = settings
        return _describe(x, (weight, bias), sizes) if eps > 0 else None

    def run(
        self, problem: Groups, x: Tensor, weight: Tensor | None, bias: Tensor | None, *settings: Any
    ) -> Result | None:
        images, channels, _, groups, eps = settings
        y = torch.empty_like(x)
        if problem.channels_last:
            norm = kernels.Norm(eps, groups)
            if (stats := kernels.statistics(norm, x, weight, bias)) is None:
                return None
            mean, rstd = stats[: 2 * images * groups].view(2, images, groups)
            return kernels.fill(y, norm, IDENTITY, x, stats), mean.clone(), rstd.clone()
        results, done = (y, x.new_empty(images, groups), x.new_empty(images, groups)), native.struct(0)
        weight, bias = (
            x.new_ones(channels) if weight is None else weight,
            x.new_zeros(channels) if bias is None else bias,
        )
        _forward(x, weight, bias, *results, done, *problem[:4], eps)
        return results if done[0] else None  # torch's sums decide between infinity and NaN

    def sample(self, problem: Groups) -> tuple[object, ...]:
        weight, bias = randn(2, problem.channels, seed=1)
        return _sample_image(problem, 0), weight, bias, *problem[:3], problem.channels // problem.group, 1e-5


class Backward(_Route):
    operator = "native_group_norm_backward"

    def describe(
        self, grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, *settings: Any
    ) -> Groups | None:
        *sizes, _ = settings
        has_stats = all(is_contiguous_float32(t) and t.shape == (sizes[0], sizes[3]) for t in (mean, rstd))
        fits = has_stats and is_dense_float32(grad) and grad.shape == x.shape
        return _describe(x, (weight,), sizes) if fits else None

    def run(
        self, problem: Groups, grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, *rest: Any
    ) -> Result | None:
        weight, images, channels, _, groups, needs = rest
        weight = x.new_ones(channels) if weight is None else weight
        if problem.channels_last:
            # Without an activation, nothing depends on the bias or on eps.
            stats = torch.cat([mean.view(-1), rstd.view(-1), weight, weight])
            grad = in_layout(grad, channels_last=True)
            found = kernels.gradients(kernels.Norm(0.0, groups), IDENTITY, needs, grad, x, weight, stats)
            return found and found[:3]
        dx, partial = torch.empty_like(x), x.new_empty((images, 2, channels))
        _backward(grad.contiguous(), x, weight, mean, rstd, dx, partial, *problem[:4])
        return dx if needs[0] else None, *(partial[:, i].sum(0) if needs[i + 1] else None for i in range(2))

    def sample(self, problem: Groups) -> tuple[object, ...]:
        x, weight, _, *sizes, _ = Forward().sample(problem)
        mean, rstd = randn(2, problem.images, problem.channels // problem.group, seed=2)
        return _sample_image(problem, 3), x, mean, rstd.abs() + 0.5, weight, *sizes, [True] * 3


FUSION = Fusion(routes=(Forward(), Backward()), serves=lambda layer: isinstance(layer, torch.nn.GroupNorm))
