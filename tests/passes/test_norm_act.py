"""A norm runs as one kernel with what follows it, and whatever else reads its result finds stock's."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import hyperacc
from hyperacc.compat.torch import tensors
from hyperacc.ops.layers.norm_act import kernels
from tests.helpers import as_stock, assert_matches, close, feature, only, ran, randomized, slow, with_twin

pytestmark = pytest.mark.skipif(not tensors.can_count_references(), reason="this torch is too old")
ON = {"channels_last": True, "norm_act": True}


def batch():
    return torch.randn(3, 3, 7, 6, generator=torch.Generator().manual_seed(3))


class Net(nn.Module):
    """`after(y, skip, net)` gets the norm's result, and an earlier tensor of that shape."""

    def __init__(self, after, norm=None):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 10, 1), nn.Conv2d(10, 10, 3, padding=1, bias=False)
        self.norm, self.other, self.gate = (
            norm or nn.BatchNorm2d(10),
            nn.BatchNorm2d(10),
            nn.Conv2d(10, 10, 1),
        )
        self.after = after
        randomized(self)

    def forward(self, x):
        skip = self.first(x)
        return self.after(self.norm(self.second(skip)), skip, self)


def fused():
    assert ran("norm_act") and "not across" not in feature("channels_last")["reason"]
    return [feature("norm_act").get(name, 0) for name in ("activations", "residuals", "scales")]


def excite(y, skip, net):
    y = F.hardswish(y, inplace=True)
    return torch.sigmoid(net.gate(F.adaptive_avg_pool2d(y, 1))) * y


#: What follows the norm, and how many activations, residual sums and scales join its kernels.
FUSED = {
    "nothing": (lambda y, *_: y, [0, 0, 0]),
    "relu": (lambda y, *_: F.relu(y), [1, 0, 0]),
    "relu_": (lambda y, *_: y.relu_(), [1, 0, 0]),
    "relu6": (lambda y, *_: F.relu6(y * 1 + 5), [0, 0, 0]),
    "hardtanh": (lambda y, *_: F.hardtanh(y, -0.5, 0.25, True), [1, 0, 0]),
    "leaky": (lambda y, *_: F.leaky_relu(y, 0.2, True), [1, 0, 0]),
    "silu": (lambda y, *_: F.silu(y), [1, 0, 0]),
    "gelu": (lambda y, *_: F.gelu(y), [1, 0, 0]),
    "gelu of the tanh form": (lambda y, *_: F.gelu(y, approximate="tanh"), [0, 0, 0]),
    "bottleneck": (lambda y, skip, _: y.add_(skip).relu_(), [1, 1, 0]),
    "out of place": (lambda y, skip, _: F.relu(skip + y), [1, 1, 0]),
    "sum alone": (lambda y, skip, _: y + skip, [0, 1, 0]),
    "silu after a sum": (lambda y, skip, _: F.silu(y + skip), [0, 1, 0]),
    "scaled sum": (lambda y, skip, _: torch.add(y, skip, alpha=2), [0, 0, 0]),
    "doubled": (lambda y, *_: y + y, [0, 0, 0]),
    "added to the other": (lambda y, skip, _: (skip * 1).add_(y), [0, 0, 0]),
    "two norms": (lambda y, skip, net: y.add_(net.other(net.gate(skip))).relu_(), [1, 1, 0]),
    "norm of a norm": (lambda y, _, net: net.other(y).relu_(), [1, 0, 0]),
    "used twice": (lambda y, skip, _: F.silu(y) * y + (y + skip), [1, 0, 0]),
    "sum, then in place": (lambda y, skip, _: (y + skip) * y.relu_(), [1, 1, 0]),
    "written after relu": (lambda y, *_: F.relu(y) + y.sub_(1), [1, 0, 0]),
    "the residual changes": (lambda y, skip, _: (y + (t := skip * 1), t.mul_(3))[0].relu_(), [0, 1, 0]),
    "the bias changes": (lambda y, _, net: (net.norm.bias.data.add_(1), F.silu(y))[1], [0, 0, 0]),
    "without gradients": (lambda y, skip, _: torch.no_grad()(F.relu)(y) + y, [0, 0, 0]),
    "view": (lambda y, *_: y.view(3, -1), [0, 0, 0]),
    "checkpoint": (lambda y, *_: checkpoint(F.silu, y, use_reentrant=False), [0, 0, 0]),
    "reentrant": (lambda y, *_: checkpoint(F.silu, y, use_reentrant=True), [0, 0, 0]),
    "excite": (excite, [1, 0, 1]),
}
NORMS = {
    "batch": lambda: nn.BatchNorm2d(10, momentum=None),
    "frozen": lambda: nn.BatchNorm2d(10).eval(),
    "group": lambda: nn.GroupNorm(2, 10),
}


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("case", FUSED)
def test_values_gradients_buffers_strides_and_versions_are_stocks(case, norm):
    after, expected = FUSED[case]
    model, stock = with_twin(Net(after, NORMS[norm]()), **ON)
    assert_matches(model, stock, lambda m: m(batch()), 1e-4)
    assert fused() == expected
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode)[: 1 if case == "reentrant" else 3]:
        with mode():
            ours, theirs = model(batch()), as_stock(stock, batch())
        close(ours, theirs, 2e-5)
        assert (ours.stride(), ours.requires_grad) == (theirs.stride(), theirs.requires_grad)
        assert ours.is_inference() or ours._version == theirs._version


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("case", ["silu", "bottleneck", "out of place", "excite"])
def test_a_gradient_penalty_and_batched_gradients(case, norm):
    def penalty(model):
        y = model(x := batch().requires_grad_())
        return torch.autograd.grad(y.sin().sum(), x, create_graph=True)[0]

    def batched(model):
        y = model(x := batch().requires_grad_())
        return torch.autograd.grad(y, x, torch.stack([y.cos(), y]).detach(), is_grads_batched=True)[0]

    model, stock = with_twin(Net(FUSED[case][0], NORMS[norm]()), **ON)
    assert_matches(model, stock, penalty, 1e-4)
    close(batched(model), as_stock(batched, stock), 1e-4)
    assert fused()[0]


