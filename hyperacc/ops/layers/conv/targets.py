"""`conv`: routes for 2-D float32 `convolution` and `convolution_backward`."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperacc.guard.route import Route, bucket, halved_until, values
from hyperacc.guard.sites import Fusion
from hyperacc.hardware import native
from hyperacc.ops.layers.conv.depthwise import Depthwise
from hyperacc.ops.layers.conv.direct import Direct, Pointwise
from hyperacc.ops.layers.conv.kernel import Convolution, ConvolutionKernel, empty_image, pixels
from hyperacc.ops.layers.conv.winograd import Winograd
from hyperacc.ops.layers.transpose import copy_image

_LAST = torch.channels_last
_KERNELS: tuple[type[ConvolutionKernel], ...] = (Winograd, Direct, Pointwise, Depthwise)
#: With fewer values in both the input and the weight, a call's Python costs more than a route saves.
_SMALLEST = 1 << 14
#: The most multiplications, and values of images, in a timed sample.
_MOST_PRODUCTS, _MOST_VALUES = 1 << 29, 1 << 20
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
    scratch = (overhead + (not problem.channels_last)) * _values_per_image(problem) * problem.batch
    return -(-problem.batch // max(1, math.ceil(scratch / most)))


def _kernel(problem: Convolution) -> ConvolutionKernel:
    kind = kernel_for(problem)
    assert kind
    return kind(problem)


def _parts(kernel: ConvolutionKernel, *images: Any) -> Iterable[Sequence[Any]]:
    """The images, of which any may be None, cut along the batch."""
    batch, step = kernel.problem.batch, _images_per_part(kernel.problem, kernel.overhead, _SCRATCH)
    if step == batch:
        return (images,)
    return ([t if t is None else t[i : i + step] for t in images] for i in range(0, batch, step))


def _is_channels_last(tensor: Tensor) -> bool | None:
    """torch's own judgement, which tells the layouts apart even where an axis has size 1. None if unclear."""
    _, channels, height, width = tensor.shape
    image = channels * height * width
    if tensor.stride() == (image, height * width, width, 1):
        return False
    return True if tensor.stride() == (image, 1, width * channels, channels) else None


def _is_float_image(tensor: Tensor) -> bool:
    is_dense = tensor.is_cpu and tensor.layout is torch.strided
    return is_dense and tensor.dtype == torch.float32 and tensor.dim() == 4 and tensor.numel() > 0


