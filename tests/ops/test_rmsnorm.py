import importlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import hyperacc
from hyperacc import ops
from hyperacc.ops.core.samples import Maker
from tests.helpers import assert_matches, close, feature, only, ran, randomized, upstream, with_twin

F32, BF16 = torch.float32, torch.bfloat16


FAMILIES = {
    "llama": lambda: upstream("llama", "LlamaRMSNorm")(40),
    "gemma": lambda: upstream("gemma", "GemmaRMSNorm")(40),
    "olmo2": lambda: upstream("olmo2", "Olmo2RMSNorm")(40),
    "t5": lambda: upstream("t5", "T5LayerNorm")(40),
    "qwen3_next": lambda: upstream("qwen3_next", "Qwen3NextRMSNorm")(40),
    "gemma3n": lambda: upstream("gemma3n", "Gemma3nRMSNorm")(40),
    "timm": lambda: importlib.import_module("timm.layers").RmsNorm(40),
    "torch": lambda: nn.RMSNorm(40),
    "weightless": lambda: nn.RMSNorm(40, eps=1e-3, elementwise_affine=False),
}


@given(st.integers(1, 70), st.integers(2, 300), st.sampled_from([1e-3, 1.0, 1e4]), st.integers(0, 99))
def test_any_size_matches_torch_in_float64(rows, width, size, seed):
    make = Maker(F32, seed=seed)
    x, weight, grad = (make(rows, width) * size).detach().requires_grad_(), make(width), make(rows, width)
    assert ops.backend_for(x, weight) == "cpu"
    ours = ops.rms_norm(x, weight, 1e-5)
    theirs = torch.nn.functional.rms_norm(x.double(), (width,), weight.double(), 1e-5).float()
    close(ours, theirs)
    for got, want in zip(*(torch.autograd.grad(y, (x, weight), grad) for y in (ours, theirs)), strict=True):
        close(got, want, 1e-4)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("x_dtype", "weight_dtype"), [(F32, F32), (BF16, BF16), (BF16, F32), (torch.float16, F32)], ids=str
)
def test_each_family_is_recognised_down_to_its_rounding(family, x_dtype, weight_dtype):
    model, stock = with_twin(randomized(FAMILIES[family]()).to(weight_dtype), rmsnorm=True)
    x = torch.randn(3, 50, 40).to(x_dtype).requires_grad_()
    assert_matches(model, stock, lambda m: m(x), 1e-5 if x_dtype == F32 else 2e-2)
    assert ran("rmsnorm")
    in_float32 = torch.__version__ >= "2.7" or family not in ("timm", "torch", "weightless")
    if in_float32 and x_dtype == BF16 == model(x).dtype:
        assert (model(x) != stock(x)).float().mean() < 0.005  # the wrong family differs on a quarter


class HomeMade(nn.Module):
    def __init__(self, twist=lambda module, x, y: y):
        super().__init__()
        self.weight, self.epsilon, self.twist = nn.Parameter(torch.ones(8)), 1e-5, twist

    def forward(self, x):
        return self.twist(
            self, x, x / (x.square().mean(-1, keepdim=True) + self.epsilon).sqrt() * self.weight
        )


class OddRMSNorm(HomeMade):
    pass


def test_a_norm_is_found_by_behaviour_and_follows_its_epsilon():
    model, stock = with_twin(HomeMade(), rmsnorm=True)
    model.epsilon = stock.epsilon = 0.5
    assert_matches(model, stock, lambda m: m(torch.randn(4, 8)))
    assert ran("rmsnorm")


@pytest.mark.parametrize(
    "twist",
    [
        lambda m, x, y: x / (x.square().mean(-1, keepdim=True).sqrt() + m.epsilon) * m.weight,
        lambda m, x, y: x * (x.square().mean(-1, keepdim=True) + m.epsilon).rsqrt().detach() * m.weight,
        lambda m, x, y: nn.functional.dropout(y, 0.1, m.training),
        lambda m, x, y: (setattr(m, "last", y), y)[1],
        lambda m, x, y: (y, None, None),
    ],
    ids=["eps-outside-root", "detached", "dropout", "stateful", "tuple"],
)
def test_an_unknown_variant_is_left_alone_and_reported(twist):
    model = hyperacc.optimize(OddRMSNorm(twist), all=False, rmsnorm=True)
    assert type(model) is OddRMSNorm
    assert feature("rmsnorm")["status"] == "skipped"
    assert "OddRMSNorm (unknown variant)" in feature("rmsnorm")["reason"]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.linear, self.second = FAMILIES["gemma"](), nn.Linear(40, 40), FAMILIES["llama"]()

    def forward(self, x):
        return x + self.second(self.linear(self.first(x)))


def test_the_gradient_that_a_residual_shares_is_not_overwritten():
    model, stock = with_twin(randomized(Residual()), rmsnorm=True)
    x, grad = torch.randn(6, 40, requires_grad=True), torch.randn(6, 40)
    kept = grad.clone()
    close(*(torch.autograd.grad(m(x), x, grad)[0] for m in (model, stock)))
    assert torch.equal(grad, kept)
    assert ran("rmsnorm")


def test_autocast_with_a_float32_weight_on_four_axes():
    model, stock = with_twin(randomized(Residual()), rmsnorm=True)
    assert_matches(model, stock, torch.autocast("cpu")(lambda m: m(torch.randn(2, 3, 4, 40))), 2e-2)
    assert ran("rmsnorm")
    assert feature("rmsnorm")["calls"] == 2


def test_the_users_shape_error_passes_unchanged():
    model = only(nn.RMSNorm(8), rmsnorm=True)
    with pytest.raises(RuntimeError, match="normalized_shape"):
        model(torch.randn(2, 9))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": torch.ones(3)}, r"shape \[4\], got torch.float32\[3\]"),
        ({"cast": "both"}, "cast must be one of"),
        ({"x": torch.ones(4, dtype=torch.int64)}, "floating-point"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        ops.rms_norm(**{"x": torch.ones(2, 4)} | arguments)


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (0, 2, 3, 1)])
def test_the_result_has_the_layout_that_eager_code_would_give(order):
    model, stock = with_twin(upstream("llama", "LlamaRMSNorm")(6), rmsnorm=True)
    x = torch.randn(2, 6, 6, 6).permute(order)
    assert_matches(model, stock, lambda m: m(x))
    assert model(x).stride() == stock(x).stride()
