"""Binds csrc/layers/transpose.cpp. torch's own copy between an image's two layouts is much slower."""

import torch
from torch import Tensor

from hyperacc.hardware import native

_transpose = native.Kernel("ha_transpose")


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
