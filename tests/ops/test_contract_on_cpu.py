"""What the kernels for images and audio must do. They exist only on CPU, where they stand in for torch's."""

import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

import hyperacc
from hyperacc import outcomes
from hyperacc.guard import probe
from hyperacc.hardware import native
from hyperacc.ops.core.samples import Maker
from hyperacc.ops.layers.norm_act import kernels
from hyperacc.ops.layers.norm_act.activations import IDENTITY, RELU, RELU6, Activation, Kind
from hyperacc.ops.layers.norm_act.excite import Excite
from hyperacc.ops.layers.norm_act.kernels import Norm
from hyperacc.ops.layers.norm_act.node import NormAct, Recipe
from hyperacc.ops.layers.transpose import in_layout
from tests.helpers import agree, as_stock, close, feature, on_threads, routed


def last(image):
    return image.detach().clone(memory_format=torch.channels_last).requires_grad_(image.requires_grad)


def layer_norm(x, *affine):
    return F.layer_norm(x, affine[0].shape if affine else x.shape[-1:], *affine)


def group_norm(x, *affine):
    return F.group_norm(x, 3, *affine)


def conv1d(stride=1, padding=0, groups=1):
    return functools.partial(F.conv1d, stride=stride, padding=padding, groups=groups)


def conv2d(stride=1, padding=0, groups=1):
    return functools.partial(F.conv2d, stride=stride, padding=padding, groups=groups)


