"""IoU and non-maximum suppression of rotated boxes, which are (x, y, width, height, angle) as in mmcv.

In the first box's own frame, Green's theorem gives the shared area as the integral of clamp(x) dy around the
second box, over the parts that lie level with the first. That needs no list of corners and no sorting, and is
continuous where boxes touch or coincide.
"""

import math

import torch
from torch import Tensor

from hyperacc.hardware.backends import backend_for
from hyperacc.hardware.devices import CPU
from hyperacc.hardware.native import Kernel
from hyperacc.ops.core.arguments import described, sent_to, widened
from hyperacc.ops.core.operator import Kernels, Operator, Tensors

__all__ = ["box_iou_rotated", "nms_rotated"]

#: mmcv's limit, below which a box overlaps nothing.
_LEAST_AREA = 1e-14


def frames(boxes: Tensor) -> Tensor:
    """[6, N]: centres, half sizes, cosines and sines. All are zero for a degenerate box."""
    x, y, width, height, angle = boxes.unbind(1)
    sound = boxes.isfinite().all(1) & (width * height >= _LEAST_AREA)
    return torch.where(
        sound, torch.stack([x, y, width.abs() / 2, height.abs() / 2, angle.cos(), angle.sin()]), 0
    )


def _edge_integral(half_w: Tensor, half_h: Tensor, x: Tensor, y: Tensor, dx: Tensor, dy: Tensor) -> Tensor:
    y0, y1 = y.clamp(-half_h, half_h), (y + dy).clamp(-half_h, half_h)
    x0, x1 = (x + dx * ((end - y) / dy).clamp(0, 1) for end in (y0, y1))
    c0, c1 = x0.clamp(-half_w, half_w), x1.clamp(-half_w, half_w)
    # The mean of clamp(x), weighted by the lengths before, within and beyond the box.
    mean = (c0 * (c0 - x0) + (c0 + c1) / 2 * (c1 - c0) + c1 * (x1 - c1)) / (x1 - x0)
    return torch.where(y0 == y1, 0, torch.where(c0 == c1, c0, mean) * (y1 - y0))


def reference(first: Tensor, second: Tensor, over_first: bool, aligned: bool) -> Tensor:
    dtype = torch.float64 if first.is_cpu else first.dtype  # some accelerators have no float64
    a, b = frames(first.detach().to(dtype)), frames(second.detach().to(dtype))
    a_x, a_y, a_w, a_h, a_cos, a_sin = (a if aligned else a[..., None]).unbind()
    b_x, b_y, b_w, b_h, b_cos, b_sin = b.unbind()
    cos, sin = a_cos * b_cos + a_sin * b_sin, a_cos * b_sin - a_sin * b_cos
    x, y = (b_x - a_x) * a_cos + (b_y - a_y) * a_sin, (b_y - a_y) * a_cos - (b_x - a_x) * a_sin
    c, s = cos.abs(), sin.abs()
    # Where a side's normal separates the boxes, the result is exactly zero.
    meet = (x.abs() < a_w + b_w * c + b_h * s) & ((x * cos + y * sin).abs() < b_w + a_w * c + a_h * s)
    meet &= (y.abs() < a_h + b_w * s + b_h * c) & ((y * cos - x * sin).abs() < b_h + a_w * s + a_h * c)
    ux, uy, vx, vy = b_w * cos, b_w * sin, -b_h * sin, b_h * cos
    shared = _edge_integral(a_w, a_h, x - ux - vx, y - uy - vy, 2 * ux, 2 * uy)
    shared += _edge_integral(a_w, a_h, x + ux - vx, y + uy - vy, 2 * vx, 2 * vy)
    shared += _edge_integral(a_w, a_h, x + ux + vx, y + uy + vy, -2 * ux, -2 * uy)
    shared += _edge_integral(a_w, a_h, x - ux + vx, y - uy + vy, -2 * vx, -2 * vy)
    a_area, b_area = 4 * a_w * a_h, 4 * b_w * b_h
    shared = shared.clamp(min=0).minimum(a_area.minimum(b_area))
    ratio = shared / (a_area if over_first else a_area + b_area - shared)
    return torch.where(meet & (shared > 0), ratio, 0).to(first.dtype)


def allocate(first: Tensor, second: Tensor, over_first: bool, aligned: bool) -> Tensors:
    return (first.new_empty(first.shape[:1] if aligned else (first.shape[0], second.shape[0])),)


