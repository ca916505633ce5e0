"""Moves a tensor's values between layouts, while it stays the same object in the same graph."""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from hyperacc.ops.layers.transpose import copy_image


@functools.lru_cache(maxsize=1024)
def _contiguous_strides(shape: torch.Size) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def is_stock(tensor: Tensor) -> bool:
    """Stricter than `is_contiguous`, which overlooks the strides of axes of size 1."""
    return tensor.layout is torch.strided and tensor.stride() == _contiguous_strides(tensor.shape)


def rearrange(tensor: Tensor, layout: torch.memory_format) -> None:
    """For a tensor that has no alias. Its version counter stays, and so do the errors that rest on it."""
    with torch.inference_mode(tensor.is_inference()):
        values = tensor.detach()
        tensor.data = copy_image(torch.empty_like(values, memory_format=layout), values)


@unserializable_hook
def stock_gradient(grad: Tensor | None) -> Tensor | None:
    """A hook for where a gradient leaves channels_last."""
    if grad is None or grad.layout is not torch.strided or is_stock(grad):
        return grad
    return grad.reshape(-1).view(grad.shape)


def stock_weight_gradient(grads: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...] | None:
    """A hook for a convolution's node."""
    if (weight := stock_gradient(grads[1])) is grads[1]:
        return None
    return grads[0], weight, *grads[2:]


def guard_gradient(tensor: Tensor) -> Tensor:
    """An alias through which the tensor's gradient arrives with stock's strides."""
    if tensor.dim() < 2 or not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor
    alias = tensor.view_as(tensor)
    alias.register_hook(stock_gradient)
    return alias
