"""Binds csrc/layers/batchnorm.cpp."""

import functools

import torch
from torch import Tensor

from hyperacc.hardware.native import Kernel, Struct, struct
from hyperacc.ops.layers.syncbn.reference import Steps, extents

_moments = Kernel("ha_batch_norm_moments")
_normalize = Kernel("ha_batch_norm_normalize")
_sums = Kernel("ha_batch_norm_sums")
_input_grad = Kernel("ha_batch_norm_input_grad")

#: The most values that are summed in float32: rows of one channel each, or neighbours in a plane.
_ROWS, _PLANE = 256, 2048


@functools.lru_cache(256)
def tiling(outer: int, channels: int, inner: int) -> tuple[Struct, int]:
    """The kernels' `Shape`, and its number of tiles."""
    tile_inner = min(inner, _PLANE)
    tile_outer = min(_ROWS, max(16, outer // 16) if inner == 1 else _PLANE // tile_inner)
    tiles = -(-outer // tile_outer) * -(-inner // tile_inner)
    return struct(outer, channels, inner, tile_outer, tile_inner), tiles


def _rows(x: Tensor, count: int) -> Tensor:
    return x.new_empty((count, x.shape[1]), dtype=torch.float32)


def _parameter(x: Tensor, given: Tensor | None, default: float) -> Tensor:
    return _rows(x, 1).fill_(default) if given is None else given.float().contiguous()


class _Kernels(Steps):
    def moments(self, x: Tensor, eps: float) -> Tensor:
        shape, tiles = tiling(*extents(x))
        _moments(x, _rows(x, 3 * tiles), stats := _rows(x, 4), eps, shape, x.dtype)
        return stats

    def normalize(self, x: Tensor, stats: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        y, (shape, _) = torch.empty_like(x), tiling(*extents(x))
        _normalize(x, stats, _parameter(x, weight, 1), _parameter(x, bias, 0), y, shape, x.dtype)
        return y

    def sums(self, grad: Tensor, x: Tensor, stats: Tensor) -> Tensor:
        shape, tiles = tiling(*extents(x))
        _sums(grad, x, stats, _rows(x, 3 * tiles), sums := _rows(x, 2), shape, x.dtype)
        return sums

    def input_grad(
        self, grad: Tensor, x: Tensor, stats: Tensor, weight: Tensor | None, sums: Tensor
    ) -> Tensor:
        dx, (shape, _) = torch.empty_like(x), tiling(*extents(x))
        _input_grad(grad, x, stats, _parameter(x, weight, 1), sums, _rows(x, 3), dx, shape, x.dtype)
        return dx


STEPS = _Kernels()
