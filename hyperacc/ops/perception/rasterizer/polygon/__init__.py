"""Soft rasterization of polygons, as in BoundaryFormer and MapVR."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperacc.hardware.native import Kernel
from hyperacc.ops.core.arguments import described, widened
from hyperacc.ops.core.operator import Grads, Kernels, Needs, Operator, Tensors

BOUNDARY, MASK, HARD_MASK = range(3)
EPS = 1e-5
#: An edge at this squared distance or beyond, or at NaN, is passed over. A pixel left with none has edge -1.
FAR = 2.0**31


def _pixels(like: Tensor, width: int, height: int) -> tuple[Tensor, Tensor]:
    x, y = (torch.arange(size, dtype=like.dtype, device=like.device) for size in (width, height))
    return x, y[:, None]


def _ends(vertices: Tensor) -> Tensor:
    """[B, V, 4]: a and b of each edge."""
    return torch.cat([vertices, vertices.roll(-1, 1)], 2)


def _squared_distance(x: Tensor, y: Tensor, ends: Tensor) -> Tensor:
    ax, ay, bx, by = ends.unbind(-1)
    ux, uy, ex, ey = x - ax, y - ay, bx - ax, by - ay
    t = ((ux * ex + uy * ey) / (ex * ex + ey * ey + EPS)).clamp(min=0)
    past = t > 1
    rx, ry = torch.where(past, x - bx, ux - t * ex), torch.where(past, y - by, uy - t * ey)
    return rx * rx + ry * ry


def _search(vertices: Tensor, width: int, height: int, mode: int) -> tuple[Tensor, Tensor]:
    """Each pixel's nearest edge, and whether it is inside. One edge at a time is faster than all at once."""
    x, y = _pixels(vertices, width, height)
    least = vertices.new_full((len(vertices), height, width), FAR)
    edges = torch.full_like(least, 0 if mode == HARD_MASK else -1, dtype=torch.int32)
    inside = torch.zeros_like(least, dtype=torch.bool)
    for index, ends in enumerate(_ends(vertices.detach())[:, :, None, None].unbind(1)):
        if mode != HARD_MASK:
            squared = _squared_distance(x, y, ends)
            closer = squared < least
            least, edges = torch.where(closer, squared, least), edges.masked_fill(closer, index)
        if mode != BOUNDARY:
            ax, ay, bx, by = ends.unbind(-1)
            inside = inside ^ (((ay > y) != (by > y)) & (x < (ax - bx) * (y - by) / (ay - by) + bx))
    return edges, inside


def distance_to(vertices: Tensor, edges: Tensor) -> Tensor:
    """The squared distance from each pixel to the edge that `edges` [B, H, W] names for it."""
    count, (height, width) = vertices.shape[1], edges.shape[1:]
    found = (edges >= 0) & (edges < count)
    index = torch.where(found, edges, count).long().flatten(1)[..., None].expand(-1, -1, 4)
    ends = F.pad(_ends(vertices), (0, 0, 0, 1)).gather(1, index).view(*edges.shape, 4)
    return torch.where(found, _squared_distance(*_pixels(vertices, width, height), ends), FAR)


def upstream_slope(image: Tensor, tau: float) -> Tensor:
    """What `native_rasterizer` takes for dR/dD in every mode."""
    return torch.where(image >= 0.5, image, -image) * (1 - image) / tau


def draw(vertices: Tensor, width: int, height: int, tau: float, mode: int) -> tuple[Tensor, Tensor, Tensor]:
    """The image, the nearest edges and the squared distances to them."""
    edges, inside = _search(vertices, width, height, mode)
    squared = distance_to(vertices, edges)
    if mode == BOUNDARY:
        return (squared / -tau).exp(), edges, squared
    sign = inside.to(vertices.dtype) * 2 - 1
    return (sign * squared / tau).sigmoid() if mode == MASK else sign, edges, squared


def reference(vertices: Tensor, width: int, height: int, tau: float, mode: int, upstream: bool) -> Tensor:
    image, _, squared = draw(vertices, width, height, tau, mode)
    if mode == MASK or (mode == BOUNDARY and not upstream):
        return image
    if not upstream:
        return image + vertices[:, :0].sum()  # a gradient of zeros
    image, squared = image.detach(), squared.nan_to_num(0.0, 0.0)
    return image + upstream_slope(image, tau) * (squared - squared.detach())


