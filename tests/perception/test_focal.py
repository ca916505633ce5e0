import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import hyperacc
from hyperacc import ops
from hyperacc.hardware.backends import use_backend
from tests.helpers import DEVICES, agree, assert_matches, close, feature, only, ran, upstream_vectors
from tests.ops.test_rejected_input import ON_THE_HOST

torchvision = pytest.importorskip("torchvision")
stock_sigmoid = torchvision.ops.sigmoid_focal_loss


def softmax_by_hand(x, target, gamma, alpha, weight):
    entropy = F.cross_entropy(x, target.clamp(min=0), reduction="none")
    return alpha * weight[target.clamp(min=0)] * (1 - (-entropy).exp()) ** gamma * entropy * (target >= 0)


def sigmoid_by_hand(x, target, gamma, alpha, weight):
    wanted = (target[:, None] == torch.arange(x.shape[1], device=x.device)).to(x.dtype)
    scale = torch.where(wanted.any(1), wanted @ weight.to(x.dtype), 1)
    return stock_sigmoid(x, wanted, alpha, gamma) * scale[:, None]


FORMS = {"softmax_focal_loss": softmax_by_hand, "sigmoid_focal_loss": sigmoid_by_hand}
both_forms = pytest.mark.parametrize("name", FORMS)


@both_forms
@given(
    st.integers(0, 150),
    st.sampled_from([2, 3, 18, 80, 300]),
    st.sampled_from([0.0, 0.5, 2.0, 3.5]),
    st.sampled_from([0.1, 3.0]),
    st.sampled_from(list(DEVICES)),
)
def test_property_matches_float64(name, rows, classes, gamma, spread, backend):
    torch.manual_seed(rows)
    device = DEVICES[backend]
    x, weight = (
        (torch.randn(rows, classes) * spread).to(device).requires_grad_(),
        torch.rand(classes).to(device),
    )
    target = torch.randint(-1, classes + name.startswith("sigmoid"), (rows,)).to(device)
    target[:1] = -(2**40)
    with use_backend(backend):
        agree(
            lambda x: getattr(ops, name)(x, target, gamma, 0.3, weight, "none"),
            lambda x: FORMS[name](x, target, gamma, 0.3, weight),
            x,
            tolerance=3e-5,
        )


@both_forms
def test_upstream_vectors(name, device):
    for case in upstream_vectors(name)["cases"]:
        x = torch.tensor(case["input"], device=device, requires_grad=True)
        loss = getattr(ops, name)(x, torch.tensor(case["target"], device=device))
        loss.backward()
        close(loss.cpu(), torch.tensor(case["loss"]))
        close(x.grad.cpu(), torch.tensor(case["grad_input"]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("name", "logits", "settings", "expected"),
    [
        ("sigmoid_focal_loss", [9.39], (2.0, 0.25), 7.04),
        ("sigmoid_focal_loss", [200.0, 200.0], (0.5, 0.25), 150),
        ("softmax_focal_loss", [20.0, -20.0], (2.0, 1.0), 40),
        ("softmax_focal_loss", [-200.0, 200.0], (0.5, 1.0), 0),
    ],
)
def test_saturated_logits_stay_finite(device, dtype, name, logits, settings, expected):
    x = torch.tensor([logits], dtype=dtype, device=device, requires_grad=True)
    loss = getattr(ops, name)(x, torch.tensor([1], device=device), *settings)
    loss.backward()
    assert (loss.dtype, loss.item()) == (dtype, pytest.approx(expected, rel=0.01, abs=1e-6))
    assert x.grad.isfinite().all()


@both_forms
def test_a_nan_logit_shows(name, device):
    x = torch.tensor([[float("nan"), 0.0]], device=device, requires_grad=True)
    for target, gamma in ((0, 2.0), (1, 0.0)):
        loss = getattr(ops, name)(x, torch.tensor([target], device=device), gamma)
        assert loss.isnan() and torch.autograd.grad(loss, x)[0].isnan().any()


@both_forms
@pytest.mark.parametrize("backend", ON_THE_HOST)
def test_property_a_class_out_of_range_is_rejected(name, backend):
    x, weight = torch.zeros(2, 3, device=DEVICES[backend]), torch.ones(3, device=DEVICES[backend])
    for bad in (4 if name.startswith("sigmoid") else 3, 2**40):
        target = torch.tensor([0, bad], device=x.device)
        with use_backend(backend), pytest.raises(IndexError, match="out of range"):
            getattr(ops, name)(x, target, weight=weight)


def test_bad_arguments_are_named():
    x, target = torch.zeros(2, 3), torch.zeros(2, dtype=torch.int64)
    for change, cause in [
        ({"target": target[:1]}, r"shape \[2\]"),
        ({"weight": torch.ones(2)}, r"shape \[3\]"),
        ({"reduction": "avg"}, "'avg'"),
        ({"gamma": -1}, "gamma"),
    ]:
        with pytest.raises(ValueError, match=cause):
            ops.softmax_focal_loss(**{"input": x, "target": target} | change)


@both_forms
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("rows", [0, 6, 9])  # with as many rows as classes, upstream scales the wrong axis
def test_mmcvs_modules(mmcv_ops, name, reduction, rows):
    x, target, weight = torch.randn(rows, 6, requires_grad=True), torch.randint(-1, 6, (rows,)), torch.rand(6)
    module = getattr(mmcv_ops, name.title().replace("_", ""))(1.5, 0.3, weight, reduction)

    def by_hand(x):
        losses = FORMS[name](x, target, 1.5, 0.3, weight)
        return losses if reduction == "none" else losses.sum() / (max(1, rows) if reduction == "mean" else 1)

    agree(lambda x: module(x, target), by_hand, x)
    assert rows == 0 or ran("focal_loss")


@both_forms
def test_the_supplied_functions_outlive_undo_under_mmcvs_own_wrapper(mmcv_ops, name):
    hyperacc.undo()
    x, target = torch.randn(9, 6, requires_grad=True), torch.randint(6, (9,))
    agree(lambda x: getattr(mmcv_ops, name)(x, target), lambda x: getattr(ops, name)(x, target), x)
    assert feature("focal_loss")["calls"] == 0


def test_torchvisions_retinanet_head():
    from torchvision.models.detection.retinanet import RetinaNetClassificationHead

    stock = RetinaNetClassificationHead(8, 2, 5, prior_probability=0.3)
    model = hyperacc.optimize(copy.deepcopy(stock), all=False, focal_loss=True, strict=True)
    maps, matches = [torch.randn(1, 8, 6, 6)], [torch.randint(-2, 3, (72,))]
    targets = [{"labels": torch.tensor([0, 4, 2])}]
    assert_matches(model, stock, lambda m: m.compute_loss(targets, {"cls_logits": m(maps)}, matches))
    assert ran("focal_loss")


@pytest.mark.parametrize("settings", [{}, {"alpha": -1, "gamma": 0.5, "reduction": "mean"}])
def test_on_reaches_torchvisions_function_outside_the_model(settings):
    only(nn.Identity(), focal_loss=True)
    x, soft = torch.randn(2, 7, 5, requires_grad=True), torch.rand(2, 7, 5)
    ours, theirs = (
        lambda *t, f=f: f(*t, **settings) for f in (torchvision.ops.sigmoid_focal_loss, stock_sigmoid)
    )
    agree(ours, theirs, x, soft)
    assert ran("focal_loss")
    agree(ours, theirs, x, soft.requires_grad_())
    assert feature("focal_loss")["calls"] == 1