_iou_kernel = Kernel("ha_rotated_iou")
_nms_kernel = Kernel("ha_rotated_nms")


def _cpu_forward(outputs: Tensors, first: Tensor, second: Tensor, over_first: bool, aligned: bool) -> None:
    _iou_kernel(
        first.contiguous(), len(first), second.contiguous(), len(second), over_first, aligned, outputs[0]
    )


#: Binds csrc/perception/rotated_boxes.cpp.
cpu = Kernels(_cpu_forward)
operator = Operator(
    "box_iou_rotated", reference, allocate, cpu, dtypes=(torch.float32,), gathers=True, opaque=True
)


def _checked(name: str, boxes: Tensor) -> Tensor:
    if boxes.dim() != 2 or boxes.shape[1] != 5 or not boxes.is_floating_point():
        raise ValueError(f"{name} must be floating-point [N, 5], got {described(boxes)}")
    return widened(boxes.detach())


def prepare(first: Tensor, second: Tensor, aligned: bool) -> tuple[Tensor, Tensor]:
    """The operator's tensors, with their shapes checked."""
    first, second = _checked("boxes1", first), _checked("boxes2", second)
    if aligned and len(first) != len(second):
        raise ValueError(f"aligned boxes must be equally many, got {len(first)} and {len(second)}")
    dtype = torch.promote_types(first.dtype, second.dtype)
    return first.to(dtype), second.to(dtype)


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor, mode: str = "iou", aligned: bool = False) -> Tensor:
    """The overlap of rotated 2-D boxes.

    - `boxes1`, `boxes2`: `[N, 5]` and `[M, 5]`. A box is its centre's x and y, its width, its height and an
      angle in radians, which turns the x axis towards the y axis.
    - `mode`: "iou" divides the intersection by the union, and "iof" by the area of the box from `boxes1`.
    - `aligned`: compare only the boxes that have the same index.

    Returns `[N, M]`, or `[N]` if `aligned`, in at least float32 and without a gradient. A box without area,
    or with a value that is not finite, overlaps nothing.
    """
    if mode not in ("iou", "iof"):
        raise ValueError(f"mode must be 'iou' or 'iof', got {mode!r}")
    return operator(*prepare(boxes1, boxes2, aligned), mode == "iof", aligned)


#: Boxes whose overlaps with all later ones are computed at once, where there is no C++ kernel.
_BLOCK = 256


def suppress(boxes: Tensor, threshold: float, *, by_reference: bool = False) -> Tensor:
    """The rows to keep of boxes that come best first."""
    boxes, left = _checked("boxes", boxes), torch.arange(len(boxes), device=boxes.device)
    if math.isnan(threshold):
        raise ValueError("iou_threshold must be a number, got nan")
    if threshold < 0:
        return left[:1]
    # Rounded as torch rounds a number that it compares with a tensor.
    threshold = torch.tensor(threshold, dtype=boxes.dtype, device="cpu").item()
    if not by_reference and backend_for(boxes) == CPU:
        flags = torch.ones_like(left, dtype=torch.bool)
        _nms_kernel(boxes.contiguous(), len(boxes), threshold, flags)
        return left[flags]
    overlap, kept = reference if by_reference else operator, [left[:0]]
    while len(left):
        block, left = left[:_BLOCK], left[_BLOCK:]
        beats = (overlap(boxes[block], boxes[block], False, False) > threshold).triu(1).cpu()
        beaten = beats.new_zeros(len(block))
        for row in beats.any(1).nonzero().flatten().tolist():
            if not beaten[row]:
                beaten |= beats[row]
        kept.append(block[sent_to((~beaten).nonzero().flatten(), block.device)])
        left = left[~(overlap(boxes[kept[-1]], boxes[left], False, False) > threshold).any(0)]
    return torch.cat(kept)


def nms_rotated(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Non-maximum suppression of rotated 2-D boxes.

    - `boxes`: `[N, 5]`, as in `box_iou_rotated`.
    - `scores`: `[N]`. Of two boxes with equal scores, the first counts as the better.
    - `iou_threshold`: a box is dropped if its IoU with a better box that is kept is greater than this.

    Returns the indices of the boxes that are kept, best first.
    """
    if scores.shape != boxes.shape[:1]:
        raise ValueError(f"boxes of {list(boxes.shape)} need one score each, got {described(scores)}")
    order = scores.detach().argsort(descending=True, stable=True)
    return order[suppress(boxes[order], iou_threshold)]
