"""Convolution kernels for float32 images in channels_last: csrc/layers/conv*.cpp and depthwise.cpp."""

import functools
import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from hyperacc.hardware import native
from hyperacc.ops.layers.matmul.gemm import split_count
from hyperacc.ops.layers.transpose import copy_image, in_layout, transposed

_direct_forward = native.Kernel("ha_convolution_forward")
_direct_input_grad = native.Kernel("ha_convolution_input_grad")
_direct_weight_grad = native.Kernel("ha_convolution_weight_grad")
_patches_forward = native.Kernel("ha_patches_forward")
_patches_weight_grad = native.Kernel("ha_patches_weight_grad")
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
    #: The call's tensors have no axis for the height, which is 1.
    is_1d: bool = False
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
    """Serves one call, a part of the batch at a time. Images are in channels_last, weights in any layout."""

    #: Its working memory, in multiples of its input and output.
    overhead = 0.0

    def __init__(self, problem: Convolution, weight: Tensor) -> None:
        self.problem, self.weight = problem, weight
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
    def forward(self, x: Tensor, bias: Tensor | None, y: Tensor) -> None: ...

    @abstractmethod
    def backward(self, grad: Tensor, x: Tensor, dx: Tensor | None) -> Tensor | None:
        """Fills `dx`, and returns the weight's gradient if it is needed, in any layout."""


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

    def forward(self, x: Tensor, bias: Tensor | None, y: Tensor) -> None:
        torch.mm(pixels(self._strided(x)), self.weight.flatten(1).t(), out=pixels(y))
        if bias is not None:
            pixels(y).add_(bias)

    def backward(self, grad: Tensor, x: Tensor, dx: Tensor | None) -> Tensor | None:
        problem, weight = self.problem, self.weight.flatten(1)
        if dx is not None and problem.stride == (1, 1):
            torch.mm(pixels(grad), weight, out=pixels(dx))
        elif dx is not None:
            sampled = x.new_empty((len(x), *problem.output_size, problem.inputs))
            torch.mm(pixels(grad), weight, out=sampled.flatten(0, 2))
            self._strided(dx.zero_()).copy_(sampled.permute(0, 3, 1, 2))
        if not problem.needs_dweight:
            return None
        return torch.mm(pixels(grad).t(), pixels(self._strided(x))).view(problem.weight_shape)


@functools.lru_cache(maxsize=4096)
def _geometry(problem: Convolution, images: int, threads: int) -> native.Struct:
    """`Geometry` in csrc/layers/conv.h."""
    sizes = problem.inputs, *problem.size, problem.outputs, *problem.output_size
    return native.struct(images, *sizes, *problem.window, problem.groups, threads)


class Direct(ConvolutionKernel):
    """One GEMM for each kernel position, over the pixels that it connects."""

    _forward, _weight_grad = _direct_forward, _direct_weight_grad

    @staticmethod
    def fits(problem: Convolution) -> bool:
        if problem.is_pointwise:
            return native.is_tuned()
        # With fewer channels in a group, each position's sum is too short to keep up with oneDNN.
        return native.available() and min(problem.inputs, problem.outputs) >= 32 * problem.groups

    def _filters(self) -> Tensor:
        if not self.weight.is_contiguous(memory_format=torch.channels_last):
            self.weight = in_layout(self.weight, channels_last=True)
        return self.weight

    def forward(self, x: Tensor, bias: Tensor | None, y: Tensor) -> None:
        self._forward(
            x, self._filters(), bias, y, _geometry(self.problem, x.shape[0], torch.get_num_threads())
        )

    def backward(self, grad: Tensor, x: Tensor, dx: Tensor | None) -> Tensor | None:
        problem = self.problem
        geometry = _geometry(problem, x.shape[0], torch.get_num_threads())
        if dx is not None:
            _direct_input_grad(grad, self._filters(), dx, geometry)
        if not problem.needs_dweight:
            return None
        splits = split_count(grad.numel() // problem.outputs, self.weight.numel())
        # A 1x1 kernel is the same in both layouts, and is mostly wanted with contiguous strides.
        outputs, inputs, height, width = shape = problem.weight_shape
        is_single = height * width == 1
        shape = shape if is_single else (outputs, height, width, inputs)
        partial = x.new_empty((splits, *shape) if splits > 1 else shape)
        self._weight_grad(grad, x, partial, splits, geometry)
        dweight = partial.sum(0) if splits > 1 else partial
        return dweight if is_single else dweight.permute(0, 3, 1, 2)


class Patches(Direct):
    """One GEMM over copies of the windows, for an input with few channels that needs no gradient."""

    #: The most values in a window. It is what `fits` in csrc/layers/conv_patches.cpp allows on any CPU.
    MAX_WINDOW = 256
    _forward, _weight_grad = _patches_forward, _patches_weight_grad

    @staticmethod
    def fits(problem: Convolution) -> bool:
        is_narrow = problem.inputs < 16 <= problem.outputs and problem.groups == 1 and not problem.needs_dx
        return is_narrow and math.prod(problem.weight_shape[1:]) <= Patches.MAX_WINDOW and native.is_tuned()


class Depthwise(ConvolutionKernel):
    MAX_POSITIONS = 121

    @staticmethod
    def fits(problem: Convolution) -> bool:
        is_depthwise = 1 < problem.groups == problem.inputs == problem.outputs
        return is_depthwise and math.prod(problem.kernel) <= Depthwise.MAX_POSITIONS and native.available()

    def _geometry(self, x: Tensor) -> native.Struct:
        return native.struct(*x.shape, *self.problem.output_size, *self.problem.window)

    def _filters(self) -> Tensor:
        """[kernel positions, channels]"""
        return transposed(self.weight.contiguous(), self.problem.outputs)

    def forward(self, x: Tensor, bias: Tensor | None, y: Tensor) -> None:
        _depthwise_forward(x, self._filters(), bias, y, self._geometry(x))

    def backward(self, grad: Tensor, x: Tensor, dx: Tensor | None) -> Tensor | None:
        problem, geometry = self.problem, self._geometry(x)
        if dx is not None:
            _depthwise_input_grad(grad, self._filters(), dx, geometry)
        if not problem.needs_dweight:
            return None
        positions = math.prod(problem.kernel)
        blocks = max(1, min(32, grad.numel() // (128 * problem.outputs)))
        partial = x.new_empty((blocks, positions, problem.outputs))
        _depthwise_weight_grad(grad, x, partial, blocks, geometry)
        return transposed(partial.sum(0), positions).view(problem.weight_shape)
