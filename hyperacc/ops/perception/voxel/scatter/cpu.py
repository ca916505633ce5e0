"""Binds csrc/perception/scatter.cpp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hyperacc.hardware.native import Kernel
from hyperacc.ops.perception.voxel.scatter.reference import MAX

_ERROR = "a point is mapped to a voxel that does not exist"
_forward = Kernel("ha_scatter_forward", "ppppiiiii", _ERROR)
_backward = Kernel("ha_scatter_backward", "ppppppiiiii", _ERROR)


def _arguments(feats: Tensor, voxel: Tensor, counts: Tensor, mode: int) -> tuple[list[Tensor], list[int]]:
    sizes = [*feats.shape, len(counts), mode, torch.get_num_threads()]
    return [t.contiguous() for t in (feats, voxel, counts)], sizes


def forward(outputs: Sequence[Tensor], *arguments: Any) -> None:
    inputs, sizes = _arguments(*arguments)
    _forward(*inputs, outputs[0], *sizes)


def backward(
    grad: Tensor, stash: Any, needs: Any, feats: Tensor, voxel: Tensor, counts: Tensor, mode: int
) -> Any:
    inputs, sizes = _arguments(feats, voxel, counts, mode)
    result, top, grad = feats.new_empty(feats.shape), None, grad.contiguous()
    if mode == MAX:
        _forward(*inputs, top := torch.empty_like(grad), *sizes)
        grad = grad.clone()  # the kernel clears what it has handed out
    _backward(*inputs, top, grad, result, *sizes)
    return result, None, None
