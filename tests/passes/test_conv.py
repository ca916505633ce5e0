import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import hyperacc
from hyperacc import outcomes
from hyperacc.ops.routes import convolution
from tests.helpers import assert_matches, close, feature, only, ran, with_twin


def pair(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


channels = st.integers(16, 70)
LAYERS = st.one_of(
    st.builds(nn.Conv2d, channels, channels, st.just(1), pair(1, 3), bias=st.booleans()),
    st.builds(nn.Conv2d, channels, channels, st.just(3), padding=pair(0, 3), bias=st.booleans()),
    st.builds(
        lambda c, *rest: nn.Conv2d(c, c, *rest, groups=c), channels, pair(1, 5), pair(1, 3), pair(0, 3)
    ),
)


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(convolution, "_SMALLEST", 1)


@given(LAYERS, st.integers(1, 3), pair(5, 14))
def test_each_route_matches_float64(layer, batch, size):
    hyperacc.undo(), outcomes.begin()
    exact = copy.deepcopy(layer).double()
    x = torch.randn(batch, layer.in_channels, *size, requires_grad=True)
    ours, theirs = only(layer, conv=True, channels_last=True)(x), exact(x.double())
    grad = torch.randn(ours.shape)
    close(ours.double(), theirs)
    grads = (
        torch.autograd.grad(y, (x, *m.parameters()), grad.to(y)) for y, m in ((ours, layer), (theirs, exact))
    )
    for got, want in zip(*grads, strict=True):
        close(got, want.float())
    assert ran("conv")


def test_a_resnet_block_with_in_place_activations_and_a_gradient_penalty():
    layers = nn.Conv2d(3, 16, 1), nn.SiLU(inplace=True), nn.Conv2d(16, 16, 3), nn.Conv2d(16, 16, 3, groups=16)
    model, stock = with_twin(nn.Sequential(*layers), conv=True, channels_last=True)
    x = torch.randn(2, 3, 9, 9, requires_grad=True)
    assert_matches(model, stock, lambda m: m(x).view(-1))
    assert_matches(model, stock, lambda m: torch.autograd.grad(m(x).square().sum(), x, create_graph=True)[0])
    assert feature("conv")["calls"] == 6


def test_a_layer_edited_after_the_swap_keeps_its_new_meaning():
    model, stock = with_twin(nn.Conv2d(16, 16, 3), conv=True, channels_last=True)
    assert_matches(model, stock, lambda m: m(torch.randn(2, 16, 9, 9)))
    model.dilation = stock.dilation = (2, 2)
    assert_matches(model, stock, lambda m: m(torch.randn(2, 16, 9, 9)))
    assert feature("conv")["calls"] == 1


@pytest.mark.parametrize("shape", [(2, 17, 9, 9), (2, 16, 40, 2)])
def test_the_users_shape_error_passes_even_after_good_calls(shape):
    model = only(nn.Conv2d(16, 16, 3, groups=16), conv=True, channels_last=True)
    model(torch.randn(2, 16, 9, 9))
    with pytest.raises(RuntimeError, match=r"channels|Kernel size"):
        model(torch.randn(shape))
