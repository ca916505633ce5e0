import math
import sys

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from hyperacc import ops
from hyperacc.hardware.backends import use_backend
from hyperacc.ops.core.samples import Maker
from hyperacc.ops.perception.sparse_conv.samples import sites
from tests.helpers import DEVICES, agree, close, feature, on_threads, only, ran


def dense(features, indices, shape):
    """[2, C, *shape]"""
    return (
        features.new_zeros(2, *shape, features.shape[1])
        .index_put(tuple(indices.long().T), features)
        .movedim(4, 1)
    )


def at(volume, indices):
    return volume.movedim(1, 4)[tuple(indices.long().T)]


def convolve(volume, weight, *settings, transposed=False, extra=0):
    stride, padding, dilation = settings
    if transposed:
        return functional.conv_transpose3d(
            volume, weight.permute(3, 4, 0, 1, 2), None, stride, padding, extra, 1, dilation
        )
    return functional.conv3d(volume, weight.permute(4, 3, 0, 1, 2), None, *settings)


def per_axis(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


@settings(max_examples=100)
@given(
    st.sampled_from(["submanifold", "strided", "transposed", "inverse"]),
    st.integers(0, 40),
    st.tuples(st.integers(1, 20), st.integers(1, 85)),
    st.tuples(per_axis(1, 3), per_axis(1, 3), per_axis(0, 2), per_axis(1, 2)),
    st.sampled_from(["cpu", "cpu", "reference"]),
)
def test_property_equals_dense_convolution_in_float64(kind, count, channels, geometry, backend):
    (kernel, stride, padding, dilation), shape = geometry, (5, 7, 6)
    make, flags = Maker(torch.float32, seed=count), {"submanifold": kind == "submanifold"}
    if kind == "submanifold":
        stride, padding = (1, 1, 1), tuple(k // 2 * d for k, d in zip(kernel, dilation, strict=True))
    indices, transposed, inverse = sites(make, count, (2, *shape)), kind == "transposed", kind == "inverse"
    with use_backend(backend):
        found = ops.sparse_conv_pairs(indices, shape, *geometry, **flags, transposed=transposed)
    ones = dense(torch.ones(count, 1), indices, shape), torch.ones(*kernel, 1, 1)
    reached = convolve(*ones, stride, padding, dilation, transposed=transposed)[:, 0]
    if kind == "submanifold":
        assert torch.equal(found.indices, indices)
    else:
        assert (found.indices.tolist(), found.spatial_shape) == (
            reached.nonzero().tolist(),
            reached.shape[1:],
        )
    assert torch.equal((found.pairs >= 0).sum(2).T, found.counts.long().expand(2, -1))
    source, target = (found.indices, indices) if inverse else (indices, found.indices)

    def expected(features, weight):
        volume = dense(features, source, found.spatial_shape if inverse else shape)
        extra = [s - 1 if inverse else 0 for s in stride]
        return at(
            convolve(
                volume, weight, stride, padding, dilation, transposed=transposed or inverse, extra=extra
            ),
            target,
        )

    def actual(features, weight):
        return ops.sparse_conv(features, weight, found.pairs, found.counts, len(target), inverse)

    with use_backend(backend):
        agree(actual, expected, make(len(source), channels[0]), make(*kernel, *channels))


@pytest.mark.parametrize("channels", [(4, 16), (70, 130)])
def test_threads_share_the_rows_and_change_nothing(channels):
    make, shape = Maker(torch.float32), (6, 14, 14)
    indices, inputs = sites(make, 1300, (2, *shape)), (make(1300, channels[0]), make(3, 3, 3, *channels))

    def actual(*tensors):
        return ops.sparse_conv(*tensors, *ops.sparse_conv_pairs(indices, shape, submanifold=True)[1:3], 1300)

    def results():
        return (y := actual(*inputs)), *torch.autograd.grad(y.square().sum(), inputs)

    assert all(map(torch.equal, results(), on_threads(3, results)))
    agree(actual, lambda x, weight: at(convolve(dense(x, indices, shape), weight, 1, 1, 1), indices), *inputs)


def test_the_grid_costs_nothing(device):
    side = 500_000  # a dense one would have 10^17 sites
    indices = torch.tensor(
        [[1, side - 1, side - 1, side - 1], [1, side - 1, side - 1, side - 2], [0, 0, 0, 0]]
    )
    found = ops.sparse_conv_pairs(indices.to(device), [side] * 3, (1, 1, 3), submanifold=True)
    ones = torch.ones(3, 1, device=device), torch.ones(1, 1, 3, 1, 1, device=device)
    assert ops.sparse_conv(*ones, found.pairs, found.counts, 3).flatten().tolist() == [2, 2, 1]
    strided = ops.sparse_conv_pairs(indices.to(device), [side] * 3, 2, 2)
    assert strided.indices.tolist() == [[0, 0, 0, 0], [1, *[side // 2 - 1] * 3]]
    with pytest.raises(ValueError, match="too many sites"):
        ops.sparse_conv_pairs(indices.to(device), [2**30] * 3)


@pytest.mark.parametrize("site", [[0, 3, 0, 0], [0, 0, -1, 0], [-1, 0, 0, 0], [0, 0, 0, 2**40]])
def test_a_site_outside_the_grid_is_named(device, site):
    with pytest.raises(IndexError, match=r"site 1 is .* outside a batch of 1 with shape \[3, 4, 5\]"):
        ops.sparse_conv_pairs(torch.tensor([[0, 0, 0, 0], site], device=device), (3, 4, 5))


@given(st.integers(0, 999), st.sampled_from([-1, 12, 13, 2**31 - 1, -(2**31)]), st.booleans(), st.booleans())
def test_property_a_bad_pair_or_count_raises_forward_and_backward(place, value, is_count, inverse):
    make = Maker(torch.float32)
    _, pairs, counts, _ = ops.sparse_conv_pairs(sites(make, 12, (1, 2, 3, 3)), (2, 3, 3), 2, submanifold=True)
    position = place % len(counts)
    assume(counts[position] and not (is_count and value == 12))
    features, weight = make(12, 3), make(2, 2, 2, 3, 5)
    result = ops.sparse_conv(features, weight, pairs, counts, 12, inverse)
    if is_count:
        counts.data[position] = value
    else:
        pairs.data[position, place // 8 % 2, place // 16 % int(counts[position])] = value
    message = "counts must be from 0 to 12" if is_count else f"of position {position} names row {value}, but"
    for wanted in (features, weight):
        with pytest.raises(IndexError, match=message):
            torch.autograd.grad(result.sum(), wanted, retain_graph=True)
    for backend, device in DEVICES.items():
        with use_backend(backend), pytest.raises(IndexError, match=message):
            ops.sparse_conv(*(t.to(device) for t in (features, weight, pairs, counts)), 12, inverse)


def test_pairs_of_another_kernel_or_features_of_another_width():
    _, *found, _ = ops.sparse_conv_pairs(torch.zeros(1, 4).int(), (3, 3, 3))
    with pytest.raises(ValueError, match=r"needs int32 pairs \[8, 2, P\]"):
        ops.sparse_conv(torch.ones(1, 2), torch.ones(2, 2, 2, 2, 4), *found, 1)
    with pytest.raises(ValueError, match=r"weight must be \[\*kernel, 5, out\]"):
        ops.sparse_conv(torch.ones(1, 5), torch.ones(3, 3, 3, 2, 4), *found, 1)


# mmcv's layers

SHAPE = [5, 8, 7]


@pytest.mark.parametrize("count", [50, 0])
@pytest.mark.parametrize("autocast", [False, True])
def test_mmcvs_layers_down_and_up_again(mmcv_ops, count, autocast):
    make = Maker(torch.float32)
    indices = sites(make, count, (2, *SHAPE))
    layers = [
        mmcv_ops.SubMConv3d(4, 16, 3, dilation=2, bias=False),
        mmcv_ops.SparseConv3d(16, 32, 3, 2, (0, 1, 1), bias=False, indice_key="down"),
        mmcv_ops.SparseInverseConv3d(32, 8, 3, "down", bias=False),
    ]

    def actual(features, *_):
        with torch.autocast("cpu", enabled=autocast):
            return mmcv_ops.SparseSequential(*layers)(
                mmcv_ops.SparseConvTensor(features, indices, SHAPE, 2)
            ).features

    def expected(features, same, down, up):
        features = at(convolve(dense(features, indices, SHAPE), same, 1, 2, 2), indices)
        coarse = convolve(dense(features, indices, SHAPE), down, 2, (0, 1, 1), 1)
        return at(convolve(coarse, up, 2, (0, 1, 1), 1, transposed=True, extra=1), indices)

    agree(actual, expected, make(count, 4), *(layer.weight for layer in layers))
    assert not count or (ran("sparse_conv") and feature("sparse_conv")["calls"] == 5)


@pytest.mark.parametrize(
    ("first", "second"), [((1, 3, 3), (3, 1, 3)), ((1, 3, 3), (3, 3, 3)), ((3, 1, 1), (1, 3, 3))], ids=str
)
def test_a_layer_takes_the_pairs_of_an_earlier_one_with_its_key(mmcv_ops, first, second):
    """As in Cylinder3D. The weight's first positions then stand for those of the earlier kernel."""
    make = Maker(torch.float32)
    indices = sites(make, 120, (2, *SHAPE))
    layers = [mmcv_ops.SubMConv3d(4, 4, kernel, bias=False, indice_key="key") for kernel in (first, second)]

    def actual(features, *_):
        tensor = mmcv_ops.SparseConvTensor(features, indices, SHAPE, 2)
        return mmcv_ops.SparseSequential(*layers)(tensor).features

    def expected(features, *weights):
        for weight in weights:
            used = weight.flatten(0, 2)[: math.prod(first)].unflatten(0, first)
            volume = convolve(dense(features, indices, SHAPE), used, 1, [k // 2 for k in first], 1)
            features = at(volume, indices)
        return features

    agree(actual, expected, make(120, 4), *(layer.weight for layer in layers))
    assert ran("sparse_conv")


def test_a_kernel_that_is_too_small_for_the_shared_pairs_is_rejected_as_in_mmcv(mmcv_ops):
    layers = [mmcv_ops.SubMConv3d(2, 2, kernel, indice_key="key") for kernel in (3, (1, 3, 3))]
    tensor = mmcv_ops.SparseConvTensor(torch.ones(1, 2), torch.ones(1, 4).int(), SHAPE, 2)
    with pytest.raises(ValueError, match=r"needs int32 pairs \[9, 2, P\]"):
        mmcv_ops.SparseSequential(*layers)(tensor)


def test_repeated_sites_each_keep_their_own_features_as_in_mmcv(mmcv_ops):
    layer, features = mmcv_ops.SubMConv3d(2, 3, 3, bias=False), torch.randn(2, 2)
    result = layer(mmcv_ops.SparseConvTensor(features, torch.ones(2, 4).int(), SHAPE, 2)).features
    close(result, features @ layer.weight[1, 1, 1])


def test_a_batch_size_that_is_too_small_is_named_and_costs_later_calls_nothing(mmcv_ops):
    layer, features, indices = mmcv_ops.SubMConv3d(2, 3, 3), torch.randn(1, 2), torch.ones(1, 4).int()
    with pytest.raises(IndexError, match="outside a batch of 1"):
        layer(mmcv_ops.SparseConvTensor(features, indices, SHAPE, 1))
    layer(mmcv_ops.SparseConvTensor(features, indices, SHAPE, 2))
    assert feature("sparse_conv")["calls"] == 2


#: Like mmcv's CUDA kernels, it lists pairs in an order of its own, and does not centre a dilated submanifold.
BUILT = """
import itertools, torch

def get_indice_pairs_3d_forward(indices, batch, out_shape, shape, kernel, stride, pad, dilation, *flags):
    rows = {tuple(site): row for row, site in enumerate(indices.tolist())}
    pairs, counts = torch.full((27, 2, len(rows)), -1).int(), torch.zeros(27).int()
    positions = enumerate(itertools.product(range(3), repeat=3))
    for (k, taps), (site, row) in itertools.product(positions, rows.items()):
        reached = site[0], *(p + 1 - tap * d for p, tap, d in zip(site[1:], taps, dilation))
        if reached in rows:
            pairs[k, :, counts[k]] = torch.tensor([row, rows[reached]])
            counts[k] += 1
    return indices, pairs, counts

def indice_conv_forward(features, filters, pairs, counts, rows, inverse, submanifold):
    filters = filters.flatten(0, 2)
    result = features @ filters[counts.argmax()]
    for k in set(range(27)) - {int(counts.argmax())}:
        sources, targets = pairs[k, :, : counts[k]]
        result = result.index_add(0, targets, features[sources] @ filters[k])
    return result

def indice_conv_backward(features, filters, grad, *rest):
    with torch.enable_grad():
        inputs = [t.detach().requires_grad_() for t in (features, filters)]
        return torch.autograd.grad(stock(*inputs, *rest[:2], len(grad), *rest[2:]), inputs, grad)

stock = indice_conv_forward
"""


@pytest.mark.parametrize("dilation", [1, 2])
def test_a_built_extension_is_replaced_and_keeps_its_results(monkeypatch, dilation):
    built, stock = type(sys)("mmcv._ext"), {}
    exec(BUILT, vars(built)), exec(BUILT, stock)
    monkeypatch.setitem(sys.modules, "mmcv._ext", built)
    only(nn.Identity(), sparse_conv=True)
    make = Maker(torch.float32)
    indices, tensors = (
        sites(make, 90, (1, *SHAPE)),
        (make(90, 4, grad=False), make(3, 3, 3, 4, 6, grad=False)),
    )

    def step(functions):
        geometry = SHAPE, SHAPE, [3] * 3, [1] * 3, [0] * 3, [dilation] * 3, [0] * 3, 1, 0
        _, *pairs = functions["get_indice_pairs_3d_forward"](indices, 1, *geometry)
        result = functions["indice_conv_forward"](*tensors, *pairs, 90, 0, 1)
        return result, *functions["indice_conv_backward"](*tensors, result, *pairs, 0, 1)

    for got, want in zip(step(vars(built)), step(stock), strict=True):
        close(got, want)
    assert ran("sparse_conv") and feature("sparse_conv")["calls"] == 3 - dilation
