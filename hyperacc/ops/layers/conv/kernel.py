"""What the convolution kernels share. They take float32 images in channels_last."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from hyperacc.ops.layers.transpose import copy_image


@functools.lru_cache(maxsize=4096)
def _output_size(*settings: tuple[int, ...]) -> tuple[int, ...]:
    axes = zip(*settings, strict=True)
    return tuple((size + 2 * pad - kernel) // stride + 1 for size, kernel, stride, pad in axes)


class Convolution(NamedTuple):
    batch: int
    inputs: int
    outputs: int
    #: Of the input, like the next three in height and width.
    size: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    groups: int
    #: Whether torch would give its results in channels_last.
    channels_last: bool
    #: Backward: whether the input, the weight and the bias need a gradient.
    needs: tuple[bool, ...] = ()

    @property
    def output_size(self) -> tuple[int, ...]:
        return _output_size(self.size, self.kernel, self.stride, self.padding)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.outputs, self.inputs // self.groups, *self.kernel

    @property
    def is_pointwise(self) -> bool:
        return self.groups == 1 and self.kernel == (1, 1) and self.padding == (0, 0)


class Workspace:
    """The temporaries of one call. The parts of a batch share them, as fresh ones would fragment the heap."""

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}

    def values(self, name: str, count: int) -> Tensor:
        """The first request for a name must be the largest."""
        if name not in self._buffers:
            self._buffers[name] = torch.empty(count, dtype=torch.float32, device="cpu")
        return self._buffers[name][:count]

    def beside(self, name: str, image: Tensor) -> Tensor:
        """The image itself if it is channels_last, or else an empty one that is."""
        if image.is_contiguous(memory_format=torch.channels_last):
            return image
        batch, channels, height, width = image.shape
        return self.values(name, image.numel()).view(batch, height, width, channels).permute(0, 3, 1, 2)

    def channels_last(self, name: str, image: Tensor) -> Tensor:
        copy = self.beside(name, image)
        return image if copy is image else copy_image(copy, image)


class ConvolutionKernel(ABC):
    """Serves one call, a part of the batch at a time. Images are in channels_last, and weights contiguous."""

    #: Its working memory, in multiples of its input and output.
    overhead = 0.0

    def __init__(self, problem: Convolution) -> None:
        self.problem = problem
        self.workspace = Workspace()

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


def empty_image(*shape: int, channels_last: bool = True) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=torch.float32, device="cpu", memory_format=layout)