def allocate(vertices: Tensor, width: int, height: int, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    """The image, a copy of it that the caller cannot overwrite, and the nearest edges."""
    shape = vertices.shape[0], height, width
    return vertices.new_empty(shape), vertices.new_empty(shape), vertices.new_empty(shape, dtype=torch.int32)


_forward_kernel = Kernel("ha_polygon_forward")
_backward_kernel = Kernel("ha_polygon_backward")

_BAND_ROWS = 32


def _cpu_forward(
    outputs: Tensors, vertices: Tensor, width: int, height: int, tau: float, mode: int, _: bool
) -> None:
    image, kept, edges = outputs
    _forward_kernel(vertices.contiguous(), image, edges, *vertices.shape[:2], width, height, tau, mode)
    kept.copy_(image)


def _cpu_backward(grad: Tensor, stash: Tensors, needs: Needs, vertices: Tensor, *settings: float) -> Grads:
    _, _, tau, mode, upstream = settings
    if mode == HARD_MASK and not upstream:
        return (vertices.new_zeros(vertices.shape),)
    (polygons, height, width), count = stash[0].shape, vertices.shape[1]
    inputs = [t.contiguous() for t in (grad, *stash, vertices)]
    bands = -(-height // _BAND_ROWS)
    sums = vertices.new_zeros((polygons, bands, count, 2), dtype=torch.float64)
    result = vertices.new_empty(vertices.shape)
    as_mask = upstream or mode == MASK
    _backward_kernel(*inputs, sums, result, polygons, bands, count, width, height, tau, as_mask)
    return (result,)


#: Binds csrc/perception/polygon.cpp, which has the formulas at its top.
cpu = Kernels(_cpu_forward, _cpu_backward)


MODES = ("boundary", "mask", "hard_mask")

operator = Operator(
    "soft_polygon", reference, allocate, cpu, stash=2, dtypes=(torch.float32,), gathers=True, opaque=True
)


def check(vertices: Tensor, width: int, height: int, inv_smoothness: float) -> None:
    if not vertices.is_floating_point() or vertices.dim() != 3 or vertices.shape[2] != 2:
        raise ValueError(
            f"vertices must be floating-point of shape [polygons, vertices, 2], got {described(vertices)}"
        )
    if any(size < 0 or size != int(size) for size in (width, height)):
        raise ValueError(f"width and height must be whole numbers of pixels, got {width} and {height}")
    if not 0 < inv_smoothness < math.inf:
        raise ValueError(f"inv_smoothness must be positive and finite, got {inv_smoothness}")


def soft_polygon(
    vertices: Tensor,
    width: int,
    height: int,
    inv_smoothness: float = 1.0,
    mode: str = "boundary",
    *,
    upstream_gradient: bool = False,
) -> Tensor:
    """Draws closed polygons as images that are differentiable in the vertices.

    - `vertices`: `[B, V, 2]`, as (x, y) in pixels. An edge with an end that is not finite is ignored when
      distances are measured.
    - `width`, `height`: the image's size in pixels.
    - `mode`, `inv_smoothness`: let D be a pixel's squared distance to the outline, and s be 1 inside and -1
      outside. "boundary" draws `exp(-D / inv_smoothness)`, "mask" draws `sigmoid(s * D / inv_smoothness)`,
      and "hard_mask" draws s.
    - `upstream_gradient`: give the gradient of the `native_rasterizer` extension, which uses the formula of
      "mask" in every mode, in place of the true derivative.

    Returns `[B, height, width]` in at least float32.
    """
    check(vertices, width, height, inv_smoothness)
    if mode not in MODES:
        raise ValueError(f"mode must be one of {MODES}, got {mode!r}")
    vertices = widened(vertices)
    draw = operator if width and height else reference
    settings = int(width), int(height), float(inv_smoothness), MODES.index(mode), upstream_gradient
    return draw(vertices, *settings)
