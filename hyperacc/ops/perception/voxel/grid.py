"""The grid that a voxel size and a range describe."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

Floats = Sequence[float] | Tensor


def _float32(value: float) -> float:
    return ctypes.c_float(value).value


@dataclass(frozen=True)
class Grid:
    """Along x, y and z, rounded to float32 as upstream has them."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    size: tuple[float, ...]
    counts: tuple[int, ...]

    @classmethod
    def of(cls, voxel_size: Floats, coors_range: Floats) -> Grid:
        size, limits = (
            tuple(map(_float32, given.tolist() if hasattr(given, "tolist") else given))
            for given in (voxel_size, coors_range)
        )
        if len(size) != 3 or not all(0 < side < math.inf for side in size):
            raise ValueError(f"voxel_size must be three positive numbers, got {list(size)}")
        low, high = limits[:3], limits[3:]
        if len(limits) != 6 or not all(-math.inf < a < b < math.inf for a, b in zip(low, high, strict=True)):
            raise ValueError(
                f"coors_range must be three minima and then three greater maxima, got {list(limits)}"
            )
        extents = [_float32(_float32(b - a) / side) for a, b, side in zip(low, high, size, strict=True)]
        if max(extents) > 2**24 or math.prod(extents) > 2**61:
            raise ValueError(f"a grid of {' x '.join(f'{n:.0f}' for n in extents)} cells is too large")
        return cls(low, high, size, tuple(math.floor(extent + 0.5) for extent in extents))

    @property
    def arguments(self) -> tuple[list[float], list[float], list[int]]:
        return list(self.low), list(self.size), list(self.counts)
