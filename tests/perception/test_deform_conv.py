import sys

import pytest
import torch
from torch.nn import functional
from torchvision.ops import deform_conv2d

from hyperacc import ops
from hyperacc.ops.core.samples import Maker
from hyperacc.ops.perception.deform_conv import operator, reference, samples
from tests.helpers import agree, close, compiled_mmcv, ran


@pytest.mark.parametrize("case", compiled_mmcv("deform_conv"), ids=["as initialised", "shifted"])
def test_mmcvs_function_gives_what_its_compiled_kernel_gives(mmcv_ops, case):
    inputs = [torch.tensor(values, requires_grad=True) for values in case["inputs"]]
    settings = [tuple(s) if isinstance(s, list) else s for s in case["settings"]]
    for output in (mmcv_ops.modulated_deform_conv2d(*inputs, *settings), reference(*inputs, *settings[:3])):
        found = output, *torch.autograd.grad(output, inputs, torch.tensor(case["grad"]))
        for got, want in zip(found, case["results"], strict=True):
            close(got, torch.tensor(want))
    assert ran("deform_conv", "torchvision")


@pytest.mark.parametrize("bias", [True, False])
def test_mmcvs_layer_starts_as_half_a_convolution(mmcv_ops, bias):
    layer = mmcv_ops.ModulatedDeformConv2dPack(4, 6, 3, 2, 2, 2, groups=2, deform_groups=4, bias=bias)
    x = torch.randn(2, 4, 21, 9, requires_grad=True)
    actual, expected = layer(x), functional.conv2d(x / 2, layer.weight, layer.bias, 2, 2, 2, 2)
    close(actual, expected)
    wanted = [x, *layer.parameters(recurse=False)]
    for got, want in zip(
        *(torch.autograd.grad(y.square().sum(), wanted) for y in (actual, expected)), strict=True
    ):
        close(got, want)
    assert ran("deform_conv", "torchvision")


def test_without_torchvision_the_reference_serves(mmcv_ops, monkeypatch):
    monkeypatch.setattr(operator, "_lacks_library", True)
    monkeypatch.setitem(sys.modules, "torchvision.ops", None)
    layer, x = mmcv_ops.ModulatedDeformConv2dPack(2, 3, 3), torch.randn(1, 2, 5, 5)
    close(layer(x), functional.conv2d(x / 2, layer.weight))
    assert ran("deform_conv", "reference")


def test_bfloat16_which_torchvision_lacks_is_widened(mmcv_ops):
    *tensors, _, _, _ = samples.arguments(Maker(torch.bfloat16), (2, 4, 5, 6), (3, 4, 3, 3), spread=0.9)
    with torch.no_grad():
        tensors[1].add_(1 / 256)  # off the pixels' borders

    def theirs(x, offset, mask, weight, bias):
        return deform_conv2d(x, offset, weight, bias, padding=1, mask=mask)

    agree(lambda *t: mmcv_ops.modulated_deform_conv2d(*t, 1, 1), theirs, *tensors, tolerance=1e-2)


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (1, lambda t: t[:, :, :4], r"offset and mask must be \[2, 18, 5, 6\] and \[2, 9, 5, 6\]"),
        (2, lambda t: t[:1], "offset and mask must be"),
        (3, lambda t: t[:, :3], "does not fit 4 channels"),
        (4, lambda t: t[:2], r"bias must be \[3\]"),
        (5, lambda _: 0, "stride must be"),
    ],
)
def test_bad_input(index, change, message):
    arguments = list(samples.SAMPLES[0].arguments(Maker(torch.float32)))
    arguments[index] = change(arguments[index])
    with pytest.raises(ValueError, match=message):
        ops.modulated_deform_conv2d(*arguments)
