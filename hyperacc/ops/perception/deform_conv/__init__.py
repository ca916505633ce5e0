"""mmcv's modulated deformable convolution (DCNv2), served by torchvision's kernels on every device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hyperacc.compat.torchvision import deform_conv_backward
from hyperacc.ops.core.arguments import PerAxis, constant, described, per_axis, widened
from hyperacc.ops.core.operator import Grads, Kernels, Needs, Operator, Tensors

__all__ = ["modulated_deform_conv2d"]


def positions(offset: Tensor, kernel: Sequence[int], *settings: list[int]) -> Tensor:
    """The row and the column of each sample, [B, offset groups, taps, 2, H, W]."""
    stride, padding, dilation = constant(settings, offset.device)
    taps = torch.cartesian_prod(*(torch.arange(size, device=offset.device) for size in kernel))
    axes = (torch.arange(size, device=offset.device) for size in offset.shape[2:])
    pixels = torch.stack(torch.meshgrid(*axes, indexing="ij"))
    origins = taps * dilation - padding
    starts = origins[..., None, None] + pixels * stride[:, None, None]
    return offset.unflatten(1, (-1, len(taps), 2)) + starts


def _is_near(x: Tensor, places: Tensor) -> Tensor:
    """False for a sample that is a whole pixel or more off the image. It has no value, and no slope."""
    size = constant(x.shape[2:], x.device)[:, None, None]
    return ((places > -1) & (places < size)).all(3, keepdim=True)


def reference(
    x: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
) -> Tensor:
    places = positions(offset, weight.shape[2:], stride, padding, dilation)
    near = _is_near(x, places)
    rows, columns = torch.where(near, places, 0).flatten(4).transpose(2, 3).flatten(3).chunk(2, 2)
    top, left = rows.detach().floor(), columns.detach().floor()
    # With a border of zeros, as [B, offset groups, channels, pixels].
    maps = torch.nn.functional.pad(x, (1, 1, 1, 1)).flatten(2).unflatten(1, (places.shape[1], -1))
    corner = ((top.long() + 1) * (x.shape[3] + 2) + left.long() + 1).expand(-1, -1, maps.shape[2], -1)
    samples = sum(
        maps.gather(3, corner + down * (x.shape[3] + 2) + across) * (row_share * column_share)
        for down, row_share in enumerate((1 - (rows - top), rows - top))
        for across, column_share in enumerate((1 - (columns - left), columns - left))
    )
    samples = samples * (mask.reshape(near.shape) * near).flatten(2)[:, :, None]
    groups, depth = x.shape[1] // weight.shape[1], weight.shape[1:].numel()
    patches = samples.reshape(len(x), groups, depth, offset.shape[2] * offset.shape[3])
    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
        result = weight.reshape(groups, -1, depth) @ patches
    return result.flatten(1, 2).unflatten(2, offset.shape[2:]) + bias[:, None, None]


def allocate(x: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, *_: object) -> Tensors:
    return (x.new_empty((x.shape[0], weight.shape[0], *offset.shape[2:])),)


def _forward(
    outputs: Tensors, x: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor, *settings: Any
) -> None:
    from torchvision.ops import deform_conv2d

    outputs[0].copy_(deform_conv2d(x, offset, weight, bias, *settings, mask))


def _backward(grad: Tensor, stash: Tensors, needs: Needs, *arguments: Any) -> Grads:
    x, offset, mask, weight, bias, stride, padding, dilation = arguments
    places = positions(offset, weight.shape[2:], stride, padding, dilation)
    groups = x.shape[1] // weight.shape[1], places.shape[1]
    d_x, d_weight, d_offset, d_mask, d_bias = deform_conv_backward(
        grad, x, weight, offset, mask, bias, *stride, *padding, *dilation, *groups
    )
    # torchvision gives a sample at exactly -1 a slope. With padding, zero offsets put a whole border there.
    d_offset = torch.where(_is_near(x, places), d_offset.reshape(places.shape), 0).flatten(1, 3)
    return [t.contiguous() for t in (d_x, d_offset, d_mask, d_weight, d_bias)]


operator = Operator(
    "modulated_deform_conv2d",
    reference,
    allocate,
    Kernels(_forward, _backward),
    dtypes=(torch.float32,),
    atomic=True,
    library="torchvision",
)


def prepare(
    x: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor | None, *settings: PerAxis
) -> list[Any]:
    """The operator's arguments, checked."""
    stride, padding, dilation = (
        list(per_axis(name, value, 2, least))
        for name, value, least in zip(("stride", "padding", "dilation"), settings, (1, 0, 1), strict=True)
    )
    if x.dim() != 4 or weight.dim() != 4 or not weight.numel() or not x.is_floating_point():
        raise ValueError(
            f"input and weight must be floating-point [B, C, H, W] and [out, C / groups, kH, kW], got "
            f"{described(x)} and {described(weight)}"
        )
    groups, rest = divmod(x.shape[1], weight.shape[1])
    if rest or not groups or len(weight) % groups:
        raise ValueError(f"a weight of {list(weight.shape)} does not fit {x.shape[1]} channels")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must be [{len(weight)}], got {described(bias)}")
    axes = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    size = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]
    taps = weight.shape[2:].numel()
    offset_groups = max(1, mask.shape[1] // taps) if mask.dim() == 4 else 1
    expected = [(len(x), each * offset_groups * taps, *size) for each in (2, 1)]
    if [offset.shape, mask.shape] != expected or x.shape[1] % offset_groups or min(size) < 1:
        raise ValueError(
            f"offset and mask must be {list(expected[0])} and {list(expected[1])}, with a number of groups "
            f"that divides {x.shape[1]} channels, got {list(offset.shape)} and {list(mask.shape)}"
        )
    x = widened(x)
    others = offset, mask, weight, weight.new_zeros(len(weight)) if bias is None else bias
    return [x, *(t.to(x.dtype) for t in others), stride, padding, dilation]


def modulated_deform_conv2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
) -> Tensor:
    """Modulated deformable convolution (DCNv2): each tap of the filter samples the input at a learned offset.

    - `input`: `[B, C, H, W]`.
    - `offset`: `[B, G * kH * kW * 2, H_out, W_out]`, the shift (dy, dx) of each tap, for G groups of
      channels.
    - `mask`: `[B, G * kH * kW, H_out, W_out]`, the factor of each tap's sample.
    - `weight`, `bias`: `[C_out, C / groups, kH, kW]` and `[C_out]`.
    - `stride`, `padding`, `dilation`: one number or a pair, as in `F.conv2d`.

    Returns `[B, C_out, H_out, W_out]` in the dtype of `input`, summed in at least float32. G and `groups`
    follow from the shapes.
    """
    return operator(*prepare(input, offset, mask, weight, bias, stride, padding, dilation)).to(input.dtype)
