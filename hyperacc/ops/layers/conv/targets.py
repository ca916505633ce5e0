"""`conv`: routes for 1-D and 2-D float32 `convolution` and `convolution_backward`."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hyperacc.forward_context import context
from hyperacc.guard.route import WORK_PER_VALUE, Result, Route, bucket, halved_until, randn
from hyperacc.guard.sites import Fusion
from hyperacc.hardware import native
from hyperacc.ops.layers.conv.kernels import (
    Convolution,
    ConvolutionKernel,
    Depthwise,
    Direct,
    Patches,
    Pointwise,
    pixels,
)
from hyperacc.ops.layers.conv.layout_hints import hints, wants_contiguous_weight_gradient
from hyperacc.ops.layers.conv.winograd import Winograd
from hyperacc.ops.layers.transpose import copy_image, image_strides, in_layout

_KERNELS: tuple[type[ConvolutionKernel], ...] = (Winograd, Direct, Pointwise, Depthwise, Patches)
#: With fewer values in both the input and the weight, a call's Python costs more than a route saves.
_MIN_VALUES, _MIN_WEIGHTS = 1 << 14, 1 << 10
#: The most multiplications, and values of images, in a timed sample.
_MAX_MULTIPLIES, _MAX_VALUES = 1 << 29, 1 << 20
#: torch takes about as long to set a call up as for so many multiplications.
_WORK_PER_CALL = 10**7
#: The values of working memory beyond which a batch is taken in parts.
_SCRATCH = 1 << 23


@functools.lru_cache(maxsize=4096)
def kernel_for(problem: Convolution) -> type[ConvolutionKernel] | None:
    fitting = (kernel for kernel in _KERNELS if kernel.fits(problem))
    return next((k for k in fitting if k.overhead * _values_per_image(problem) <= 2 * _SCRATCH), None)


def _values_per_image(problem: Convolution) -> int:
    return problem.inputs * math.prod(problem.size) + problem.outputs * math.prod(problem.output_size)


@functools.lru_cache(maxsize=4096)
def _images_per_part(problem: Convolution, overhead: float, most: int) -> int:
    if not problem.channels_last:
        overhead += 1  # the copies in channels_last
    scratch = overhead * _values_per_image(problem) * problem.batch
    return -(-problem.batch // max(1, math.ceil(scratch / most)))


def _kernel(problem: Convolution, weight: Tensor) -> ConvolutionKernel:
    kind = kernel_for(problem)
    assert kind
    return kind(problem, weight)


def _parts(kernel: ConvolutionKernel, *images: Any) -> Iterable[Sequence[Any]]:
    """The images, of which any may be None, cut along the batch."""
    batch, step = kernel.problem.batch, _images_per_part(kernel.problem, kernel.overhead, _SCRATCH)
    if step == batch:
        return (images,)
    return ([t if t is None else t[i : i + step] for t in images] for i in range(0, batch, step))


def _is_channels_last(tensor: Tensor) -> bool | None:
    """torch's own judgement, which tells the layouts apart even where an axis has size 1. None if unclear."""
    return next(
        (last for last in (False, True) if tensor.stride() == image_strides(tensor.shape, last)), None
    )


def _is_float_image(tensor: Tensor) -> bool:
    is_dense = tensor.is_cpu and tensor.layout is torch.strided
    return is_dense and tensor.dtype == torch.float32 and tensor.dim() in (3, 4) and tensor.numel() > 0


def _describe(
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    needs: Sequence[bool] = (),
) -> Convolution | None:
    if transposed or set(dilation) != {1} or any(output_padding):
        return None
    if not (_is_float_image(x) and _is_float_image(weight)):
        return None
    axes = x.dim() - 2
    if {weight.dim() - 2, len(stride), len(padding)} != {axes} or min(stride) < 1 or min(padding) < 0:
        return None
    (batch, inputs, *size), (outputs, per_group, *kernel) = x.shape, weight.shape
    if axes == 2:
        layouts = [_is_channels_last(x), _is_channels_last(weight)]
    else:  # torch makes the input contiguous, and so its results too unless the weight is not
        layouts = [False if weight.stride() == (per_group * kernel[0], kernel[0], 1) else None]
    if inputs != per_group * groups or outputs % groups or None in layouts:
        return None
    shapes = (1, *size)[-2:], (1, *kernel)[-2:], (1, *stride)[-2:], (0, *padding)[-2:]
    problem = Convolution(batch, inputs, outputs, *shapes, groups, any(layouts), axes == 1, *needs)
    return problem if min(problem.output_size) > 0 and kernel_for(problem) else None


