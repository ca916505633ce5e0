"""Binds the norms of csrc/layers/norm_act.cpp. Images are float32, in channels_last and not empty."""

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperacc.compat.torch import modes
from hyperacc.hardware import native
from hyperacc.hardware.backends import is_plain
from hyperacc.ops.layers.norm_act.activations import IDENTITY, Activation
from hyperacc.ops.layers.transpose import in_layout

_statistics = native.Kernel("ha_norm_statistics")
_forward = native.Kernel("ha_norm_forward")
_backward = native.Kernel("ha_norm_backward")

#: A row of the kernels holds several pixels while it stays within so many values.
_WIDEST_ROW = 512
#: The most rows that are summed in float32, and the tiles that the threads get to share.
_MOST_ROWS, _TILES = 256, 16


class Norm(NamedTuple):
    eps: float
    #: GroupNorm's number of groups. None for BatchNorm.
    groups: int | None = None
    #: BatchNorm with its running statistics.
    is_frozen: bool = False


@functools.lru_cache(maxsize=1024)
def shape_of(size: torch.Size, groups: int | None) -> native.Struct:
    """The kernels' `Shape`. With `groups`, each image is a segment."""
    images, channels, height, width = size
    segments = images if groups else 1
    pixels = images * height * width // segments
    fold = max((n for n in range(1, _WIDEST_ROW // channels + 1) if pixels % n == 0), default=1)
    rows = pixels // fold
    tile_rows = min(_MOST_ROWS, max(16, math.ceil(rows * segments / _TILES)))
    return native.struct(
        segments, rows, fold * channels, channels, channels // (groups or channels), tile_rows
    )


def statistics(
    norm: Norm,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running: tuple[Tensor | None, Tensor | None] = (None, None),
    momentum: float = 0.0,
) -> Tensor | None:
    """The kernels' `stats`. It updates the running statistics. None, and no update, if x is not finite."""
    images, channels = x.shape[:2]
    stats, done = (
        x.new_empty(2 * channels + 2 * (images * norm.groups if norm.groups else channels)),
        native.struct(0),
    )
    settings = -1.0 if norm.is_frozen else momentum, norm.eps, shape_of(x.shape, norm.groups)
    _statistics(x, weight, bias, *running, stats, done, *settings)
    return stats if done[0] else None


def empty_marks(norm: Norm, x: Tensor) -> Tensor:
    """Room for the kernels' `flat`."""
    segments, rows, width, *_ = shape_of(x.shape, norm.groups)
    return x.new_empty(segments * rows * -(-width // native.lanes()), dtype=torch.int16)


def fill(
    y: Tensor,
    norm: Norm,
    activation: Activation,
    x: Tensor,
    stats: Tensor,
    residual: Any = None,
    marks: Any = None,
) -> Tensor:
    """With a residual, the activation is none or a clamp, and a clamp writes to `marks`."""
    _forward(x, residual, stats, y, marks, *activation, shape_of(x.shape, norm.groups))
    return y


def gradients(
    norm: Norm,
    activation: Activation,
    needs: tuple[bool, ...],
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    stats: Tensor,
    marks: Tensor | None = None,
) -> tuple[Tensor | None, ...] | None:
    """Those of x, the weight and the bias that are needed, and a residual's. None unless they are finite."""
    dx = torch.empty_like(x) if needs[0] else None
    dweight = x.new_empty(x.shape[1]) if needs[1] else None
    dbias = x.new_empty(x.shape[1]) if needs[2] else None
    dsum, done = grad if marks is None else torch.empty_like(x), native.struct(0)
    settings = norm.is_frozen, *activation, shape_of(x.shape, norm.groups)
    weight = weight if weight is None else weight.contiguous()
    _backward(grad, x, stats, weight, marks, dsum, dx, dweight, dbias, done, *settings)
    return (dx, dweight, dbias, dsum) if done[0] else None


def slopes(norm: Norm, x: Tensor, stats: Tensor, marks: Tensor) -> Tensor:
    """Ones, with zeros where `fill` has marked that the clamp is flat."""
    ones = in_layout(x.new_ones(x.shape), channels_last=True)
    result, settings = (
        torch.empty_like(ones),
        (native.struct(0), True, *IDENTITY, shape_of(x.shape, norm.groups)),
    )
    _backward(ones, ones, stats, None, marks, result, None, None, None, *settings)
    return result


def reference(norm: Norm, x: Tensor, weight: Tensor | None, bias: Tensor | None, stats: Tensor) -> Tensor:
    """The norm alone in torch's operators. Only running statistics are read from `stats`."""
    if norm.groups:
        return F.group_norm(x.contiguous(), norm.groups, weight, bias, norm.eps)
    if not norm.is_frozen:
        return F.batch_norm(x, None, None, weight, bias, True, 0.0, norm.eps)
    mean, rstd, *_ = stats.view(4, -1, 1, 1)
    y = (x - mean) * (rstd if weight is None else rstd * weight.view(-1, 1, 1))
    return y if bias is None else y + bias.view(-1, 1, 1)


def can_serve_backward(grad: Tensor, *saved: Tensor | None) -> bool:
    """Not for `create_graph=True`, batched gradients or a mode, or after the job has cast a saved tensor."""
    if torch.is_grad_enabled() or modes.is_batched(grad) or modes.foreign_modes():
        return False
    return is_plain([grad]) and all(t is None or (t.dtype is torch.float32 and t.is_cpu) for t in saved)
