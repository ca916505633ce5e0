"""Binds csrc/layers/transpose.cpp. torch's own copy between an image's two layouts is much slower."""

import functools

import torch
from torch import Tensor

from hyperacc.hardware import native

_transpose = native.Kernel("ha_transpose")


def transposed(values: Tensor, rows: int) -> Tensor:
    """Takes contiguous float32 values on the CPU as a matrix with so many rows, and gives its transpose."""
    columns = values.numel() // rows
    _transpose(values, result := values.new_empty((columns, rows)), 1, rows, columns)
    return result


def copy_image(target: Tensor, source: Tensor) -> Tensor:
    """`target.copy_(source)` for tensors of one shape, dtype and device that need no gradient."""
    is_plain = type(source) is type(target) is Tensor and source.is_cpu and source.dtype == torch.float32
    if is_plain and source.dim() == 4 and native.is_tuned():
        batch, channels, height, width = source.shape
        if source.is_contiguous() and target.is_contiguous(memory_format=torch.channels_last):
            _transpose(source, target, batch, channels, height * width)
            return target
        if target.is_contiguous() and source.is_contiguous(memory_format=torch.channels_last):
            _transpose(source, target, batch, height * width, channels)
            return target
    return target.copy_(source)


@functools.lru_cache(maxsize=4096)
def image_strides(shape: tuple[int, ...], channels_last: bool) -> tuple[int, ...]:
    """Those of a new tensor. They tell the two layouts apart even where an axis has size 1."""
    _, channels, height, width = shape
    image = channels * height * width
    return (image, 1, width * channels, channels) if channels_last else (image, height * width, width, 1)


def in_layout(image: Tensor, channels_last: bool) -> Tensor:
    """The image with exactly those strides, copied only if it must be. It must need no gradient."""
    strides = image_strides(image.shape, channels_last)
    if image.stride() == strides:
        return image
    if image.is_contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format):
        return image.as_strided(image.shape, strides)
    return copy_image(image.new_empty_strided(image.shape, strides), image)
