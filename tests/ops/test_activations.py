import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers.activations import ACT2FN

import hyperacc
from hyperacc import ops
from hyperacc.ops.core.samples import Maker
from tests.helpers import agree, assert_matches, feature, only, ran, tiny_llama, with_twin


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)))


@given(st.integers(1, 9), st.integers(1, 200), st.sampled_from([1e-3, 1.0, 30.0, 1e4]), st.integers(0, 99))
def test_any_size_and_scale_matches_float64(rows, width, scale, seed):
    both = (Maker(torch.float32, seed=seed)(rows, 2 * width, grad=False) * scale).requires_grad_()
    assert ops.backend_for(both) == "cpu"
    agree(ops.fast_gelu, tanh_gelu, both)
    for ours, activation in ((ops.swiglu, F.silu), (ops.geglu, tanh_gelu)):
        agree(
            lambda x, f=ours: f(*x.chunk(2, -1)), lambda x, f=activation: f(x[:, :width]) * x[:, width:], both
        )


def test_nan_stays_nan_and_the_layout_is_kept():
    x = torch.tensor([float("nan"), float("inf"), -200.0, 0.0])
    torch.testing.assert_close(
        ops.fast_gelu(x), torch.tensor([float("nan"), float("inf"), 0, 0]), equal_nan=True
    )
    image = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert ops.fast_gelu(image).stride() == image.stride()


@pytest.mark.parametrize(
    "key", ["gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh", "gelu_pytorch_tanh"]
)
def test_every_tanh_form_is_fused(key):
    if key not in ACT2FN:
        pytest.skip("this transformers lacks it")
    model, stock = with_twin(nn.Sequential(nn.Linear(4, 40), ACT2FN[key]), fast_gelu=True)
    assert_matches(model, stock, lambda m: m(torch.randn(9, 4) * 3))
    assert ran("fast_gelu")


@pytest.mark.parametrize("key", ["gelu", "gelu_python", "quick_gelu", "gelu_10", "tanh"])
def test_other_functions_keep_their_maths(key):
    model, stock = with_twin(nn.Sequential(nn.Linear(4, 40), ACT2FN[key]), fast_gelu=True)
    assert_matches(model, stock, lambda m: m(torch.randn(9, 4) * 3), 0)
    assert feature("fast_gelu")["calls"] == 0


@pytest.mark.parametrize(("setting", "calls"), [(True, 1), ("auto", 0)])
def test_torchs_function_is_patched_only_when_on(setting, calls):
    original = F.gelu
    model = only(nn.Linear(1, 1), fast_gelu=setting)
    agree(lambda x: F.gelu(x, approximate="tanh"), tanh_gelu, torch.randn(50, requires_grad=True))
    assert feature("fast_gelu")["calls"] == calls
    hyperacc.undo()
    assert F.gelu is original
    del model


class Block(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.w3, self.w2, self.w1, self.mix = nn.Linear(6, 20), nn.Linear(20, 6), nn.Linear(6, 20), mix

    def forward(self, x):
        return self.w2(self.mix(self.w3(x), self.w1(x)))


@pytest.mark.parametrize(
    "mix", [lambda a, b: a * F.silu(b), lambda a, b: tanh_gelu(a) * b], ids=["swiglu", "geglu"]
)
def test_a_gated_block_is_found_by_behaviour_and_its_hooks_run_once(mix):
    model, stock = with_twin(Block(mix), gated_mlp=True)
    calls = []
    for m in (model, stock):
        m.w1.register_forward_hook(lambda *arguments: calls.append(1) or arguments[2] * 2)
    assert_matches(model, stock, lambda m: m(torch.randn(5, 6)))
    assert ran("gated_mlp")
    assert len(calls) == 2


@pytest.mark.parametrize(
    "mix",
    [
        lambda a, b: F.gelu(a) * b,
        lambda a, b: F.silu(a.clamp(max=70)) * b,
        lambda a, b: F.silu(a) * (b + 1),
        lambda a, b: F.silu(a).detach() * b,
    ],
    ids=["erf", "clamped", "offset", "detached"],
)
def test_an_unknown_block_keeps_its_maths_and_is_reported(mix):
    model, stock = with_twin(Block(mix), gated_mlp=True, strict=False)
    assert_matches(model, stock, lambda m: m(torch.randn(5, 6)), 0)
    assert feature("gated_mlp")["calls"] == 0
    assert "Block" in feature("gated_mlp")["reason"]


def test_a_hook_on_the_activation_still_runs():
    model, seen = only(tiny_llama(), gated_mlp=True), []
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: seen.append(1))
    model(torch.arange(8)[None])
    assert (len(seen), feature("gated_mlp")["calls"]) == (1, 1)


def test_backward_recomputes_the_activation():
    saved = []
    gate, up = torch.randn(2, 9, requires_grad=True), torch.randn(2, 9, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()) or t, lambda t: t):
        ops.swiglu(gate, up)
    assert saved == [gate.data_ptr(), up.data_ptr()]
    with pytest.raises(ValueError, match="one shape"):
        ops.swiglu(gate, up[:1])