KEPT = {
    "silu": lambda y, skip, _: (F.silu(y), y),
    "relu": lambda y, skip, _: (F.relu(y), y),
    "sum": lambda y, skip, _: (F.relu(total := y + skip), y, total, skip),
    "only the norm's": lambda y, skip, _: (F.relu(y + skip), y, skip),
    "sum, activated in place": lambda y, skip, _: ((y + skip).relu_(), y, skip),
}


@pytest.mark.parametrize("case", KEPT)
def test_a_result_that_the_job_keeps_gets_its_whole_gradient(case):
    def gradients(model):
        z, *kept = model(batch())
        first = torch.autograd.grad(z.sin().sum(), kept, create_graph=True)
        hooked = []
        kept[0].register_hook(hooked.append)
        second = torch.autograd.grad(first[0].square().sum(), [*kept, model.first.weight], allow_unused=True)
        return [*kept, *first, *hooked, *second]

    model, stock = with_twin(Net(KEPT[case]), **ON)
    ours, theirs = gradients(model), as_stock(gradients, stock)
    for got, want in zip(ours, theirs, strict=True):
        close(got, want, 1e-4)
    assert [t.stride() for t in ours] == [t.stride() for t in theirs]
    assert fused()[0]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("norm", NORMS)
def test_values_that_are_not_finite_spread_as_in_stock(value, norm):
    def results(model, x, grad):
        y = model(x)
        return [y, *torch.autograd.grad(y, model.second.weight, grad), *model.buffers()]

    model, stock = with_twin(Net(FUSED["silu"][0], NORMS[norm]()), **ON)
    for poisoned in (1, 0):
        given = batch(), torch.ones(3, 10, 7, 6)
        given[poisoned][1, 2, 3, 4] = value
        for got, want in zip(results(model, *given), as_stock(results, stock, *given), strict=True):
            assert torch.equal(got.isfinite(), want.isfinite())
    assert fused()[0]


def test_the_jobs_own_channels_last_keeps_its_strides():
    model, stock = with_twin(Net(FUSED["relu_"][0]).to(memory_format=torch.channels_last), **ON)
    assert_matches(model, stock, lambda m: m(batch()))
    assert model(batch()).stride() == as_stock(stock, batch()).stride() and fused()[0] == 2


def test_an_exception_carries_the_values_out():
    def fail(y, *_):
        raise KeyError(y)

    def raised(model):
        with pytest.raises(KeyError) as error:
            model(batch())
        return error.value.args[0]

    model, stock = with_twin(Net(fail), **ON)
    close(raised(model), as_stock(raised, stock))
    assert fused()


@pytest.mark.parametrize(
    ("norm", "message"),
    [
        (lambda: nn.BatchNorm2d(9), "should contain"),
        (lambda: nn.GroupNorm(3, 9), "divisible|Expected weight"),
    ],
)
def test_the_users_own_errors_pass(norm, message):
    with pytest.raises(RuntimeError, match=message):
        only(Net(FUSED["relu"][0], norm()), **ON)(batch())


def test_a_graph_that_outlives_backward_keeps_no_tensor(monkeypatch):
    made, empty_marks = [], kernels.empty_marks
    model = only(Net(FUSED["bottleneck"][0]), **ON)
    model(batch())
    monkeypatch.setattr(kernels, "empty_marks", lambda *args: made.append(empty_marks(*args)) or made[-1])
    loss = model(batch()).sum()
    marks = weakref.ref(made.pop())
    loss.backward(), gc.collect()
    assert marks() is None


def test_a_wrong_kernel_is_not_used(monkeypatch):
    fill = kernels.fill
    monkeypatch.setattr(kernels, "fill", lambda *args: (y := fill(*args), y.data.add_(0.01))[0])
    model, stock = with_twin(Net(FUSED["relu"][0]), strict=False, **ON)
    assert_matches(model, stock, lambda m: m(batch()))
    assert not feature("norm_act")["calls"] and "kept the original" in feature("norm_act")["reason"]


@pytest.mark.parametrize(
    ("library", "name", "expected"),
    [
        ("torchvision", "resnet18", [17, 8, 0]),
        slow("torchvision", "mobilenet_v3_large", [31, 10, 8]),
        slow("timm", "resnet18", [17, 8, 0]),
    ],
)
def test_the_default_set_fuses_a_whole_network_in_every_step(library, name, expected):
    """Our other features look at each block's arguments, which must not end the layout."""
    module = pytest.importorskip(library)
    model = module.create_model(name) if library == "timm" else module.models.get_model(name)
    only(model, all=True, strict=False, conv=False, malloc=False, thp=False, **ON)
    for step in (1, 2):
        model(torch.randn(2, 3, 64, 64)).sum().backward()
        assert fused() == [step * count for count in expected]
    assert not {"BatchNorm2d", "ReLU"} & {entry["layer"] for entry in hyperacc.report().left_alone()}
