"""Binds csrc/perception/scatter.cpp."""

from __future__ import annotations

import torch
from torch import Tensor

from hyperacc.hardware.native import Kernel
from hyperacc.ops.core.types import Grads, Needs, Tensors
from hyperacc.ops.perception.voxel.scatter.reference import MAX

_ERROR = "a point is mapped to a voxel that does not exist"
_forward = Kernel("ha_scatter_forward", _ERROR)
_backward = Kernel("ha_scatter_backward", _ERROR)


def _sizes(feats: Tensor, counts: Tensor, mode: int) -> tuple[int, ...]:
    return *feats.shape, len(counts), mode, torch.get_num_threads()


def forward(outputs: Tensors, feats: Tensor, voxel: Tensor, counts: Tensor, mode: int) -> None:
    _forward(*(t.contiguous() for t in (feats, voxel, counts)), outputs[0], *_sizes(feats, counts, mode))


def backward(
    grad: Tensor, stash: Tensors, needs: Needs, feats: Tensor, voxel: Tensor, counts: Tensor, mode: int
) -> Grads:
    inputs, sizes = [t.contiguous() for t in (feats, voxel, counts)], _sizes(feats, counts, mode)
    result, maxima, grad = feats.new_empty(feats.shape), None, grad.contiguous()
    if mode == MAX:
        maxima = torch.empty_like(grad)
        _forward(*inputs, maxima, *sizes)
        grad = grad.clone()  # the kernel zeroes each gradient once a point has taken it
    _backward(*inputs, maxima, grad, result, *sizes)
    return result, None, None
