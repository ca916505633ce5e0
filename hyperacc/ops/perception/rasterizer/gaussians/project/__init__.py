"""Projects 3D Gaussians into splats."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hyperacc.hardware.native import Kernel, Struct, struct
from hyperacc.ops.core.operator import Grads, Kernels, Needs, Operator, Tensors
from hyperacc.ops.perception.rasterizer.gaussians.splats import DEPTH, FIELDS, NEAR, RADIUS, TILE, tiles_in

BLUR = 0.3


def _covariance(scales: Any, rotations: Any, covariances: Tensor | None) -> Tensor:
    if covariances is not None:
        xx, xy, xz, yy, yz, zz = covariances.unbind(1)
        return torch.stack([xx, xy, xz, xy, yy, yz, xz, yz, zz], 1).view(-1, 3, 3)
    w, x, y, z = rotations.unbind(1)
    halves = [
        *(0.5 - y * y - z * z, x * y - w * z, x * z + w * y),
        *(x * y + w * z, 0.5 - x * x - z * z, y * z - w * x),
        *(x * z - w * y, y * z + w * x, 0.5 - x * x - y * y),
    ]
    axes = torch.stack(halves, 1).view(-1, 3, 3) * (2 * scales[:, None])
    return axes @ axes.mT


def _splats(
    tensors: list[Any], wanted: Tensor, width: int, height: int, tan_x: float, tan_y: float, antialias: bool
) -> tuple[Tensor, Tensor]:
    """The splats, and which of them are proper ellipses. Rows that are not `wanted` divide by one."""
    means, opacities, scales, rotations, covariances, view, projection = tensors
    local, clip = (means @ matrix[:, :3].T + matrix[:, 3] for matrix in (view, projection))
    depth, w = torch.where(wanted, local[:, 2], 1), torch.where(wanted, clip[:, 3] + 1e-7, 1)
    centers, rows = [], []
    for axis, (size, tangent) in enumerate([(width, tan_x), (height, tan_y)]):
        centers.append(((clip[:, axis] / w + 1) * size - 1) / 2)
        slope = (local[:, axis] / depth).clamp(-1.3 * tangent, 1.3 * tangent)
        rows.append((size / (2 * tangent) / depth)[:, None] * (view[axis, :3] - slope[:, None] * view[2, :3]))
    jacobian = torch.stack(rows, 1)
    a, b, _, c = (jacobian @ _covariance(scales, rotations, covariances) @ jacobian.mT).flatten(1).unbind(1)
    det, middle = (a + BLUR) * (c + BLUR) - b * b, (a + c) / 2 + BLUR
    if antialias:
        opacities = opacities * ((a * c - b * b) / det).clamp(min=2.5e-5).sqrt()
    largest = middle + (((a - c) / 2) ** 2 + b * b).clamp(min=0.1).sqrt()
    radius = (3 * largest.detach().sqrt()).clamp(max=2.0**30).ceil()
    inverse = (c + BLUR) / det, -b / det, (a + BLUR) / det
    splats = torch.stack([*centers, *inverse, opacities, depth, radius], 1)
    return splats, det.isfinite() & (det > 0) & (middle > 0)


def reference(
    means: Tensor,
    opacities: Tensor,
    scales: Tensor | None,
    rotations: Tensor | None,
    covariances: Tensor | None,
    view: Tensor,
    projection: Tensor,
    width: int,
    height: int,
    tan_x: float,
    tan_y: float,
    antialias: bool,
) -> Tensor:
    tensors = [means, opacities, scales, rotations, covariances, view, projection]
    settings = width, height, tan_x, tan_y, antialias
    # A first pass finds what is drawn, so that no NaN of the others reaches a gradient.
    everything = torch.ones_like(opacities, dtype=torch.bool)
    splats, drawn = _splats([t if t is None else t.detach() for t in tensors], everything, *settings)
    drawn = drawn & splats.isfinite().all(1) & (splats[:, DEPTH] > NEAR)
    for axis, size in enumerate((width, height)):
        center, radius = splats[:, axis], splats[:, RADIUS]
        drawn = drawn & (center + radius >= 1) & (center - radius < tiles_in(size) * TILE)
    for index, t in enumerate(tensors[:5]):
        tensors[index] = t if t is None else torch.where(drawn if t.dim() == 1 else drawn[:, None], t, 0)
    return torch.where(drawn[:, None], _splats(tensors, drawn, *settings)[0], 0)


def allocate(means: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return means.new_empty((means.shape[0], FIELDS)), means.new_empty(means.shape[0], dtype=torch.bool)


_forward_kernel = Kernel("ha_gaussian_project_forward")
_backward_kernel = Kernel("ha_gaussian_project_backward")


def _pointers(tensors: Sequence[Tensor | None]) -> Struct:
    return struct(*(0 if t is None else t.data_ptr() for t in tensors))


def _split(arguments: Sequence[Any]) -> tuple[list[Tensor | None], Sequence[float]]:
    """The seven tensors of the kernels' `Inputs`, made contiguous, and the camera's settings."""
    return [t if t is None else t.contiguous() for t in arguments[:7]], arguments[7:]


def _cpu_forward(outputs: Tensors, *arguments: Any) -> None:
    inputs, settings = _split(arguments)
    _forward_kernel(*outputs, _pointers(inputs), len(outputs[0]), *settings)


def _cpu_backward(grad: Tensor, stash: Tensors, needs: Needs, *arguments: Any) -> Grads:
    inputs, settings = _split(arguments)
    grads = [t if t is None else t.new_empty(t.shape) for t in inputs[:-2]]  # not of the camera's matrices
    grad, visible = grad.contiguous(), stash[0].contiguous()
    _backward_kernel(grad, visible, _pointers(grads), _pointers(inputs), len(grad), *settings)
    return grads


#: Binds csrc/perception/gaussian_project.cpp, which has the formulas at its top.
cpu = Kernels(_cpu_forward, _cpu_backward)
_operator = Operator(
    "gaussian_project", reference, allocate, cpu, stash=1, dtypes=(torch.float32,), gathers=True
)


def project(*arguments: Any) -> Tensor:
    """Only the reference has gradients for the camera's matrices."""
    learns_camera = torch.is_grad_enabled() and any(matrix.requires_grad for matrix in arguments[5:7])
    return (reference if learns_camera else _operator)(*arguments)
