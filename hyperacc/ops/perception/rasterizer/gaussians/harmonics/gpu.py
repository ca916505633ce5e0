"""Spherical harmonics in Triton, one per column. Formulas are in csrc/perception/gaussian_harmonics.cpp."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from hyperacc.ops.core import launch
from hyperacc.ops.core.operator import Grads, Needs, Tensors
from hyperacc.ops.perception.rasterizer.gaussians.harmonics import operands

_BLOCK = 32


@triton.jit
def _direction(Means, Eye, Visible, count, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    keep = tl.load(Visible + row, row < count, other=0) != 0
    x = tl.load(Means + 3 * row, keep, other=0.0) - tl.load(Eye)
    y = tl.load(Means + 3 * row + 1, keep, other=0.0) - tl.load(Eye + 1)
    z = tl.load(Means + 3 * row + 2, keep, other=0.0) - tl.load(Eye + 2)
    inverse = tl.where(keep, 1 / tl.sqrt(tl.maximum(x * x + y * y + z * z, 1e-24)), 0.0)
    return row, keep, x * inverse, y * inverse, z * inverse, inverse


@triton.jit
def _basis(Table, x, y, z):
    """The 16 harmonics, and their derivatives by x, y and z."""
    k = tl.arange(0, 16)[None, :]
    m = k - tl.where(k < 1, 0, tl.where(k < 4, 2, tl.where(k < 9, 6, 12)))
    order = tl.abs(m)
    # (x + iy)^(|m| - 1)
    real = tl.where(order == 3, x * x - y * y, tl.where(order == 2, x, 1.0))
    imaginary = tl.where(order == 3, 2 * x * y, tl.where(order == 2, y, 0.0))
    by_x, by_y = tl.where(m < 0, imaginary, real), tl.where(m < 0, real, -imaginary)
    azimuthal = tl.where(m == 0, 1.0, by_x * x + by_y * y)
    c1, c2, c3 = tl.load(Table + 4 * k + 1), tl.load(Table + 4 * k + 2), tl.load(Table + 4 * k + 3)
    cubic = ((c3 * z + c2) * z + c1) * z + tl.load(Table + 4 * k)
    by_z = ((3 * c3 * z + 2 * c2) * z + c1) * azimuthal
    return cubic * azimuthal, cubic * order * by_x, cubic * order * by_y, by_z


@triton.jit
def _forward(
    Colors, Unclamped, Coefficients, Means, Eye, Visible, Table, count, stored, degree, BLOCK: tl.constexpr
):
    row, keep, x, y, z, _ = _direction(Means, Eye, Visible, count, BLOCK)
    basis, _, _, _ = _basis(Table, x, y, z)
    k = tl.arange(0, 16)[None, :]
    used = keep & (k < (degree + 1) * (degree + 1))
    for channel in tl.static_range(3):
        weights = tl.load(Coefficients + 3 * (row * stored + k) + channel, used, other=0.0)
        color = tl.sum(basis * weights, 1)[:, None] + 0.5
        tl.store(
            Colors + 3 * row + channel, tl.where(keep, tl.where(color < 0, 0.0, color), 0.0), row < count
        )
        tl.store(Unclamped + 3 * row + channel, keep & (color >= 0), row < count)


@triton.jit
def _backward(
    G, Unclamped, DCoefficients, DMeans, Coefficients, Means, Eye, Visible, Table, count, stored, degree,
    BLOCK: tl.constexpr,
):  # fmt: skip
    row, keep, x, y, z, inverse = _direction(Means, Eye, Visible, count, BLOCK)
    basis, by_x, by_y, by_z = _basis(Table, x, y, z)
    k = tl.arange(0, 16)[None, :]
    used, mask = keep & (k < (degree + 1) * (degree + 1)), row < count
    d_basis = tl.zeros_like(basis)
    for channel in tl.static_range(3):
        unclamped = tl.load(Unclamped + 3 * row + channel, mask, other=0) != 0
        grad, at = tl.load(G + 3 * row + channel, unclamped, other=0.0), 3 * (row * stored + k) + channel
        d_basis += grad * tl.load(Coefficients + at, used, other=0.0)
        tl.store(DCoefficients + at, tl.where(used, grad * basis, 0.0), mask & (k < stored))
        for start in range(16, stored, 16):
            tl.store(DCoefficients + at + 3 * start, 0.0, mask & (start + k < stored))
    d_x, d_y = tl.sum(d_basis * by_x, 1)[:, None], tl.sum(d_basis * by_y, 1)[:, None]
    d_z = tl.sum(d_basis * by_z, 1)[:, None]
    radial = d_x * x + d_y * y + d_z * z
    tl.store(DMeans + 3 * row, inverse * (d_x - radial * x), mask)
    tl.store(DMeans + 3 * row + 1, inverse * (d_y - radial * y), mask)
    tl.store(DMeans + 3 * row + 2, inverse * (d_z - radial * z), mask)


def forward(outputs: Tensors, coefficients: Tensor, *rest: Any) -> None:
    grid = (launch.cdiv(len(coefficients), _BLOCK),)
    launch.run(_forward, grid, *outputs, *operands(coefficients, *rest), BLOCK=_BLOCK)


def backward(grad: Tensor, stash: Tensors, needs: Needs, *arguments: Any) -> Grads:
    d_coefficients, d_means = (t.new_empty(t.shape) for t in arguments[:2])
    tensors = grad.contiguous(), stash[0].contiguous(), d_coefficients, d_means
    launch.run(_backward, (launch.cdiv(len(grad), _BLOCK),), *tensors, *operands(*arguments), BLOCK=_BLOCK)
    return d_coefficients, d_means, -d_means.sum(0) if needs[2] else None