def _convolution(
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
    if (
        transposed
        or set(dilation) != {1}
        or any(output_padding)
        or not (_is_float_image(x) and _is_float_image(weight))
    ):
        return None
    if len(stride) != 2 or len(padding) != 2 or min(stride) < 1 or min(padding) < 0:
        return None
    (batch, inputs, *size), (outputs, each, *kernel) = x.shape, weight.shape
    layouts = _is_channels_last(x), _is_channels_last(weight)
    if inputs != each * groups or None in layouts:
        return None
    shapes = tuple(size), tuple(kernel), tuple(stride), tuple(padding)
    problem = Convolution(batch, inputs, outputs, *shapes, groups, any(layouts), tuple(needs))
    return problem if min(problem.output_size) > 0 and kernel_for(problem) else None


def _image(problem: Convolution, channels: int, size: Sequence[int], salt: int) -> Tensor:
    if problem.channels_last:
        return values(problem.batch, *size, channels, salt=salt).permute(0, 3, 1, 2)
    return values(problem.batch, channels, *size, salt=salt)


def _settings(problem: Convolution) -> tuple[Any, ...]:
    return problem.stride, problem.padding, (1, 1), False, (0, 0), problem.groups


class _Route(Route[Convolution]):
    def is_small(self, problem: Convolution) -> bool:
        image = problem.batch * problem.inputs * math.prod(problem.size)
        return max(image, math.prod(problem.weight_shape)) < _SMALLEST

    def representative(self, problem: Convolution) -> Convolution:
        side = bucket(max(math.isqrt(math.prod(problem.size)), *problem.kernel))
        inputs, outputs = (min(channels, 512) for channels in (problem.inputs, problem.outputs))
        narrow = problem._replace(inputs=inputs, outputs=outputs, groups=min(problem.groups, inputs))

        def sized(batch: int, side: int) -> Convolution:
            return narrow._replace(batch=batch, size=tuple(max(side, taps) for taps in problem.kernel))

        def is_enough(batch: int, side: int) -> bool:
            tried = sized(batch, side)
            products = batch * math.prod(tried.output_size) * math.prod(tried.weight_shape)
            return products <= _MOST_PRODUCTS and batch * _values_per_image(tried) <= _MOST_VALUES

        # The batch shrinks first, because the size of an image decides how much of it is border.
        batch = bucket(problem.batch)
        while batch > 2 and not is_enough(batch, side):
            batch = (batch + 1) // 2
        return sized(*halved_until([batch, side], is_enough))

    def usually_wins(self, problem: Convolution) -> bool:
        return native.is_tuned() and (problem.channels_last or kernel_for(problem) is Winograd)


class Forward(_Route):
    operator = "convolution"

    def describe(self, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Convolution | None:
        fits = bias is None or (
            bias.shape == weight.shape[:1] and bias.dtype == torch.float32 and bias.is_cpu
        )
        return _convolution(x, weight, *settings) if fits else None

    def run(self, problem: Convolution, x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
        kernel = _kernel(problem)
        y = empty_image(
            problem.batch, problem.outputs, *problem.output_size, channels_last=problem.channels_last
        )
        weight = weight.contiguous()
        for inputs, output in _parts(kernel, x, y):
            target = kernel.workspace.beside("y", output)
            kernel.forward(kernel.workspace.channels_last("x", inputs), weight, target)
            if target is not output:
                copy_image(output, target)
        return y if bias is None else y.add_(bias.view(-1, 1, 1))

    def sample(self, problem: Convolution) -> tuple[Any, ...]:
        x = _image(problem, problem.inputs, problem.size, 0)
        return x, values(*problem.weight_shape, salt=1), None, *_settings(problem)


class Backward(_Route):
    operator = "convolution_backward"

    def describe(self, grad: Tensor, x: Tensor, weight: Tensor, _: Any, *settings: Any) -> Convolution | None:
        problem = _convolution(x, weight, *settings) if _is_float_image(grad) else None
        fits = problem is not None and grad.shape == (problem.batch, problem.outputs, *problem.output_size)
        return problem if fits else None

    def run(self, problem: Convolution, grad: Tensor, x: Tensor, weight: Tensor, *_: Any) -> Any:
        kernel = _kernel(problem)
        workspace = kernel.workspace
        dx = empty_image(*x.shape, channels_last=problem.channels_last) if problem.needs[0] else None
        dweight = dbias = None
        filters = weight.contiguous()
        for grads, inputs, output in _parts(kernel, grad, x, dx):
            grads, inputs = workspace.channels_last("grad", grads), workspace.channels_last("x", inputs)
            target = None if output is None else workspace.beside("dx", output)
            dweight = _added(dweight, kernel.backward(grads, inputs, filters, target))
            dbias = _added(dbias, pixels(grads).sum(0) if problem.needs[2] else None)
            if output is not None and target is not None and target is not output:
                copy_image(output, target)
        if dweight is not None and filters is not weight:
            dweight = dweight.contiguous(memory_format=_LAST)
        return dx, dweight, dbias

    def sample(self, problem: Convolution) -> tuple[Any, ...]:
        grad = _image(problem, problem.outputs, problem.output_size, 2)
        x, weight, *_ = Forward().sample(problem)
        return grad, x, weight, [problem.outputs], *_settings(problem), list(problem.needs)


def _added(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    return part if total is None or part is None else total.add_(part)


FUSION = Fusion(routes=(Forward(), Backward()))