def _sample_image(problem: Convolution, channels: int, size: Sequence[int], seed: int) -> Tensor:
    if problem.channels_last:
        return randn(problem.batch, *size, channels, seed=seed).permute(0, 3, 1, 2)
    return randn(problem.batch, channels, *size[problem.is_1d :], seed=seed)


def _empty_image(like: Tensor, channels: int, size: Sequence[int], channels_last: bool) -> Tensor:
    shape = like.shape[0], channels, *size
    return like.new_empty_strided(shape, image_strides(shape, channels_last))


def _may_follow_hint(problem: Convolution) -> bool:
    layouts_differ = problem.outputs > 1 and problem.output_size != (1, 1)
    return layouts_differ and not (problem.channels_last or context.in_probe)


def _settings(problem: Convolution) -> tuple[object, ...]:
    stride, padding = problem.stride[problem.is_1d :], problem.padding[problem.is_1d :]
    return stride, padding, (1,) * len(stride), False, (0,) * len(stride), problem.groups


def _multiplies(problem: Convolution) -> int:
    return problem.batch * math.prod(problem.output_size) * math.prod(problem.weight_shape)


def _sample_widths(problem: Convolution) -> tuple[int, int, int]:
    """The inputs, outputs and groups that stand for those of all layers of about this width."""
    inputs, outputs, groups = problem.inputs, problem.outputs, problem.groups
    if groups == inputs > 1:
        return 96, 96, 96
    if groups > 1:
        return 64, 64, 2
    if 16 <= min(inputs, outputs) < 32 and not problem.is_pointwise:
        return 16, 16, 1
    width = 32 if inputs * outputs < 64**2 else 128
    return inputs if inputs < 16 else width, outputs if outputs < 16 else width, 1


class _Route(Route[Convolution]):
    def max_time_ratio(self, problem: Convolution) -> float:
        """A sample flatters whoever reorders its tensors, since the copies then stay in the cache."""
        is_grouped = 1 < problem.groups < problem.inputs
        return 0.95 if is_grouped or (problem.is_pointwise and not problem.channels_last) else 1.1

    def work(self, problem: Convolution) -> int:
        return (
            _multiplies(problem)
            + WORK_PER_VALUE * problem.batch * _values_per_image(problem)
            + _WORK_PER_CALL
        )

    def is_small(self, problem: Convolution) -> bool:
        image = problem.batch * problem.inputs * math.prod(problem.size)
        return image < _MIN_VALUES and math.prod(problem.weight_shape) < _MIN_WEIGHTS

    def representative(self, problem: Convolution) -> Convolution:
        """Layers of about the same width share a verdict, since a network has dozens of sizes."""
        inputs, outputs, groups = _sample_widths(problem)
        narrow = problem._replace(
            inputs=inputs, outputs=outputs, groups=groups, needs_dbias=problem.needs_dweight
        )

        def sized(batch: int, side: int) -> Convolution:
            size = (1, side * side) if problem.size[0] == 1 else (side, side)
            return narrow._replace(batch=batch, size=tuple(map(max, size, problem.kernel)))

        def is_enough(batch: int, side: int) -> bool:
            tried = sized(batch, side)
            return _multiplies(tried) <= _MAX_MULTIPLIES and batch * _values_per_image(tried) <= _MAX_VALUES

        # The batch shrinks first, because the size of an image decides how much of it is border.
        area = math.prod(problem.size)
        batch, side = bucket(problem.batch), 1 if area == 1 else 6 if area < 100 else 16
        if area >= 4096 and inputs < 16 and not problem.is_1d:
            # A network's first layer, which `channels_last` spares the transposition of its large output.
            side, narrow = 64, narrow._replace(channels_last=True)
        while batch > 2 and not is_enough(batch, side):
            batch = (batch + 1) // 2
        return sized(*halved_until([batch, side], is_enough))

    def usually_wins(self, problem: Convolution) -> bool:
        return native.is_tuned() and (problem.channels_last or kernel_for(problem) is Winograd)


