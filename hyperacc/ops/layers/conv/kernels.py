"""Convolution kernels for float32 images in channels_last: csrc/layers/conv.cpp and depthwise.cpp."""

import functools
import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from hyperacc.hardware import native
from hyperacc.ops.layers.matmul.gemm import split_count
from hyperacc.ops.layers.transpose import copy_image

_direct_forward = native.Kernel("ha_convolution_forward")
_direct_input_grad = native.Kernel("ha_convolution_input_grad")
_direct_weight_grad = native.Kernel("ha_convolution_weight_grad")
_sum_splits = native.Kernel("ha_convolution_sum_splits")
_depthwise_forward = native.Kernel("ha_depthwise_forward")
_depthwise_input_grad = native.Kernel("ha_depthwise_input_grad")
_depthwise_weight_grad = native.Kernel("ha_depthwise_weight_grad")


@functools.lru_cache(maxsize=4096)
def _output_size(*settings: tuple[int, ...]) -> tuple[int, ...]:
    axes = zip(*settings, strict=True)
    return tuple((size + 2 * pad - kernel) // stride + 1 for size, kernel, stride, pad in axes)


class Convolution(NamedTuple):
    batch: int
    inputs: int
    outputs: int
    #: The input's size. This and the next three are (height, width).
    size: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    groups: int
    #: Whether torch would give its results in channels_last.
    channels_last: bool
    needs_dx: bool = False
    needs_dweight: bool = False
    needs_dbias: bool = False

    @property
    def output_size(self) -> tuple[int, ...]:
        return _output_size(self.size, self.kernel, self.stride, self.padding)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.outputs, self.inputs // self.groups, *self.kernel

    @property
    def window(self) -> tuple[int, ...]:
        return *self.kernel, *self.stride, *self.padding

    @property
    def is_pointwise(self) -> bool:
        return self.groups == 1 and self.kernel == (1, 1) and self.padding == (0, 0)


class ConvolutionKernel(ABC):
    """Serves one call, a part of the batch at a time. Images are in channels_last, and weights contiguous."""

    #: Its working memory, in multiples of its input and output.
    overhead = 0.0

    def __init__(self, problem: Convolution) -> None:
        self.problem = problem
        #: The parts of a batch share their temporaries, as fresh ones would fragment the heap.
        self._buffers: dict[str, Tensor] = {}

    def buffer(self, name: str, count: int) -> Tensor:
        """The first request for a name must be the largest."""
        if name not in self._buffers:
            self._buffers[name] = torch.empty(count, dtype=torch.float32, device="cpu")
        return self._buffers[name][:count]

    def as_output(self, name: str, image: Tensor) -> Tensor:
        """The image itself if it is channels_last, or else an empty one that is."""
        if image.is_contiguous(memory_format=torch.channels_last):
            return image
        batch, channels, height, width = image.shape
        return self.buffer(name, image.numel()).view(batch, height, width, channels).permute(0, 3, 1, 2)

    def as_input(self, name: str, image: Tensor) -> Tensor:
        """The image itself if it is channels_last, or else a copy that is."""
        copy = self.as_output(name, image)
        return image if copy is image else copy_image(copy, image)

    @staticmethod
    @abstractmethod
    def fits(problem: Convolution) -> bool: ...

    @abstractmethod
    def forward(self, x: Tensor, weight: Tensor, y: Tensor) -> None: ...

    @abstractmethod
    def backward(self, grad: Tensor, x: Tensor, weight: Tensor, dx: Tensor | None) -> Tensor | None:
        """Fills `dx`, and returns the weight's gradient if it is needed."""


def pixels(image: Tensor) -> Tensor:
    """[N, C, H, W] as [N·H·W, C]: a view, if the image is channels_last."""
    return image.permute(0, 2, 3, 1).reshape(-1, image.shape[1])


class Pointwise(ConvolutionKernel):
    """A 1x1 convolution as torch's GEMM over the pixels, where ours is not tuned."""

    @staticmethod
    def fits(problem: Convolution) -> bool:
        return problem.is_pointwise and not native.is_tuned()

    def _strided(self, image: Tensor) -> Tensor:
        return image[:, :, :: self.problem.stride[0], :: self.problem.stride[1]]

    def forward(self, x: Tensor, weight: Tensor, y: Tensor) -> None:
        torch.mm(pixels(self._strided(x)), weight.flatten(1).t(), out=pixels(y))

    def backward(self, grad: Tensor, x: Tensor, weight: Tensor, dx: Tensor | None) -> Tensor | None:
        problem = self.problem
        if dx is not None and problem.stride == (1, 1):
            torch.mm(pixels(grad), weight.flatten(1), out=pixels(dx))
        elif dx is not None:
            sampled = x.new_empty((len(x), *problem.output_size, problem.inputs))
            torch.mm(pixels(grad), weight.flatten(1), out=sampled.flatten(0, 2))
            self._strided(dx.zero_()).copy_(sampled.permute(0, 3, 1, 2))
        if not problem.needs_dweight:
            return None
        dweight = torch.empty_like(weight)
        torch.mm(pixels(grad).t(), pixels(self._strided(x)), out=dweight.flatten(1))
        return dweight


class Direct(ConvolutionKernel):
    """One GEMM for each kernel position, over the pixels that it connects."""

    @staticmethod
    def fits(problem: Convolution) -> bool:
        if problem.is_pointwise:
            return native.is_tuned()
        return native.available() and problem.groups == 1 and min(problem.inputs, problem.outputs) >= 16

    def _geometry(self, x: Tensor, y: Tensor) -> native.Struct:
        return native.struct(*x.shape, *y.shape[1:], *self.problem.window, torch.get_num_threads())

    def forward(self, x: Tensor, weight: Tensor, y: Tensor) -> None:
        _direct_forward(x, weight, y, self._geometry(x, y))

    def backward(self, grad: Tensor, x: Tensor, weight: Tensor, dx: Tensor | None) -> Tensor | None:
        problem, geometry = self.problem, self._geometry(x, grad)
        if dx is not None:
            _direct_input_grad(grad, weight, dx, geometry)
        if not problem.needs_dweight:
            return None
        splits = split_count(grad.numel() // problem.outputs, weight.numel())
        dweight = partial = x.new_empty(weight.shape)
        if splits > 1 or problem.kernel != (1, 1):
            partial = x.new_empty((splits, weight.numel()))
        _direct_weight_grad(grad, x, partial, splits, geometry)
        if partial is not dweight:
            _sum_splits(partial, dweight, splits, geometry)
        return dweight


class Depthwise(ConvolutionKernel):
    MAX_POSITIONS = 121

    @staticmethod
    def fits(problem: Convolution) -> bool:
        is_depthwise = 1 < problem.groups == problem.inputs == problem.outputs
        return is_depthwise and math.prod(problem.kernel) <= Depthwise.MAX_POSITIONS and native.available()

    def _geometry(self, x: Tensor, y: Tensor) -> native.Struct:
        return native.struct(*x.shape, *y.shape[2:], *self.problem.window)

    def forward(self, x: Tensor, weight: Tensor, y: Tensor) -> None:
        _depthwise_forward(x, weight.flatten(1).t().contiguous(), y, self._geometry(x, y))

    def backward(self, grad: Tensor, x: Tensor, weight: Tensor, dx: Tensor | None) -> Tensor | None:
        problem, geometry = self.problem, self._geometry(x, grad)
        if dx is not None:
            _depthwise_input_grad(grad, weight.flatten(1).t().contiguous(), dx, geometry)
        if not problem.needs_dweight:
            return None
        blocks = max(1, min(64, grad.numel() // (64 * problem.outputs)))
        partial = x.new_zeros((blocks, math.prod(problem.kernel), problem.outputs))
        _depthwise_weight_grad(grad, x, partial, blocks, geometry)
        return partial.sum(0).t().contiguous().view(weight.shape)
