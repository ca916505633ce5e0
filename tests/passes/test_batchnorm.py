import copy

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import hyperacc
from hyperacc import outcomes
from hyperacc.ops.layers.syncbn import training
from tests.helpers import assert_matches, close, feature, only, ran, randomized, with_twin

CLASSES = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
SHAPES = st.builds(
    lambda batch, channels, rest: (batch, channels, *rest),
    st.integers(8, 40),
    st.integers(1, 70),
    st.lists(st.integers(1, 7), max_size=3),
)
SETTINGS = st.fixed_dictionaries(
    {"momentum": st.sampled_from([0.1, None]), "affine": st.booleans(), "track_running_stats": st.booleans()}
)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 3 else x


@given(SHAPES, SETTINGS, st.sampled_from(list(TOLERANCE)), st.booleans())
@example((1, 2, 4099), {}, torch.float32, False)
@example((3, 130, 41, 37), {}, torch.float32, True)
def test_two_steps_match_float64(shape, settings, dtype, last):
    hyperacc.undo(), outcomes.begin()
    layer = randomized(CLASSES[len(shape)](shape[1], **settings))
    exact = copy.deepcopy(layer).double()
    only(layer, batchnorm=True)
    for x, grad in (torch.randn(2, 2, *shape) * 2 + 1).to(dtype):
        x = (channels_last(x) if last else x).requires_grad_()
        results = []
        for model, given_x in ((layer, x), (exact, x.double())):
            y = model(given_x)
            results.append(
                [y, *torch.autograd.grad(y, (x, *model.parameters()), grad.to(y)), *model.buffers()]
            )
        assert (results[0][0].dtype, results[0][0].stride()) == (dtype, x.stride())
        for got, want in zip(*results, strict=True):
            close(got.double(), want.double(), TOLERANCE[dtype])
    assert ran("batchnorm")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("channels", [1, 19, 32])
def test_a_16_bit_layer_matches_float64(dtype, channels):
    layer = randomized(nn.BatchNorm2d(channels)).to(dtype)
    exact = copy.deepcopy(layer).double()
    only(layer, batchnorm=True)
    x, grad = torch.randn(2, 6, channels, 5, 5).to(dtype)
    results = []
    for model, given_x in ((layer, x), (exact, x.double())):
        y = model(given_x)
        results.append([y, *torch.autograd.grad(y, [*model.parameters()], grad.to(y)), *model.buffers()])
    for got, want in zip(*results, strict=True):
        close(got.double(), want.double(), TOLERANCE[dtype])
    assert feature("batchnorm")["calls"] == 2


def test_strided_parameters_and_statistics_are_left_to_torch():
    model, stock = with_twin(nn.BatchNorm1d(3), batchnorm=True)
    x = torch.randn(9, 3)
    for layer in (model, stock):
        layer.running_var, layer.weight = torch.arange(6.0)[::2], nn.Parameter(torch.arange(6.0)[1::2])
    assert_matches(model, stock, lambda m: m(x))
    assert torch.equal(model.running_var, stock.running_var)


@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.parametrize("last", [False, True])
def test_the_variance_survives_a_large_mean_an_outlier_and_a_constant(backend, last):
    if backend == "triton":
        pytest.importorskip("triton")
    x = torch.randn(6, 4, 40, 40) + torch.tensor([1e4, -3e3, 0, 0]).view(4, 1, 1)
    x[0, 2, 0, 0], x[:, 3] = 1e4, 0.7
    x = x.cuda() if backend == "triton" and torch.cuda.is_available() else x
    layer = nn.BatchNorm2d(4, momentum=1.0, device=x.device)
    training.step(layer, channels_last(x) if last else x, backend)
    torch.testing.assert_close(layer.running_var, x.double().var((0, 2, 3)).float(), rtol=5e-5, atol=1e-12)


def test_a_nan_stays_in_its_channel():
    x = torch.randn(9, 3)
    layer = only(nn.BatchNorm1d(3), batchnorm=True)
    layer(x)
    x[4, 1] = torch.nan
    assert layer(x).isnan().all(0).tolist() == layer.running_var.isnan().tolist() == [False, True, False]
    assert ran("batchnorm")


def test_in_place_activations_a_shared_layer_checkpointing_and_a_gradient_penalty():
    norm = nn.BatchNorm2d(4)
    layers = nn.Conv2d(3, 4, 1), norm, nn.SiLU(inplace=True), norm, nn.Tanh()
    model, stock = with_twin(randomized(nn.Sequential(*layers)), batchnorm=True)
    x = torch.randn(3, 3, 5, 5, requires_grad=True)
    assert_matches(model, stock, lambda m: checkpoint(m, x, use_reentrant=False), 1e-4)
    assert_matches(
        model, stock, lambda m: torch.autograd.grad(m(x).sin().sum(), x, create_graph=True)[0], 1e-4
    )
    assert ran("batchnorm")


def test_a_layer_that_also_takes_torchs_path_before_backward():
    model, stock = with_twin(nn.BatchNorm1d(3), batchnorm=True)
    x = torch.randn(9, 6)
    assert_matches(model, stock, lambda m: m(x[:, :3]) + m(x[:, 3:].contiguous()))
    assert feature("batchnorm")["calls"] == 2  # the second call, forward and backward


def test_two_values_in_a_channel_are_no_fault():
    only(nn.BatchNorm1d(3), batchnorm=True)(torch.randn(2, 3))
    assert ran("batchnorm")


@pytest.mark.parametrize(
    ("shape", "message"),
    [((1, 3, 1, 1), "more than 1 value"), ((4, 3, 5), "expected 4D"), ((4, 1, 5, 5), "should contain")],
)
def test_the_users_error_passes_even_after_good_calls(shape, message):
    layer = only(nn.BatchNorm2d(3, affine=False), batchnorm=True)
    layer(torch.randn(4, 3, 5, 5))
    with pytest.raises((ValueError, RuntimeError), match=message):
        layer(torch.randn(shape))
