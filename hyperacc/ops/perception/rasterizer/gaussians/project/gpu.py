"""The projection in Triton. The formulas are those of csrc/perception/gaussian_project.cpp.

A point or direction is a tile [BLOCK, 4] whose last column is zero, and a number is [BLOCK, 1].
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from hyperacc.ops.core import launch
from hyperacc.ops.core.operator import Grads, Needs, Tensors

_BLOCK = 64


@triton.jit
def _rows(count, BLOCK: tl.constexpr):
    """Rows past the end repeat the last, so that loads need no mask."""
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    return tl.minimum(row, count - 1), row < count


@triton.jit
def _load(At):
    axis = tl.arange(0, 4)[None, :]
    return tl.load(At + axis, axis < 3, other=0.0)


@triton.jit
def _store(At, value, keep, mask):
    axis = tl.arange(0, 4)[None, :]
    tl.store(At + axis, tl.where(keep, value, 0.0), mask & (axis < 3))


@triton.jit
def _dot(a, b):
    return tl.sum(a * b, 1)[:, None]


@triton.jit
def _parts(p):
    axis = tl.arange(0, 4)[None, :]
    return _dot(p, axis == 0), _dot(p, axis == 1), _dot(p, axis == 2)


@triton.jit
def _join(x, y, z):
    axis = tl.arange(0, 4)[None, :]
    return tl.where(axis == 0, x, tl.where(axis == 1, y, tl.where(axis == 2, z, 0.0)))


@triton.jit
def _cross(a, b):
    ax, ay, az = _parts(a)
    bx, by, bz = _parts(b)
    return _join(ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx)


@triton.jit
def _rotate(w, v, p):
    turn = 2 * _cross(v, p)
    return p + w * turn + _cross(v, turn)


@triton.jit
def _spread(Shapes, Rotations, row, p, GIVEN: tl.constexpr):
    """S p. `Shapes` holds the covariances if they are given, otherwise the scales."""
    if GIVEN:
        upper = _load(Shapes + 6 * row)
        _, xy, xz = _parts(upper)
        yy, yz, zz = _parts(_load(Shapes + 6 * row + 3))
        result = _join(_dot(upper, p), _dot(_join(xy, yy, yz), p), _dot(_join(xz, yz, zz), p))
    else:
        scales, w, v = _load(Shapes + 3 * row), tl.load(Rotations + 4 * row), _load(Rotations + 4 * row + 1)
        result = _rotate(w, v, scales * scales * _rotate(-w, v, p))
    return result


@triton.jit
def _affine(Row, p):
    return _dot(_load(Row), p) + tl.load(Row + 3)


@triton.jit
def _axis(View, Projection, mean, size, tangent, AXIS: tl.constexpr):
    """For x or y: the place in clip space, the slope, whether the clamp left it alone, and T."""
    depth, limit = _affine(View + 8, mean), 1.3 * tangent
    ndc = _affine(Projection + 4 * AXIS, mean) / (_affine(Projection + 12, mean) + 1e-7)
    free = _affine(View + 4 * AXIS, mean) / depth
    slope = tl.minimum(tl.maximum(free, -limit), limit)
    jacobian = size / (2 * tangent) / depth * (_load(View + 4 * AXIS) - slope * _load(View + 8))
    return ndc, slope, slope == free, jacobian


@triton.jit
def _ellipse(Shapes, Rotations, row, t0, t1, GIVEN: tl.constexpr):
    spread = _spread(Shapes, Rotations, row, t0, GIVEN)
    a, b, c = _dot(t0, spread), _dot(t1, spread), _dot(t1, _spread(Shapes, Rotations, row, t1, GIVEN))
    det = (a + 0.3) * (c + 0.3) - b * b
    return a, b, c, det, (a * c - b * b) / det


@triton.jit
def _forward(
    Splats, Visible, Means, Opacities, Shapes, Rotations, View, Projection,
    count, width, height, tan_x, tan_y, ANTIALIAS: tl.constexpr, GIVEN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, mask = _rows(count, BLOCK)
    mean, opacity = _load(Means + 3 * row), tl.load(Opacities + row)
    x, _, _, t0 = _axis(View, Projection, mean, width, tan_x, 0)
    y, _, _, t1 = _axis(View, Projection, mean, height, tan_y, 1)
    x, y, depth = ((x + 1) * width - 1) / 2, ((y + 1) * height - 1) / 2, _affine(View + 8, mean)
    a, b, c, det, ratio = _ellipse(Shapes, Rotations, row, t0, t1, GIVEN)
    if ANTIALIAS:
        opacity *= tl.sqrt(tl.maximum(ratio, 2.5e-5))
    middle, half = (a + c) / 2 + 0.3, (a - c) / 2
    largest = middle + tl.sqrt(tl.maximum(half * half + b * b, 0.1))
    radius = tl.ceil(tl.minimum(3 * tl.sqrt(largest), 1073741824.0))
    conic = _join((c + 0.3) / det, -b / det, (a + 0.3) / det)
    keep = det * 0 + x * 0 + y * 0 + opacity * 0 + depth * 0 + _dot(conic, 0.0) == 0
    keep &= (depth > 0.2) & (det > 0) & (middle > 0) & (x + radius >= 1) & (y + radius >= 1)
    keep &= (x - radius < (width + 15) // 16 * 16) & (y - radius < (height + 15) // 16 * 16)
    tl.store(Splats + 8 * row, tl.where(keep, x, 0.0), mask)
    tl.store(Splats + 8 * row + 1, tl.where(keep, y, 0.0), mask)
    _store(Splats + 8 * row + 2, conic, keep, mask)
    _store(Splats + 8 * row + 5, _join(opacity, depth, radius), keep, mask)
    tl.store(Visible + row, keep, mask)


@triton.jit
def _axes_backward(scales, w, v, a, factor):
    """What one row of T adds to the gradients of the scales, w and v."""
    local = 2 * scales * _rotate(-w, v, factor)
    b = scales * local
    normal = _cross(b, a)
    d_v = 2 * (_dot(a, v) * b + _dot(b, v) * a + w * normal - 2 * _dot(a, b) * v)
    return local * _rotate(-w, v, a), 2 * _dot(v, normal), d_v


@triton.jit
def _mean_backward(View, Projection, mean, size, tangent, d_pixel, d_row, AXIS: tl.constexpr):
    """What x or y adds to the gradient of the mean."""
    ndc, slope, free, jacobian = _axis(View, Projection, mean, size, tangent, AXIS)
    ahead, depth = _load(View + 8), _affine(View + 8, mean)
    d_side = tl.where(free, -(size / (2 * tangent)) / depth * _dot(d_row, ahead) / depth, 0.0)
    d_depth = -_dot(d_row, jacobian) / depth - d_side * slope
    d_clip = d_pixel * (0.5 * size) / (_affine(Projection + 12, mean) + 1e-7)
    on_screen = d_clip * (_load(Projection + 4 * AXIS) - ndc * _load(Projection + 12))
    return on_screen + d_side * _load(View + 4 * AXIS) + d_depth * ahead


@triton.jit
def _backward(
    G, Visible, DMeans, DOpacities, DShapes, DRotations,
    Means, Opacities, Shapes, Rotations, View, Projection,
    count, width, height, tan_x, tan_y, ANTIALIAS: tl.constexpr, GIVEN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, mask = _rows(count, BLOCK)
    G += 8 * row
    mean, keep, d_opacity = _load(Means + 3 * row), tl.load(Visible + row), tl.load(G + 5)
    _, _, _, t0 = _axis(View, Projection, mean, width, tan_x, 0)
    _, _, _, t1 = _axis(View, Projection, mean, height, tan_y, 1)
    a, b, c, det, ratio = _ellipse(Shapes, Rotations, row, t0, t1, GIVEN)
    d_sharp = tl.zeros_like(det)
    if ANTIALIAS:
        compensation = tl.sqrt(tl.maximum(ratio, 2.5e-5))
        d_sharp = tl.where(
            ratio > 2.5e-5, d_opacity * tl.load(Opacities + row) / (2 * compensation) / det, 0.0
        )
        d_opacity *= compensation
    tl.store(DOpacities + row, tl.where(keep, d_opacity, 0.0), mask)
    gxx, gxy, gyy = tl.load(G + 2) / det, tl.load(G + 3) / det, tl.load(G + 4) / det
    d_det = (gxy * b - gxx * (c + 0.3) - gyy * (a + 0.3)) / det - d_sharp * ratio
    half_b = -0.5 * gxy - b * (d_det + d_sharp)
    factor0 = (gyy + d_det * (c + 0.3) + d_sharp * c) * t0 + half_b * t1
    factor1 = (gxx + d_det * (a + 0.3) + d_sharp * a) * t1 + half_b * t0
    if GIVEN:
        x0, y0, z0 = _parts(t0)
        x1, y1, z1 = _parts(t1)
        xx, xy, xz = _parts(x0 * factor0 + x1 * factor1)
        _, yy, yz = _parts(y0 * factor0 + y1 * factor1)
        _, _, zz = _parts(z0 * factor0 + z1 * factor1)
        _store(DShapes + 6 * row, _join(xx, 2 * xy, 2 * xz), keep, mask)
        _store(DShapes + 6 * row + 3, _join(yy, 2 * yz, zz), keep, mask)
    else:
        scales, w, v = _load(Shapes + 3 * row), tl.load(Rotations + 4 * row), _load(Rotations + 4 * row + 1)
        scales0, w0, v0 = _axes_backward(scales, w, v, t0, factor0)
        scales1, w1, v1 = _axes_backward(scales, w, v, t1, factor1)
        _store(DShapes + 3 * row, scales0 + scales1, keep, mask)
        tl.store(DRotations + 4 * row, tl.where(keep, w0 + w1, 0.0), mask)
        _store(DRotations + 4 * row + 1, v0 + v1, keep, mask)
    d_t0 = 2 * _spread(Shapes, Rotations, row, factor0, GIVEN)
    d_t1 = 2 * _spread(Shapes, Rotations, row, factor1, GIVEN)
    d_mean = _mean_backward(View, Projection, mean, width, tan_x, tl.load(G), d_t0, 0)
    d_mean += _mean_backward(View, Projection, mean, height, tan_y, tl.load(G + 1), d_t1, 1)
    _store(DMeans + 3 * row, d_mean + tl.load(G + 6) * _load(View + 8), keep, mask)


def _present(tensors: Sequence[Any]) -> list[Tensor]:
    """Covariances take the places of both scales and rotations."""
    means, opacities, scales, rotations, covariances, *matrices = tensors
    shapes = (scales, rotations) if covariances is None else (covariances, covariances)
    return [means, opacities, *shapes, *matrices]


def _run(kernel: triton.JITFunction, leading: Tensors, arguments: Sequence[Any]) -> None:
    *tensors, width, height, tan_x, tan_y, antialias = arguments
    means, _, _, _, covariances, _, _ = tensors
    inputs = *(t.contiguous() for t in _present(tensors)), len(means), width, height, tan_x, tan_y
    constants = {"ANTIALIAS": antialias, "GIVEN": covariances is not None, "BLOCK": _BLOCK}
    launch.run(kernel, (launch.cdiv(len(means), _BLOCK),), *leading, *inputs, **constants)


def forward(outputs: Tensors, *arguments: Any) -> None:
    _run(_forward, outputs, arguments)


def backward(grad: Tensor, stash: Tensors, needs: Needs, *arguments: Any) -> Grads:
    results = [t if t is None else t.new_empty(t.shape) for t in arguments[:5]]
    _run(_backward, [grad.contiguous(), stash[0].contiguous(), *_present(results)], arguments)
    return results