class Forward(_Route):
    operator = "convolution"

    def describe(self, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Convolution | None:
        if bias is not None and not (bias.is_cpu and (bias.shape, bias.dtype) == (weight.shape[:1], x.dtype)):
            return None
        return _describe(x, weight, *settings)

    def run(self, problem: Convolution, x: Tensor, weight: Tensor, bias: Tensor | None, *_: object) -> Tensor:
        channels_last = problem.channels_last
        if problem.is_1d:
            x, weight = x.unsqueeze(2), weight.unsqueeze(2)
        elif hints.wants_channels_last and _may_follow_hint(problem):
            channels_last, hints.wants_channels_last = True, False
        kernel, bias = _kernel(problem, weight), bias if bias is None else bias.contiguous()
        y = _empty_image(x, problem.outputs, problem.output_size, channels_last)
        for inputs, output in _parts(kernel, x, y):
            target = kernel.as_output("y", output)
            kernel.forward(kernel.as_input("x", inputs), bias, target)
            if target is not output:
                copy_image(output, target)
        return y.squeeze(2) if problem.is_1d else y

    def sample(self, problem: Convolution) -> tuple[object, ...]:
        x = _sample_image(problem, problem.inputs, problem.size, 0)
        weight = randn(*problem.weight_shape, seed=1)
        bias = randn(problem.outputs, seed=3)
        return x, weight.squeeze(2) if problem.is_1d else weight, bias, *_settings(problem)


class Backward(_Route):
    operator = "convolution_backward"

    def describe(self, grad: Tensor, x: Tensor, weight: Tensor, _: Any, *settings: Any) -> Convolution | None:
        problem = _describe(x, weight, *settings) if _is_float_image(grad) else None
        if problem is None:
            return None
        shape = problem.batch, problem.outputs, *problem.output_size[problem.is_1d :]
        return problem if grad.shape == shape else None

    def run(self, problem: Convolution, grad: Tensor, x: Tensor, weight: Tensor, *_: object) -> Result:
        if problem.is_1d:
            grad, x, weight = grad.unsqueeze(2), x.unsqueeze(2), weight.unsqueeze(2)
        kernel = _kernel(problem, weight)
        dx = (
            _empty_image(x, problem.inputs, problem.size, problem.channels_last) if problem.needs_dx else None
        )
        dweight = dbias = None
        for grads, inputs, output in _parts(kernel, grad, x, dx):
            grads, inputs = kernel.as_input("grad", grads), kernel.as_input("x", inputs)
            target = None if output is None else kernel.as_output("dx", output)
            dweight = _added(dweight, kernel.backward(grads, inputs, target))
            dbias = _added(dbias, pixels(grads).sum(0) if problem.needs_dbias else None)
            if output is not None and target is not None and target is not output:
                copy_image(output, target)
        if dweight is not None:
            dweight = in_layout(dweight, problem.channels_last and not wants_contiguous_weight_gradient())
        if problem.is_1d:
            dx, dweight = (t if t is None else t.squeeze(2) for t in (dx, dweight))
        return dx, dweight, dbias

    def sample(self, problem: Convolution) -> tuple[object, ...]:
        grad = _sample_image(problem, problem.outputs, problem.output_size, 2)
        x, weight, *_ = Forward().sample(problem)
        needs = [problem.needs_dx, problem.needs_dweight, problem.needs_dbias]
        return grad, x, weight, [problem.outputs], *_settings(problem), needs


def _added(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    return part if total is None or part is None else total.add_(part)


FUSION = Fusion(routes=(Forward(), Backward()), serves=lambda layer: isinstance(layer, nn.Conv1d | nn.Conv2d))
