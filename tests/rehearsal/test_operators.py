"""Once they have run, our operators upload nothing that makes the host wait, and most never wait at all."""

import pytest
import torch

from hyperacc import ops
from hyperacc.hardware import devices
from hyperacc.hardware.backends import use_backend
from hyperacc.ops.core.operator import OPERATORS
from hyperacc.ops.core.samples import Maker
from tests.helpers import close, needs
from tests.ops import test_experts
from tests.second_device import KIND, operators, watch

pytestmark = pytest.mark.second_device
#: It is not the current device, so a tensor that is made without a device's number shows.
DEVICE = f"{KIND}:1"
#: These read the verdict of their checks of indices on the host.
CHECK_INDICES = ("bev_pool", "sparse_conv")


def steady(function, *arguments):
    """The result and the activity of a second call, with its backward pass."""
    for _ in range(2):
        with watch() as seen:
            result = function(*arguments)
            if result.requires_grad:
                result.backward(torch.ones_like(result))
    return result, seen


def slow_uploads(seen):
    blocking = [wait for wait in seen.waits if wait.what == "upload"]
    return [entry.code for entry in blocking + [u for u in seen.uploads if u.what == "pageable"]]


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize("name", OPERATORS)
def test_every_operator(name, backend):
    operator = OPERATORS[name]
    if operator.library:
        operators.serve_library(operator.library)
    sample = operator.module("samples").SAMPLES[0]
    with use_backend(backend):
        result, seen = steady(operator, *sample.arguments(Maker(torch.float32, DEVICE)))
    close(result.cpu().float(), operator.reference(*sample.arguments(Maker(torch.float32))).float(), 1e-4)
    assert not slow_uploads(seen)
    assert not seen.waits or backend == "reference" or name in CHECK_INDICES


def attention_with_levels_on_the_host(make):
    shapes, starts = torch.tensor([[2, 3]]), torch.tensor([0])
    return ops.ms_deform_attn, make(1, 6, 2, 4), shapes, starts, make(1, 5, 2, 1, 3, 2), make(1, 5, 2, 1, 3)


def aggregation_with_levels_on_the_host(make):
    shapes, starts = torch.tensor([[[2, 3]]]), torch.tensor([[0]])
    samples = make.uniform(0, 1, 1, 5, 3, 1, 2), make(1, 5, 3, 1, 1, 2)
    return ops.deformable_aggregation, make(1, 6, 4), shapes, starts, *samples


def loss_with_a_count_on_the_host(make):
    def loss(logits, labels):
        return ops.cross_entropy(logits, labels, num_items_in_batch=torch.tensor(3))

    return loss, make(4, 8), make.integers(8, 4)


def suppression(make):
    return ops.nms_rotated, make.uniform(1, 4, 40, 5, grad=False), make(40, grad=False), 0.3


def convolution_with_pairs_on_the_host(make):
    pairs, counts = torch.tensor([[[0, 2], [1, 0]]]).int(), torch.tensor([2]).int()
    return ops.sparse_conv, make(3, 4), make(1, 1, 1, 4, 4), pairs, counts, 2


def gaussians_with_a_camera_on_the_host(make):
    view = torch.eye(4)
    view[2, 3] = 4
    camera, background = ops.Camera.pinhole(view, 24, 16, 20.0), torch.ones(3, requires_grad=True)

    def image(means, scales, rotations, opacities, harmonics):
        looks = {"scales": scales, "rotations": rotations, "harmonics": harmonics}
        return ops.rasterize_gaussians(means, opacities, camera, background=background, **looks).image

    return image, make(9, 3), make.uniform(0.1, 0.3, 9, 3), make(9, 4), make.uniform(0, 1, 9), make(9, 4, 3)


@pytest.mark.parametrize(
    "call",
    [
        attention_with_levels_on_the_host,
        aggregation_with_levels_on_the_host,
        loss_with_a_count_on_the_host,
        suppression,
        convolution_with_pairs_on_the_host,
        gaussians_with_a_camera_on_the_host,
    ],
)
def test_the_functions_around_them(call):
    result, seen = steady(*call(Maker(torch.float32, DEVICE)))
    function, *arguments = call(Maker(torch.float32))
    close(result.cpu().float(), function(*arguments).float(), 1e-4)
    assert not slow_uploads(seen)


def experts_in(dtype, device=DEVICE):
    arguments = test_experts.arguments(inner=8, device=device)
    return [t.to(dtype) if t.is_floating_point() else t for t in arguments]


@needs("torch", "2.10")
@pytest.mark.parametrize(
    ("adapter", "capability", "dtype", "waits"),
    [
        (devices.Cuda, (9, 0), torch.bfloat16, 0),
        (devices.Cuda, (10, 0), torch.bfloat16, 0),
        (devices.Cuda, (9, 0), torch.float32, 1),
        (devices.Cuda, (9, 0), torch.float16, 1),
        (devices.Cuda, (8, 0), torch.bfloat16, 1),
        (devices.Cuda, (12, 0), torch.bfloat16, 1),
        (devices.Rocm, (9, 4), torch.bfloat16, 1),
    ],
)
def test_experts_wait_once_unless_torch_has_a_grouped_kernel(adapter, capability, dtype, waits, monkeypatch):
    monkeypatch.setitem(devices.ADAPTERS, KIND, adapter)
    monkeypatch.setattr(torch.sim, "CAPABILITY", capability)
    arguments = [t.detach().requires_grad_(t.requires_grad) for t in experts_in(dtype)]
    result, seen = steady(ops.routed_experts, *arguments)
    close(result.cpu().float(), test_experts.by_token(*experts_in(torch.float32, "cpu")), 3e-2)
    assert len(seen.waits) == waits and seen.launches["grouped_mm"] == (0 if waits else 6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_experts_can_be_traced(dtype):
    compiled = torch.compile(ops.routed_experts, backend="eager")
    close(compiled(*experts_in(dtype)), ops.routed_experts(*experts_in(dtype)), 3e-2)
