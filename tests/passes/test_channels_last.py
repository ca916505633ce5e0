import pytest
import torch
from torch import nn

from tests.helpers import Mixed, assert_matches, close, feature, images, only, with_twin


class Tail(nn.Module):
    def __init__(self, tail):
        super().__init__()
        self.conv, self.norm, self.tail = nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), tail

    def forward(self, x):
        return self.tail(self.norm(self.conv(x)))


def write_through_view(x):
    x.view(len(x), -1)[:, ::2].mul_(3)
    return x


TAILS = {
    "flat": lambda x: x.view(len(x), -1),
    "after-inplace": lambda x: x.relu_().view(-1),
    "view_as": lambda x: x.view_as(torch.empty(4, 216)),
    "derived": lambda x: (x.view(4, 6, -1) * 2).view(4, -1),
    "write-through": write_through_view,
}


def test_activations_are_converted_and_weights_are_not():
    model = only(nn.Conv2d(3, 6, 3), channels_last=True)
    assert model(images()[0]).is_contiguous(memory_format=torch.channels_last)
    assert model.weight.is_contiguous()
    assert model(images()[0][0]).dim() == 3


@pytest.mark.parametrize("tail", TAILS)
def test_view_works_and_nothing_runs_twice(tail):
    model, stock = with_twin(Tail(TAILS[tail]), channels_last=True)
    for _ in range(2):
        assert_matches(model, stock, lambda m: m(images()[0]), 1e-4)
    assert model.norm.num_batches_tracked == 2
    assert (feature("channels_last")["status"], feature("channels_last")["views_repaired"]) == ("applied", 2)
    with torch.inference_mode():
        close(model(images()[0]), stock(images()[0]), 1e-4)


def test_a_view_outside_the_model_works_too():
    model, stock = with_twin(nn.Conv2d(3, 6, 3), channels_last=True)
    assert_matches(model, stock, lambda m: m(images()[0]).view(-1))


@pytest.mark.parametrize("tail", [lambda x: x[:, :4].view(4, -1), lambda x: x * x.detach().view(-1)[0]])
def test_a_view_that_cannot_stay_an_alias_ends_the_conversion(tail):
    model, stock = with_twin(Tail(tail), channels_last=True, strict=False)
    for _ in range(3):
        assert_matches(model, stock, lambda m: m(images()[0]), 1e-4)
    assert (feature("channels_last")["status"], feature("channels_last")["calls"]) == ("reverted", 1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [(lambda x: x.view(7, -1), "invalid for input"), (lambda x: torch.ones(5, 7).t().view(-1), "view size")],
)
def test_the_users_own_view_errors_pass(mistake, message):
    with pytest.raises(RuntimeError, match=message):
        only(Tail(mistake), channels_last=True)(images()[0])


def test_conv3d_beside_conv2d():
    layers = nn.Conv2d(3, 6, 3), nn.ConvTranspose2d(6, 6, 2), nn.Unflatten(1, (2, 3)), nn.Conv3d(2, 2, 2)
    model, stock = with_twin(nn.Sequential(*layers), channels_last=True)
    assert_matches(model, stock, lambda m: m(images()[0]))
    assert feature("channels_last")["calls"] == 2


def test_lbfgs_and_parameters_to_vector():
    model, stock = with_twin(Mixed(), channels_last=True)
    x, y = images()
    for m in (model, stock):
        optimizer = torch.optim.LBFGS(m.parameters(), lr=0.1, max_iter=3)

        def closure(m=m):
            m.zero_grad()
            (loss := nn.functional.cross_entropy(m(x), y)).backward()
            return loss

        optimizer.step(closure)
    close(*(nn.utils.parameters_to_vector(m.parameters()) for m in (model, stock)), 1e-4)
    assert feature("channels_last")["status"] == "applied"


def test_auto_declines_under_deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    only(Mixed(), channels_last="auto")
    assert "deterministic" in feature("channels_last")["reason"]


def test_other_code_still_compiles_while_view_is_patched(fresh_compiler):
    model, stock = with_twin(Tail(lambda x: x), channels_last=True)
    flatten = torch.compile(lambda x: x.view(len(x), -1) * 2, backend="aot_eager", fullgraph=True)
    close(flatten(stock(images()[0])), stock(images()[0]).flatten(1) * 2)
    assert feature("channels_last")["status"] == "pending"
    del model
