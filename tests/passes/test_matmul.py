import pytest
import torch
from torch import nn

from hyperacc.guard import timing
from hyperacc.ops.routes import linear
from tests.helpers import agree, assert_matches, close, feature, only, ran, with_twin


def net():
    return nn.Sequential(nn.Linear(130, 1100), nn.ReLU(inplace=True), nn.Linear(1100, 70, bias=False))


@pytest.mark.parametrize("route", [linear._OneDnn, linear._Own])
@pytest.mark.parametrize("shape", [(5, 130), (2, 3, 130), (1, 130), (2100, 130)])
def test_each_float32_route_matches(shape, route, monkeypatch):
    monkeypatch.setattr(linear, "_float32_route", lambda: route)
    model, stock = with_twin(net(), matmul=True)
    x = torch.randn(shape[::-1]).permute(*range(len(shape))[::-1]).requires_grad_()
    assert_matches(model, stock, lambda m: m(x))
    close(*(torch.autograd.grad(m(x).sum(), x)[0] for m in (model, stock)))
    assert ran("matmul")


@pytest.mark.parametrize("route", [linear._OneDnn, linear._Own])
def test_each_float32_route_reads_strided_parameters(route):
    tensors = torch.randn(9, 48)[:, ::2], torch.randn(24, 40).t(), torch.randn(80)[::2]
    agree(route.apply, nn.functional.linear, *(t.requires_grad_() for t in tensors))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_widening_matches_under_autocast(dtype, monkeypatch):
    monkeypatch.setattr(timing, "time_share", lambda *_: 0.5)
    monkeypatch.setattr(linear, "_PIECE", 1)
    model, stock = with_twin(nn.Sequential(nn.Linear(130, 1100), nn.Linear(1100, 1100)), matmul=True)
    assert_matches(model, stock, torch.autocast("cpu", dtype)(lambda m: m(torch.randn(2, 3, 130))), 1e-2)
    assert ran("matmul")


@pytest.mark.parametrize(("share", "status"), [(0.4, "applied"), (0.97, "skipped")])
def test_auto_uses_it_only_where_it_measures_faster(share, status, monkeypatch):
    monkeypatch.setattr(timing, "time_share", lambda *_: share)
    only(net(), matmul="auto")(torch.randn(4, 130))
    assert feature("matmul")["status"] == status


def test_auto_declines_under_deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    only(net(), matmul="auto")(torch.randn(4, 130))
    assert feature("matmul")["status"] == "skipped"


def test_gradient_penalty():
    model, stock = with_twin(net(), matmul=True)
    x = torch.randn(4, 130, requires_grad=True)
    assert_matches(model, stock, lambda m: torch.autograd.grad(m(x).square().sum(), x, create_graph=True)[0])
    assert ran("matmul")


def test_the_users_dtype_error_passes():
    with pytest.raises(RuntimeError, match="same dtype"):
        only(net(), matmul=True)(torch.randn(4, 130).double())
