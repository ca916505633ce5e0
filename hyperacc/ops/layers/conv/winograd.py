"""Binds csrc/layers/winograd.cpp and csrc/layers/winograd_gemm.cpp.

The transform mixes the pixels of a tile. It would blur a result that is exactly zero or a whole number, and
spread NaN to neighbours, so values that could give such a result take the direct sum.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hyperacc.hardware import native
from hyperacc.ops.layers.conv.kernels import Convolution, ConvolutionKernel, Direct
from hyperacc.ops.layers.transpose import in_layout

_transform_tiles = native.Kernel("ha_winograd_transform")
_gemm = native.Kernel("ha_winograd_gemm")
_weight_grad = native.Kernel("ha_winograd_weight_grad")
_count_special_values = native.Kernel("ha_count_special_values")

#: The sides of a tile of the input and of the output.
_IN, _OUT = 6, 4


class SpecialValues(NamedTuple):
    zeros: int
    #: Pixels whose channels are all zero.
    zero_rows: int
    #: Some value is NaN, infinite, or large enough to overflow in the transform.
    has_huge: int
    #: Some value uses the last bits of its mantissa, as counts and simple fractions do not.
    has_full_mantissa: int

    @property
    def needs_direct_sum(self) -> bool:
        return bool(self.zero_rows or self.has_huge)


def _count(tensor: Tensor, width: int) -> SpecialValues:
    counts = native.struct(0, 0, 0, 0)
    _count_special_values(tensor, tensor.numel() // width, width, counts)
    return SpecialValues(*counts)


def _is_dense(weight: Tensor) -> bool:
    found = _count(weight, weight[0].numel())
    # A 3x3 filter that reads a single pixel has eight zeros. Random weights have one or two by chance.
    return found.zeros < 8 and bool(found.has_full_mantissa) and not found.has_huge


def _tile_counts(y: Tensor) -> list[int]:
    return [-(-size // _OUT) for size in y.shape[2:]]


def _sizes(inputs: Tensor, outputs: Tensor) -> native.Struct:
    planes = inputs.stride(0), outputs.stride(0)
    return native.struct(*inputs.shape[1:], outputs.shape[2], *planes, torch.get_num_threads())


class Winograd(ConvolutionKernel):
    """A 3x3 convolution with a quarter of the multiplications."""

    overhead = (_IN / _OUT) ** 2

    @staticmethod
    def fits(problem: Convolution) -> bool:
        # With more padding or fewer pixels, some outputs or kernel positions meet only zeros.
        reaches = max(problem.padding) <= 2 and min(problem.size) >= 3
        is_plain = (problem.kernel, problem.stride, problem.groups) == ((3, 3), (1, 1), 1)
        return is_plain and reaches and min(problem.inputs, problem.outputs) >= 16 and native.available()

    def __init__(self, problem: Convolution, weight: Tensor) -> None:
        super().__init__(problem, in_layout(weight, channels_last=False))

    def forward(self, x: Tensor, bias: Tensor | None, y: Tensor) -> None:
        weight = self.weight
        if _count(x, self.problem.inputs).needs_direct_sum or not _is_dense(weight):
            return Direct(self.problem, weight).forward(x, bias, y)
        inputs, outputs = self._tiles("input", x, y), self._tiles("output", y, y)
        self._transform(x, y, _IN, inputs)
        _gemm(inputs, weight, outputs, False, _sizes(inputs, outputs))
        self._transform(y, y, _OUT, outputs, back=True, bias=bias)

    def backward(self, grad: Tensor, x: Tensor, dx: Tensor | None) -> Tensor | None:
        problem, weight = self.problem, self.weight
        if not self._may_transform(grad, x, weight):
            return Direct(problem, weight).backward(grad, x, dx)
        inputs, outputs = self._tiles("input", x, grad), self._tiles("output", grad, grad)
        self._transform(grad, grad, _OUT, outputs)
        if dx is not None:
            _gemm(outputs, weight, inputs, True, _sizes(inputs, outputs))
            self._transform(dx, grad, _IN, inputs, back=True)
        if not problem.needs_dweight:
            return None
        dweight = x.new_empty(weight.shape)
        self._transform(x, grad, _IN, inputs)
        _weight_grad(outputs, inputs, dweight, _sizes(inputs, outputs))
        return dweight

    def _transform(
        self,
        image: Tensor,
        y: Tensor,
        side: int,
        tiles: Tensor,
        back: bool = False,
        bias: Tensor | None = None,
    ) -> None:
        """Turn the image into tiles or, going `back`, write them into the image."""
        padding = self.problem.padding if side == _IN else (0, 0)
        geometry = native.struct(*image.shape, *_tile_counts(y), *padding, tiles.stride(0))
        _transform_tiles(image, tiles, bias, side, back, geometry)

    def _tiles(self, name: str, image: Tensor, y: Tensor) -> Tensor:
        """Empty [36, tiles, channels]. The padding keeps the planes out of one another's cache sets."""
        rows, channels = len(y) * math.prod(_tile_counts(y)), image.shape[1]
        plane = rows * channels + 48
        values = self.buffer(f"{name} tiles", _IN * _IN * plane)
        return values.as_strided((_IN * _IN, rows, channels), (plane, channels, 1))

    def _may_transform(self, grad: Tensor, x: Tensor, weight: Tensor) -> bool:
        problem = self.problem
        found = _count(grad, problem.outputs)
        if found.needs_direct_sum or (problem.needs_dx and not _is_dense(weight)):
            return False
        if not problem.needs_dweight:
            return True
        # A weight's gradient is exactly zero if no non-zero input meets a non-zero gradient through it.
        return found.zeros * 100 <= grad.numel() and not _count(x, problem.inputs).needs_direct_sum