def depthwise(kernel, stride, size, channels=37):
    def arguments(make):
        return last(make(2, channels, *size)), make(channels, 1, kernel, kernel), make(channels)

    return "conv", conv2d(stride, kernel // 2, channels), arguments


#: The feature, torch's function, and its tensors.
ROUTED = {
    "gelu": ("gelu", F.gelu, lambda make: [make.uniform(-15, 15, 70, 1001)]),
    "gelu, one value": ("gelu", F.gelu, lambda make: [make()]),
    "layer norm": ("layernorm", layer_norm, lambda make: (make(3, 400, 37), make(37), make(37))),
    "layer norm, two axes": ("layernorm", layer_norm, lambda make: (make(5, 90, 51), make(90, 51))),
    "layer norm, plain": ("layernorm", layer_norm, lambda make: [make.uniform(9, 11, 9, 96)]),
    "group norm": ("groupnorm", group_norm, lambda make: (make(2, 6, 4999), make(6), make(6))),
    "group norm, plain": ("groupnorm", group_norm, lambda make: [make.uniform(9, 11, 2, 9, 3, 5)]),
    "group norm, channels_last": (
        "groupnorm",
        group_norm,
        lambda make: (last(make(3, 21, 37, 31)), make(21), make(21)),
    ),
    "conv1d": ("conv", conv1d(2), lambda make: (make(2, 35, 301), make(40, 35, 3), make(40))),
    "conv1d, transposed input": ("conv", conv1d(), lambda make: (make(2, 50, 24).mT, make(17, 24, 1))),
    "conv1d, groups": ("conv", conv1d(1, 16, 3), lambda make: (make(2, 99, 20), make(96, 33, 32), make(96))),
    "conv1d, depthwise": ("conv", conv1d(1, 15, 20), lambda make: (make(2, 20, 45), make(20, 1, 31))),
    "conv1d, a waveform": ("conv", conv1d(5), lambda make: (make(2, 1, 9000, grad=False), make(70, 1, 10))),
    "stem": (
        "conv",
        conv2d(2, 3),
        lambda make: (make(3, 3, 61, 58, grad=False), make(70, 3, 7, 7), make(70)),
    ),
    "groups": ("conv", conv2d(2, 1, 2), lambda make: (last(make(2, 68, 9, 8)), make(66, 34, 3, 3), make(66))),
    "winograd": ("conv", conv2d(1, 1), lambda make: (last(make(2, 40, 9, 14)), make(33, 40, 3, 3), make(33))),
    **{
        f"depthwise {kernel} by {stride}, {size}": depthwise(kernel, stride, size)
        for kernel, stride in ((2, 1), (3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (7, 2), (3, 4))
        for size in ((4, 3), (19, 37))
    },
}
#: Without AVX2, these use torch's matrix product or convolution.
NEED_OUR_GEMM = {"conv1d, transposed input", "conv1d, a waveform", "stem"}


@pytest.mark.parametrize("case", ROUTED)
def test_a_route_matches_float64_on_any_threads_and_has_torchs_strides(case):
    if case in NEED_OUR_GEMM and not native.is_tuned():
        pytest.skip("our GEMM is not tuned for this instruction set")
    name, function, arguments = ROUTED[case]
    tensors = arguments(Maker(torch.float32))
    before, stock = [t.detach().clone() for t in tensors], probe.evaluate(function, tensors)
    _kept = routed(**{name: True})
    agree(function, function, *tensors, tolerance=2e-5)
    assert feature(name)["calls"] == 2
    alone, shared = (on_threads(count, lambda: probe.evaluate(function, tensors)) for count in (1, 3))
    assert [t.stride() for t in alone] == [t.stride() for t in stock]
    assert all(map(torch.equal, alone, shared)) and all(map(torch.equal, tensors, before))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("case", [case for case in ROUTED if "depthwise " not in case])
def test_a_route_spreads_values_that_are_not_finite_as_torch_does(case, value):
    name, function, arguments = ROUTED[case]
    tensors = arguments(Maker(torch.float32))
    tensors[0].detach()[(0,) * tensors[0].dim()] = value
    _kept = routed(**{name: True})
    ours, theirs = probe.evaluate(function, tensors), as_stock(probe.evaluate, function, tensors)
    assert [bool(t.isfinite().all()) for t in ours] == [bool(t.isfinite().all()) for t in theirs]
    assert torch.equal(ours[0].isfinite(), theirs[0].isfinite())


@pytest.mark.parametrize("case", ["gelu", "layer norm", "group norm", "group norm, channels_last", "conv1d"])
def test_a_route_has_a_second_derivative(case):
    name, function, arguments = ROUTED[case]

    def penalty(*tensors):
        return torch.autograd.grad(function(*tensors).tanh().sum(), tensors[0], create_graph=True)[0]

    tensors = arguments(Maker(torch.float32))
    _kept = routed(**{name: True})
    agree(penalty, penalty, *tensors, tolerance=2e-4)
    assert feature(name)["calls"] >= 2


@given(st.integers(1, 40), st.integers(1, 70), st.booleans())
def test_norms_of_any_size(rows, width, channels_last):
    hyperacc.undo(), outcomes.begin()
    _kept, make = routed(layernorm=True, groupnorm=True), Maker(torch.float32, seed=rows)
    agree(layer_norm, layer_norm, make(rows, width + 7), make(width + 7), make(width + 7))
    image = make(2, 3 * width, rows, 8)
    agree(group_norm, group_norm, last(image) if channels_last else image, make(3 * width), make(3 * width))
    assert feature("layernorm")["calls"] == feature("groupnorm")["calls"] == 2


@given(st.integers(1, 3), st.integers(1, 40), st.integers(1, 40))
@example(2, 3, 40_000)  # thin matrices, in several pieces
@example(2, 40_000, 2)
@example(1, 4, 4)
def test_an_image_keeps_its_values_when_its_strides_change(batch, channels, width):
    image = torch.randn(batch, channels, 1, width)
    converted = in_layout(image, channels_last=True)
    restored = in_layout(converted, channels_last=False)
    assert converted.is_contiguous(memory_format=torch.channels_last) and restored.is_contiguous()
    assert torch.equal(converted, image) and torch.equal(restored, image)


NORMS = {"batch": Norm(1e-5), "frozen": Norm(1e-3, is_frozen=True), "group": Norm(1e-5, groups=3)}
ACTIVATIONS = [IDENTITY, RELU, RELU6, Activation(Kind.LEAKY_RELU, 0.1), *map(Activation, list(Kind)[3:])]
SHAPES = [(2, 3, 1, 5), (3, 24, 40, 37), (2, 603, 3, 3)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
@pytest.mark.parametrize(
    ("activation", "has_residual"),
    [*((a, False) for a in ACTIVATIONS), (IDENTITY, True), (RELU6, True)],
    ids=str,
)
def test_a_fused_norm_matches_float64_on_any_threads(activation, has_residual, norm, shape):
    make, channels = Maker(torch.float32), shape[1]
    tensors = [last(make(*shape) + 3), 2 * make(channels), make(channels)] + [
        last(make(*shape))
    ] * has_residual
    running = [] if norm.groups else [make(channels, grad=False), make.uniform(1, 2, channels, grad=False)]
    updated, wide = [t.clone() for t in running], [t.double() for t in running]

    def ours(x, weight, bias, residual=None):
        stats = kernels.statistics(norm, x, weight, bias, updated or (None, None), 0.3)
        marks = kernels.empty_marks(norm, x) if has_residual else None
        y = NormAct.apply(None, x, weight, bias, residual, stats, marks, Recipe(norm, activation))
        return kernels.fill(y, norm, activation, x, stats, residual, marks)

    def exact(x, weight, bias, residual=0):
        if norm.groups:
            return activation.reference(F.group_norm(x, norm.groups, weight, bias, norm.eps) + residual)
        y = F.batch_norm(x, *wide, weight, bias, not norm.is_frozen, 0.3, norm.eps)
        return activation.reference(y + residual)

    agree(ours, exact, *tensors, tolerance=2e-5)
    for got, want in zip(updated, wide, strict=True):
        close(got, want.float())
    alone, shared = (on_threads(count, lambda: probe.evaluate(ours, tensors)) for count in (1, 3))
    assert all(map(torch.equal, alone, shared))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_scale_matches_float64(shape):
    make = Maker(torch.float32)
    agree(Excite.apply, torch.mul, last(make(*shape)), make(*shape[:2], 1, 1))
