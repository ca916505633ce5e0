import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from hyperacc import ops
from hyperacc.hardware import devices
from hyperacc.hardware.backends import use_backend
from hyperacc.ops.core.samples import Maker
from hyperacc.ops.transformer.experts.combine import combine
from tests.helpers import DEVICES, agree, assert_matches, close, feature, needs, only, ran, with_twin
from tests.skipping.jobs import follows, model_of, own_loss

DEEPSEEK = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0}
DEEPSEEK |= {"num_key_value_heads": 4, "head_dim": 64, "kv_lora_rank": 16, "q_lora_rank": 16}
MODELS = {
    "mixtral": {},
    "qwen3_moe": {"moe_intermediate_size": 16},
    "gpt_oss": {"num_local_experts": 8, "initializer_range": 1.0},
    "deepseek_v3": DEEPSEEK | {"moe_intermediate_size": 16, "num_experts_per_tok": 2},
}
TOKENS = torch.arange(3, 43).view(2, 20)
with_stacked_experts = needs("transformers", "5.0")


def loss_of(model):
    return model(TOKENS, labels=TOKENS).loss


def by_token(x, ids, weights, gate_up, down, gate_up_bias, down_bias):
    results = torch.zeros_like(x) + 0 * sum(
        t.sum() for t in (x, weights, gate_up, down, gate_up_bias, down_bias)
    )
    for token, choice in (ids < len(down)).nonzero().tolist():
        expert = ids[token, choice]
        gate, up = F.linear(x[token], gate_up[expert], gate_up_bias[expert]).chunk(2)
        results[token] += weights[token, choice] * F.linear(
            F.silu(gate) * up, down[expert], down_bias[expert]
        )
    return results


def arguments(tokens=6, choices=2, experts=5, hidden=8, inner=4, seed=0, device="cpu"):
    """One id stands for no expert."""
    make = Maker(torch.float32, device, seed)
    stacked = make(experts, 2 * inner, hidden), make(experts, hidden, inner)
    routing = make.integers(experts + 1, tokens, choices), make(tokens, choices)
    return make(tokens, hidden), *routing, *stacked, make(experts, 2 * inner), make(experts, hidden)


@given(*(st.integers(1, most) for most in (9, 3, 6, 40, 40)), st.integers(0, 99))
def test_any_sizes_match_float64(tokens, choices, experts, hidden, inner, seed):
    agree(
        ops.routed_experts,
        by_token,
        *arguments(tokens, choices, experts, hidden, inner, seed),
        tolerance=3e-5,
    )


@pytest.mark.parametrize("backend", DEVICES)
@pytest.mark.parametrize("grouped", [False, pytest.param(True, marks=needs("torch", "2.10"))])
def test_every_backend_with_and_without_torchs_grouped_product(backend, grouped, monkeypatch):
    monkeypatch.setattr(devices.Cpu, "has_grouped_gemm", lambda *_: grouped)
    with use_backend(backend):
        agree(ops.routed_experts, by_token, *arguments(device=DEVICES[backend]))


def test_torchs_products_on_request():
    agree(functools.partial(ops.routed_experts, own_gemm=False), by_token, *arguments())


def test_second_derivatives():
    def penalty(function):
        def run(x, *others):
            (grad,) = torch.autograd.grad(function(x, *others).mul(0.1).sin().sum(), x, create_graph=True)
            return grad

        return run

    agree(penalty(ops.routed_experts), penalty(by_token), *arguments(), tolerance=1e-4)


def test_bad_input_is_named():
    x, ids, *others = arguments()
    with pytest.raises(ValueError, match=r"expected x \[T, H\].*got torch.float32\[6, 7\]"):
        ops.routed_experts(x[:, 1:], ids, *others)
    with pytest.raises(IndexError, match="must not be negative, got -1"):
        ops.routed_experts(x, ids * 0 - 1, *others)
    with pytest.raises(IndexError, match="out of bounds"):
        combine(x, None, torch.full((3, 2), 6), torch.tensor([9]))


@with_stacked_experts
@pytest.mark.parametrize("implementation", ["grouped_mm", "eager"])
@pytest.mark.parametrize("kind", MODELS)
def test_models_match_stock(kind, implementation):
    model = model_of(kind, **MODELS[kind])
    model.set_experts_implementation(implementation)
    model, stock = with_twin(model, experts=True)
    assert_matches(model, stock, loss_of, 2e-3 if kind == "gpt_oss" else 1e-4)
    assert ran("experts") and feature("experts")["calls"] == 2


@with_stacked_experts
def test_idle_experts_get_zeros_as_in_stock_and_steps_keep_the_proof():
    pair = follows(model_of("qwen3_moe", **MODELS["qwen3_moe"]), own_loss(rows=2), experts=True)
    per_expert = pair.model.model.layers[0].mlp.experts.down_proj.grad.flatten(1).abs().sum(1)
    assert 0 < (per_expert == 0).sum() < len(per_expert)
    assert feature("experts")["calls"] == 6


@with_stacked_experts
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_half_precision(weights):
    stock = model_of("mixtral").model.layers[0].mlp.experts.to(weights)
    experts, (x, ids, routing, *_) = only(copy.deepcopy(stock), experts=True), arguments(hidden=32)
    assert_matches(experts, stock, torch.autocast("cpu")(lambda m: m(x.bfloat16(), ids, routing)), 3e-2)
    assert ran("experts")


@with_stacked_experts
def test_an_activation_that_is_changed_later_takes_effect():
    model, stock = with_twin(model_of("mixtral"), experts=True)
    for candidate in (model, stock):
        loss_of(candidate)
        candidate.model.layers[0].mlp.experts.act_fn = torch.nn.ReLU()
    close(loss_of(model), loss_of(stock))
    assert feature("experts")["calls"] == 3
