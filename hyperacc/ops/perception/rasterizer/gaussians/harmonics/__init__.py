"""Each Gaussian's colour: its spherical harmonics plus a half, at least zero, and zero if not visible."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from hyperacc.hardware.native import Argument, Kernel
from hyperacc.ops.core.arguments import constant
from hyperacc.ops.core.operator import Grads, Kernels, Needs, Operator, Tensors


def _cubic(band: int, order: int) -> list[float]:
    """By rising powers of z: the Legendre polynomial, differentiated `order` times and normalised."""
    size = (2 if order else 1) * (2 * band + 1) / (4 * math.pi) / math.perm(band + order, 2 * order)
    powers = [0.0] * 4
    for k in range((band - order) // 2 + 1):
        term = math.comb(band, k) * math.comb(2 * band - 2 * k, band) * math.perm(band - 2 * k, order)
        powers[band - 2 * k - order] = (-1) ** (k + order) * math.sqrt(size) * term / 2**band
    return powers


#: Harmonic l^2 + l + m is its cubic times the real (m >= 0) or imaginary part of (x + iy)^|m|.
ORDERS = [m for band in range(4) for m in range(-band, band + 1)]
CUBICS = [_cubic(math.isqrt(index), abs(m)) for index, m in enumerate(ORDERS)]


@functools.cache
def table(device: torch.device) -> Tensor:
    """The cubics, for the kernels."""
    return torch.tensor(CUBICS, dtype=torch.float32, device=device)


def reference(coefficients: Tensor, means: Tensor, eye: Tensor, visible: Tensor, degree: int) -> Tensor:
    used, visible = (degree + 1) ** 2, visible[:, None]
    rays = torch.where(visible, means - eye, 1)
    x, y, z = (rays * rays.square().sum(1, keepdim=True).clamp(min=1e-24).rsqrt()).unbind(1)
    around = {0: torch.ones_like(x), 1: x, -1: y}
    for m in range(1, degree):
        around[m + 1], around[-m - 1] = around[m] * x - around[-m] * y, around[m] * y + around[-m] * x
    cubics = torch.stack([around[0], z, z * z, z * z * z], 1) @ constant(CUBICS[:used], z.device, z.dtype).T
    basis = cubics * torch.stack([around[m] for m in ORDERS[:used]], 1)
    colors = (basis[:, None] @ coefficients[:, :used]).squeeze(1) + 0.5
    return torch.where(visible, colors.clamp(min=0), 0)


def allocate(coefficients: Tensor, means: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    """The colours, and which of them have a gradient."""
    return means.new_empty(means.shape), means.new_empty(means.shape, dtype=torch.bool)


_forward_kernel = Kernel("ha_gaussian_harmonics_forward")
_backward_kernel = Kernel("ha_gaussian_harmonics_backward")


def operands(
    coefficients: Tensor, means: Tensor, eye: Tensor, visible: Tensor, degree: int
) -> list[Argument]:
    tensors = (t.contiguous() for t in (coefficients, means, eye, visible))
    return [*tensors, table(means.device), *coefficients.shape[:2], degree]


def _cpu_forward(outputs: Tensors, *arguments: Any) -> None:
    _forward_kernel(*outputs, *operands(*arguments))


def _cpu_backward(grad: Tensor, stash: Tensors, needs: Needs, *arguments: Any) -> Grads:
    d_coefficients, d_means = (t.new_empty(t.shape) for t in arguments[:2])
    _backward_kernel(grad.contiguous(), stash[0].contiguous(), d_coefficients, d_means, *operands(*arguments))
    return d_coefficients, d_means, -d_means.sum(0) if needs[2] else None


#: Binds csrc/perception/gaussian_harmonics.cpp.
cpu = Kernels(_cpu_forward, _cpu_backward)
shade = Operator(
    "gaussian_harmonics", reference, allocate, cpu, stash=1, dtypes=(torch.float32,), gathers=True
)
