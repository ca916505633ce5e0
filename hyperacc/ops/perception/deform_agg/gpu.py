"""Deformable aggregation in Triton. A program takes one anchor, with its channels as [groups, width]."""

import triton
import triton.language as tl
from torch import Tensor

from hyperacc.ops.core import launch
from hyperacc.ops.core.operator import Grads, Needs, Tensors
from hyperacc.ops.perception.bilinear_gpu import assert_levels_fit, cell, corner, load_level


@triton.jit
def _aggregate(
    Features, Shapes, Starts, Locations, Weights, Out, DFeatures, DLocations, DWeights,
    rows, anchors, points, cameras, levels, groups, each,
    BACKWARD: tl.constexpr, GROUPS: tl.constexpr, EACH: tl.constexpr,
):  # fmt: skip
    """`Out` is the result, or in backward its gradient. The other gradients arrive zeroed."""
    anchor = tl.program_id(0).to(tl.int64)
    group, within = tl.arange(0, GROUPS), tl.arange(0, EACH)[None, :]
    channel, channels = group[:, None] * each + within, groups * each
    mask = (group[:, None] < groups) & (within < each)
    total = tl.zeros((GROUPS, EACH), tl.float32)
    if BACKWARD:
        total = tl.load(Out + anchor * channels + channel, mask, other=0.0)
    for view in range(points * cameras):
        at = anchor * points * cameras + view
        x, y = tl.load(Locations + 2 * at), tl.load(Locations + 2 * at + 1)
        if (x > 0) & (x < 1) & (y > 0) & (y < 1):
            d_x = tl.zeros((GROUPS,), tl.float32)
            d_y = tl.zeros((GROUPS,), tl.float32)
            for level in range(levels):
                height, width, start = load_level(Shapes, Starts, view % cameras * levels + level, rows)
                left, across = cell(x, width)
                top, down = cell(y, height)
                weight_at = (at * levels + level) * groups + group
                weight = tl.load(Weights + weight_at, group < groups, other=0.0)
                d_weight = tl.zeros((GROUPS,), tl.float32)
                for k in tl.static_range(4):
                    row, inside, share_x, share_y = corner(left, top, across, down, height, width, k)
                    offset = (anchor // anchors * rows + start + row) * channels + channel
                    # Triton 3.9's interpreter cannot broadcast a scalar condition into a mask.
                    live = mask & (channel < tl.where(inside, channels, 0))
                    value = tl.load(Features + offset, live, other=0.0)
                    share = (weight * share_x * share_y)[:, None]
                    if BACKWARD:
                        tl.atomic_add(DFeatures + offset, share * total, live, sem="relaxed")
                        dot = tl.sum(value * total, 1)
                        d_weight += dot * share_x * share_y
                        d_x += dot * weight * (share_y * width * (k % 2 * 2 - 1))
                        d_y += dot * weight * (share_x * height * (k // 2 * 2 - 1))
                    else:
                        total += share * value
                if BACKWARD:
                    tl.store(DWeights + weight_at, d_weight, group < groups)
            if BACKWARD:
                tl.store(DLocations + 2 * at, tl.sum(d_x, 0))
                tl.store(DLocations + 2 * at + 1, tl.sum(d_y, 0))
    if not BACKWARD:
        tl.store(Out + anchor * channels + channel, total, mask)


def _run(inputs: Tensors, outputs: Tensors, backward: bool) -> None:
    features, shapes, starts, _, weights = inputs
    (batch, rows, channels), (_, anchors, *counts, groups) = features.shape, weights.shape
    blocks = {"GROUPS": launch.next_power_of_2(groups), "EACH": launch.next_power_of_2(channels // groups)}
    assert_levels_fit(shapes, starts, rows)
    launch.run(
        _aggregate,
        (batch * anchors,),
        *(t.contiguous() for t in inputs),
        *outputs,
        *(rows, anchors, *counts, groups, channels // groups),
        BACKWARD=backward,
        **blocks,
        num_warps=launch.warps(blocks["GROUPS"] * blocks["EACH"], 4),
    )


def forward(outputs: Tensors, *inputs: Tensor) -> None:
    _run(inputs, [outputs[0]] * 4, backward=False)


def backward(grad: Tensor, stash: Tensors, needs: Needs, *inputs: Tensor) -> Grads:
    features, _, _, locations, weights = inputs
    d_features, d_locations, d_weights = (t.new_zeros(t.shape) for t in (features, locations, weights))
    _run(inputs, [grad.contiguous(), d_features, d_locations, d_weights], backward=True)
    return d_features, None, None, d_locations, d_weights
