"""The layout is used between convolutions, and whatever could tell finds stock's."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from hyperacc.compat.torch import tensors
from hyperacc.passes.model.channels_last.audit import Audit
from tests.helpers import Mixed, as_stock, assert_matches, close, feature, images, only, with_twin

pytestmark = pytest.mark.skipif(not tensors.can_count_references(), reason="this torch is too old")


class Net(nn.Module):
    """`between` gets what the second convolution made, which is converted."""

    def __init__(self, between=lambda x: x):
        super().__init__()
        self.first, self.norm, self.second = nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.Conv2d(6, 6, 1)
        self.between = between

    def forward(self, x):
        return self.between(self.second(self.norm(self.first(x)).relu_()))


def used():
    assert feature("channels_last")["status"] == "applied"
    assert "not across" not in feature("channels_last")["reason"]
    return feature("channels_last")["calls"]


def write_through_view(x):
    x.view(len(x), -1)[:, ::2].mul_(3)
    return x


def write_through_reshape(x):
    x.reshape(len(x), -1)[:, :100] = 0
    return x


def scatter_into_a_like(x):
    mask = torch.zeros_like(x)
    mask.flatten(1).scatter_(1, x.flatten(1).topk(20).indices, 1.0)
    return x * mask


def write_through_contiguous(x):
    x.contiguous().mul_(2)
    return x


def write_through_numpy(x):
    x.detach().numpy().reshape(-1)[:50] = 1
    return x


def write_to_a_part(x):
    first, _ = x.chunk(2, 1)
    with torch.no_grad():
        first.detach().mul_(2)
    return x + 1


def write_to_the_whole(x):
    _, second = x.detach().chunk(2, 1)
    return x.add_(1) * second.sum()


USES = {
    "view": lambda x: x.view(len(x), -1),
    "view after in place": lambda x: x.relu_().view(-1),
    "view_as": lambda x: x.view_as(torch.empty(4, 216)),
    "view of a slice": lambda x: x[:, :4].view(4, -1),
    "view of a result": lambda x: (x.sigmoid() * x + 1).view(4, -1),
    "view of parts": lambda x: torch.mul(*x.chunk(2, 1)).view(4, -1) + x.chunk(2, 1)[1].view(4, -1),
    "view of a concatenation": lambda x: torch.cat([x, F.max_pool2d(x, 3, 1, 1)], 1).view(4, -1),
    "view of a pooled map": lambda x: F.adaptive_avg_pool2d(x, 1).view(4, -1),
    "complex view": lambda x: torch.view_as_complex(x.view(4, 6, 6, 3, 2)).abs(),
    "as_strided": lambda x: x.as_strided((4, 6, 3, 3), (216, 36, 12, 2)),
    "strides": lambda x: x * x.stride(1) * x.is_contiguous(),
    "dropout": lambda x: F.dropout(x, 0.5),
    "noise": lambda x: x + torch.randn_like(x),
    "write through a view": write_through_view,
    "write through reshape": write_through_reshape,
    "write through contiguous": write_through_contiguous,
    "write through numpy": write_through_numpy,
    "write to a part": write_to_a_part,
    "write to the whole": write_to_the_whole,
    "scatter into a like": scatter_into_a_like,
    "checkpoint": lambda x: checkpoint(lambda t: t.view(4, -1).sin(), x, use_reentrant=False),
    "reentrant checkpoint": lambda x: checkpoint(lambda t: t.view(4, -1).sin(), x, use_reentrant=True),
}


def test_convolutions_after_the_first_get_the_layout_and_weights_do_not():
    model = only(Net(), channels_last=True)
    saved = model(images()[0]).grad_fn._saved_input
    assert saved.is_contiguous(memory_format=torch.channels_last) and not saved.is_contiguous()
    assert all(p.is_contiguous() for p in model.parameters()) and used() == 2


@pytest.mark.parametrize("use", USES)
def test_every_use_is_as_in_stock_and_nothing_runs_twice(use):
    model, stock = with_twin(Net(USES[use]), channels_last=True)
    for _ in range(2):
        assert_matches(model, stock, lambda m: m(images()[0]), 1e-4)
    assert model.norm.num_batches_tracked == 2
    assert used() == 4
    if "checkpoint" not in use:
        with torch.inference_mode():
            ours, theirs = ((torch.manual_seed(0), m(images()[0]))[1] for m in (model, stock))
        close(ours, theirs, 1e-4)
        assert ours.stride() == theirs.stride()


def test_whatever_leaves_the_model_has_stocks_strides():
    def strides(model):
        x = images()[0].requires_grad_()
        y, (double,) = model(x).values()
        left = []
        for t in (x, y, *model.parameters()):
            t.register_hook(left.append)
        grads = torch.autograd.grad((y * double).sum(), (x, *model.parameters()))
        return [t.stride() for t in (y, double, *left, *grads)]

    model, stock = with_twin(Net(lambda x: {"out": x, "more": [x * 2]}), channels_last=True)
    assert strides(model) == as_stock(strides, stock) and used() == 2


def test_an_exception_carries_stocks_layout_out():
    def fail(x):
        raise KeyError(x)

    with pytest.raises(KeyError) as error:
        only(Net(fail), channels_last=True)(images()[0])
    assert error.value.args[0].is_contiguous() and used()


def test_the_users_own_channels_last_stays():
    model, stock = with_twin(Net(), channels_last=True)
    x = images()[0].to(memory_format=torch.channels_last)
    assert model(x).stride() == stock(x).stride()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x.view(7, -1), "invalid for input"),
        (lambda x: x.transpose(1, 2).view(-1), "view size"),
        (lambda x: x.permute(0, 2, 3, 1).view(-1), "view size"),
        (lambda x: torch.ones(5, 7).t().view(-1), "view size"),
        (lambda x: x.sigmoid().add_(1).sum().backward(), "modified by an inplace"),
    ],
)
def test_the_users_own_errors_pass(mistake, message):
    with pytest.raises(RuntimeError, match=message):
        only(Net(mistake), channels_last=True)(images()[0])


def test_conv3d_beside_conv2d():
    layers = nn.Conv2d(3, 6, 3), nn.ConvTranspose2d(6, 6, 2), nn.Unflatten(1, (2, 3)), nn.Conv3d(2, 2, 2)
    model, stock = with_twin(nn.Sequential(*layers), channels_last=True)
    assert_matches(model, stock, lambda m: m(images()[0]))
    assert used() == 2


def test_under_autocast():
    net = Net()
    net.first.bias = None  # before BatchNorm its gradient is zero, and would hold only rounding errors
    model, stock = with_twin(net, channels_last=True)
    assert_matches(model, stock, torch.autocast("cpu")(lambda m: m(images()[0])), 5e-2)
    assert used() == 2


def test_lbfgs_and_parameters_to_vector():
    model, stock = with_twin(Mixed(), channels_last=True)
    x, y = images()
    for m in (model, stock):
        optimizer = torch.optim.LBFGS(m.parameters(), lr=0.1, max_iter=3)

        def closure(m=m):
            m.zero_grad()
            (loss := F.cross_entropy(m(x), y)).backward()
            return loss

        optimizer.step(closure)
    close(*(nn.utils.parameters_to_vector(m.parameters()) for m in (model, stock)), 1e-4)
    assert used()


def test_auto_stops_converting_where_no_second_convolution_follows():
    model = only(nn.Sequential(nn.Conv2d(3, 6, 3), nn.Dropout(), nn.Conv2d(6, 6, 3)), channels_last="auto")
    for _ in range(3):
        model(images()[0])
    assert feature("channels_last")["calls"] == 2
    assert "reaches no second convolution" in feature("channels_last")["reason"]


def test_auto_audits_a_module_that_fails_ever_more_rarely(monkeypatch):
    audited, obstacle = [], Audit.obstacle
    monkeypatch.setattr(Audit, "obstacle", lambda *args: audited.append(args[1]) or obstacle(*args))
    model = only(nn.Sequential(Net(), nn.Identity()), channels_last="auto")
    model[1].register_forward_hook(lambda *_: None)
    for _ in range(10):
        model(torch.randn(4, 3, 64, 64))
    assert (audited.count(model), audited.count(model[0])) == (3, 10)


def test_auto_converts_small_images_only_where_the_whole_model_passes():
    model = only(nn.Sequential(Net(), nn.Identity()), channels_last="auto")
    small, large = torch.randn(4, 3, 8, 8), torch.randn(4, 3, 64, 64)

    def converted(x):
        before = feature("channels_last")["calls"]
        model(x)
        return feature("channels_last")["calls"] - before

    with model[1].register_forward_hook(lambda *_: None):
        assert [converted(small), converted(large)] == [0, 2]
    assert [converted(small) for _ in range(5)][-1] == 2


def test_gradients_stay_in_the_layout_behind_a_global_mean_and_an_unknown_function():
    """Mixed layouts are slow, and would run back along every residual connection."""

    class Residual(Net):
        def forward(self, x):
            x = self.first(x)
            return self.between((self.second(x) + x).relu())

    for between in (lambda x: x.mean((2, 3)), lambda x: F.adaptive_avg_pool2d(x, 1), lambda x: x.cumsum(1)):
        model, stock = with_twin(Residual(between), channels_last=True)
        assert_matches(model, stock, lambda m: m(images()[0]))
        y, seen = model(images()[0]), []
        relu = y.grad_fn.next_functions[0][0]
        relu.next_functions[0][0].register_prehook(seen.extend)
        y.sum().backward()
        assert seen[0].is_contiguous(memory_format=torch.channels_last)


def test_the_gradients_of_several_results_that_left_the_model_have_stocks_strides():
    class Pyramid(Net):
        def forward(self, x):
            low = self.norm(self.first(x))
            middle = low.tanh()
            return low, middle, self.second(middle)

    *features, top = only(Pyramid(), channels_last=True)(images()[0])
    assert all(grad.is_contiguous() for grad in torch.autograd.grad(top.sin().sum(), features)) and used()
