"""Blends the splats that each tile lists into [5, H, W]: colour, inverse depth and the light left."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperacc.hardware.native import Kernel, struct
from hyperacc.ops.core.operator import Grads, Kernels, Needs, Operator, Tensors
from hyperacc.ops.perception.rasterizer.gaussians.splats import DEPTH, TILE, tiles_in

#: List entries in one batch of tiles. On a CPU that keeps a batch in the cache.
_CPU_BATCH, _DEVICE_BATCH = 2**11, 2**17


def _batches(counts: Tensor) -> list[tuple[int, int]]:
    """How many tiles each batch has, and the length that their lists are padded to. `counts` is falling."""
    batches, start, budget = [], 0, _CPU_BATCH if counts.is_cpu else _DEVICE_BATCH
    while start < len(counts):
        length = max(int(counts[start]), 1)
        batches.append((min(max(budget // length, 1), len(counts) - start), length))
        start += batches[-1][0]
    return batches


def _blend(rows: Tensor, left: Tensor, top: Tensor) -> Tensor:
    """rows [tiles, length, 10] -> [tiles, pixels, 5]"""
    x, y, xx, xy, yy, opacity = rows[:, None, None, :, :6].unbind(-1)
    steps = torch.arange(TILE, dtype=rows.dtype, device=rows.device)
    dx = x - (left[:, None] + steps)[:, None, :, None]
    dy = y - (top[:, None] + steps)[:, :, None, None]
    power = torch.addcmul(-0.5 * xx * dx * dx - 0.5 * yy * dy * dy, -xy * dx, dy)
    # The lower bound is far below what is skipped, and keeps slow subnormals out.
    alpha = (opacity * power.clamp(-20, 0).exp()).clamp(max=0.99)
    alpha = (alpha * ((alpha >= 1 / 255) & (power <= 0))).flatten(1, 2)
    clear = 1 - alpha
    taken = clear.detach().cumprod(2) >= 1e-4
    light = torch.where(taken, clear, 1).cumprod(2)
    weights = alpha * taken * F.pad(light[..., :-1], (1, 0), value=1)
    return torch.cat([weights @ rows[..., 6:], light[..., -1:]], 2)


def reference(
    splats: Tensor, colors: Tensor, offsets: Tensor, ids: Tensor, width: int, height: int
) -> Tensor:
    across, down, depth = tiles_in(width), tiles_in(height), splats[:, DEPTH, None]
    # Lists are padded with a last entry that names a last, transparent splat.
    inverse_depth = 1 / torch.where(depth == 0, 1, depth)
    table = F.pad(torch.cat([splats[:, :DEPTH], colors, inverse_depth], 1), (0, 0, 0, 1))
    padded = F.pad(ids.long(), (0, 1), value=len(splats))
    counts, order = offsets.diff().sort(descending=True, stable=True)
    batches = _batches(counts)
    groups, entries = order.split([tiles for tiles, _ in batches]), []
    for group, (_, length) in zip(groups, batches, strict=True):
        places = offsets[group, None] + torch.arange(length, device=ids.device)
        entries.append(torch.where(places < offsets[group + 1, None], places, len(ids)).flatten())
    gathered = table.index_select(0, padded[torch.cat(entries)]).split([len(e) for e in entries])
    blended = [
        _blend(rows.view(*batch, 10), group % across * TILE, group // across * TILE)
        for rows, batch, group in zip(gathered, batches, groups, strict=True)
    ]
    planes = torch.cat(blended).index_select(0, order.argsort()).view(down, across, TILE, TILE, 5)
    return planes.permute(4, 0, 2, 1, 3).reshape(5, down * TILE, across * TILE)[:, :height, :width]


def allocate(splats: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The planes, then for each pixel the light left and how far down its tile's list it went."""
    size = arguments[-1], arguments[-2]
    return splats.new_empty((5, *size)), splats.new_empty(size), splats.new_empty(size, dtype=torch.int32)


_BAD_LISTS = "the tiles' lists disagree with the splats"
_forward_kernel = Kernel("ha_gaussian_blend_forward", _BAD_LISTS)
_backward_kernel = Kernel("ha_gaussian_blend_backward", _BAD_LISTS)


def _run_on_cpu(kernel: Kernel, tensors: Tensors, arguments: Sequence[Any]) -> None:
    splats, colors, offsets, ids, width, height = arguments
    inputs = [t.contiguous() for t in (splats, colors, offsets, ids)]
    kernel(struct(*(t.data_ptr() for t in inputs), len(splats), len(ids), width, height), *tensors)


def _cpu_forward(outputs: Tensors, *arguments: Any) -> None:
    _run_on_cpu(_forward_kernel, outputs, arguments)


def _cpu_backward(grad: Tensor, stash: Tensors, needs: Needs, *arguments: Any) -> Grads:
    splats, colors, offsets, ids, _, _ = arguments
    scratch = grad.new_empty((len(ids), 10)), offsets.new_empty(len(offsets))  # `sums` and `taken`
    results = splats.new_zeros(splats.shape), colors.new_zeros(colors.shape)
    _run_on_cpu(_backward_kernel, [*(t.contiguous() for t in (grad, *stash)), *scratch, *results], arguments)
    return results


#: Binds csrc/perception/gaussian_blend.cpp, which has the formulas at its top.
cpu = Kernels(_cpu_forward, _cpu_backward)
blend = Operator(
    "gaussian_blend", reference, allocate, cpu, stash=2, dtypes=(torch.float32,), gathers=True, opaque=True
)
