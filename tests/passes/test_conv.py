import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

import hyperacc
from hyperacc import outcomes
from hyperacc.guard import probe
from hyperacc.ops.layers.conv import targets as conv
from hyperacc.ops.layers.conv.kernels import Depthwise, Direct, Pointwise
from hyperacc.ops.layers.conv.winograd import Winograd
from tests.helpers import (
    agree,
    as_stock,
    assert_matches,
    close,
    feature,
    on_threads,
    only,
    ran,
    routed,
    with_twin,
)


def pair(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


channels, wide = st.integers(16, 70), st.integers(32, 70)
LAYERS = st.one_of(
    st.builds(nn.Conv2d, channels, channels, st.just(1), pair(1, 3), bias=st.booleans()),
    st.builds(nn.Conv2d, channels, channels, st.just(3), padding=pair(0, 2), bias=st.booleans()),
    st.builds(nn.Conv2d, wide, wide, pair(1, 5), pair(1, 3), pair(0, 3)),
    st.builds(
        lambda c, *rest: nn.Conv2d(c, c, *rest, groups=c), channels, pair(1, 5), pair(1, 3), pair(0, 3)
    ),
)


@given(LAYERS, st.integers(1, 3), pair(5, 14), st.booleans())
def test_each_route_matches_float64_and_has_torchs_strides(layer, batch, size, last):
    hyperacc.undo(), outcomes.begin()
    exact = copy.deepcopy(layer).double()
    x = torch.randn(batch, layer.in_channels, *size)
    x = (x.to(memory_format=torch.channels_last) if last else x).requires_grad_()
    stock = probe.evaluate(lambda x, _: layer(x), (x, layer.weight))
    ours, theirs = only(layer, conv=True)(x), exact(x.double())
    grad = torch.randn(ours.shape)
    close(ours.double(), theirs)
    grads = (
        torch.autograd.grad(y, (x, *m.parameters()), grad.to(y)) for y, m in ((ours, layer), (theirs, exact))
    )
    for got, want in zip(*grads, strict=True):
        close(got, want.float())
    results = probe.evaluate(lambda x, _: layer(x), (x, layer.weight))
    assert [t.squeeze().stride() for t in results] == [t.squeeze().stride() for t in stock]
    assert ours.stride() == stock[0].stride()
    assert ran("conv")


@given(st.just(Direct), pair(1, 40), pair(1, 4), pair(1, 4), pair(0, 5), pair(4, 9))
@example(Direct, (530, 410), (1, 1), (1, 1), (0, 0), (3, 2))  # several blocks of terms and of channels
@example(Direct, (270, 200), (3, 3), (2, 2), (1, 1), (1, 2))  # kernel positions that reach only padding
@example(Direct, (5, 7), (2, 1), (1, 1), (0, 0), (47, 45))  # several splits of pixels
@example(Pointwise, (9, 5), (1, 1), (2, 3), (0, 0), (7, 8))
@example(Winograd, (150, 139), (3, 3), (1, 1), (1, 1), (5, 3))
@example(Winograd, (17, 50), (3, 3), (1, 1), (0, 2), (41, 38))
@example(Depthwise, (37, 37), (3, 5), (2, 1), (1, 2), (30, 31))
def test_kernels_match_float64_on_any_number_of_threads(cls, widths, kernel, stride, padding, size):
    groups = widths[0] if cls is Depthwise else 1
    x = torch.randn(3, widths[0], *size, requires_grad=True)
    weight = torch.randn(widths[1], widths[0] // groups, *kernel, requires_grad=True)
    hyperacc.undo(), outcomes.begin()
    _kept = routed(conv=True)

    def ours(x, weight):
        with mock.patch.object(conv, "kernel_for", lambda _: cls):
            y = F.conv2d(x, weight, None, stride, padding, 1, groups)
            return [y, *torch.autograd.grad(y, (x, weight), y.detach().float().cos().to(y))]

    alone, shared = (on_threads(count, lambda: ours(x, weight)) for count in (1, 3))
    assert feature("conv")["calls"] == 4
    y = F.conv2d(x.double(), weight.double(), None, stride, padding, 1, groups)
    for got, want in zip(
        alone, [y, *torch.autograd.grad(y, (x, weight), alone[0].detach().cos().double())], strict=True
    ):
        close(got, want.float(), 2e-5)
    for got, want in zip(shared, alone, strict=True):
        close(got, want, 1e-5 if cls is Pointwise else 0)  # torch's products do depend on the threads


def test_a_resnet_block_with_in_place_activations_and_a_gradient_penalty():
    layers = nn.Conv2d(3, 16, 1), nn.SiLU(inplace=True), nn.Conv2d(16, 16, 3), nn.Conv2d(16, 16, 3, groups=16)
    model, stock = with_twin(nn.Sequential(*layers), conv=True, channels_last=True)
    x = torch.randn(2, 3, 9, 9, requires_grad=True)
    assert_matches(model, stock, lambda m: m(x).view(-1))
    assert_matches(model, stock, lambda m: torch.autograd.grad(m(x).square().sum(), x, create_graph=True)[0])
    assert ran("conv")


@pytest.mark.parametrize("last", [False, True])
def test_a_batch_taken_in_parts_matches_float64(last, monkeypatch):
    monkeypatch.setattr(conv, "_SCRATCH", 20_000)
    x = torch.randn(5, 16, 9, 9).to(memory_format=torch.channels_last if last else torch.contiguous_format)
    _kept = routed(conv=True)
    agree(F.conv2d, F.conv2d, *(t.requires_grad_() for t in (x, torch.randn(17, 16, 3, 3), torch.randn(17))))
    assert feature("conv")["calls"] == 2


def holed(*shape):
    mask = torch.ones(shape)
    mask[..., 3:9, 2:10] = 0
    return mask


def poisoned(value):
    x = torch.randn(2, 16, 14, 14)
    x[1, 3, 6, 5] = value
    return x


SPECIAL = {
    "a count of valid pixels": lambda: (holed(2, 16, 14, 14), torch.ones(16, 16, 3, 3)),
    "a hole": lambda: (holed(2, 16, 14, 14) * torch.randn(2, 16, 14, 14), torch.randn(16, 16, 3, 3)),
    "a causal filter": lambda: (torch.randn(2, 16, 14, 14), torch.randn(16, 16, 3, 3).tril(-1)),
    "nan": lambda: (poisoned(torch.nan), torch.randn(16, 16, 3, 3)),
    "infinity": lambda: (poisoned(torch.inf), torch.randn(16, 16, 3, 3)),
}


@pytest.mark.parametrize("case", SPECIAL)
def test_zeros_whole_numbers_nan_and_infinity_stay_where_stock_has_them(case):
    tensors = [t.requires_grad_() for t in SPECIAL[case]()]

    def run():
        return probe.evaluate(lambda *t: F.conv2d(*t, padding=1), tensors, lambda ys: [holed(*ys[0].shape)])

    _kept = routed(conv=True)
    for got, want in zip(run(), as_stock(run), strict=True):
        for kind in (torch.isnan, torch.isposinf, torch.isneginf, lambda t: t == 0):
            assert torch.equal(kind(got), kind(want))
        assert case != "a count of valid pixels" or torch.equal(got, want)
    assert feature("conv")["calls"] == 2


def test_a_layer_edited_after_the_swap_keeps_its_new_meaning():
    model, stock = with_twin(nn.Conv2d(16, 16, 3), conv=True, channels_last=True)
    assert_matches(model, stock, lambda m: m(torch.randn(2, 16, 9, 9)))
    model.dilation = stock.dilation = (2, 2)
    assert_matches(model, stock, lambda m: m(torch.randn(2, 16, 9, 9)))
    assert feature("conv")["calls"] == 2


@pytest.mark.parametrize("shape", [(2, 17, 9, 9), (2, 16, 40, 2)])
def test_the_users_shape_error_passes_even_after_good_calls(shape):
    model = only(nn.Conv2d(16, 16, 3, groups=16), conv=True, channels_last=True)
    model(torch.randn(2, 16, 9, 9))
    with pytest.raises(RuntimeError, match=r"channels|Kernel size"):
        model(torch.randn(shape))
