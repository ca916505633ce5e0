"""Whole models on the best device that there is, which on a GPU means Triton and the compiler."""

import copy

import pytest
import torch

import hyperacc
from hyperacc.ops.core.samples import Maker
from tests.helpers import assert_matches, feature, needs, only, ran, tiny_llama, with_twin
from tests.skipping.jobs import batch_of, follows, model_of, skipped

DEVICE, BACKEND = ("cuda", "triton") if torch.cuda.is_available() else ("cpu", "cpu")
FEATURES = ("rmsnorm", "rope", "gated_mlp", "cross_entropy")


def loss_of(model):
    tokens = torch.arange(64, device=DEVICE).view(2, 32)
    return model(tokens, labels=tokens).loss


@pytest.mark.parametrize("half", [False, True])
def test_the_kernels_match_stock(half):
    model, stock = with_twin(tiny_llama().to(DEVICE), **dict.fromkeys(FEATURES, True))
    run = torch.autocast(DEVICE, torch.bfloat16, enabled=half)(loss_of)
    assert_matches(model, stock, run, 5e-2 if half else 1e-4)
    assert all(ran(name, BACKEND) for name in FEATURES)


def test_the_default_set_follows_stock(fresh_compiler):
    def losses(model, change):
        model, optimizer = change(model), change(torch.optim.AdamW(model.parameters(), 1e-2))
        for _ in range(4):
            optimizer.zero_grad()
            (loss := loss_of(model)).backward()
            optimizer.step()
            yield loss.item()

    stock = tiny_llama().to(DEVICE)
    model = copy.deepcopy(stock)
    expected = list(losses(stock, lambda part: part))
    assert list(losses(model, lambda part: hyperacc.optimize(part, strict=True))) == pytest.approx(
        expected, rel=1e-3
    )
    assert feature("optimizer")["status"] == "applied"
    assert (feature("compile")["status"] == "applied") == (DEVICE == "cuda")


@needs("torch", "2.6")
def test_skipped_rows_follow_stock():
    def padded_loss(model, step):
        return model(**{name: t.to(DEVICE) for name, t in batch_of(step, shared=10).items()}).loss

    follows(model_of("llama").to(DEVICE), padded_loss, steps=4)
    assert skipped("ignored_labels")


@needs("transformers", "5.0")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_experts_match_stock(dtype):
    stock = model_of("mixtral").model.layers[0].mlp.experts.to(DEVICE, dtype)
    experts, make = only(copy.deepcopy(stock), experts=True), Maker(dtype, DEVICE)
    arguments = make(64, 32), make.integers(8, 64, 2), make(64, 2)
    assert_matches(experts, stock, lambda m: m(*arguments), 3e-2 if dtype == torch.bfloat16 else 1e-4)
    assert ran("experts", BACKEND)


def test_recomputation_draws_the_same_dropout():
    def dropped_loss(model, step):
        return loss_of(model)

    follows(model_of("gpt2").to(DEVICE), dropped_loss, recompute=True)
    assert feature("recompute")["calls"] == 6


@pytest.mark.skipif(DEVICE == "cpu", reason="needs CUDA graphs")
def test_cuda_graphs_with_accumulation_and_validation(fresh_compiler):
    def accumulated(model):
        loss_of(model).backward()
        with torch.no_grad():
            kept = [loss_of(model) for _ in range(2)]
        return loss_of(model) + sum(kept)

    model, stock = with_twin(tiny_llama().to(DEVICE), compile=True, compile_mode="reduce-overhead")
    optimizer = torch.optim.SGD(model.parameters(), 0)
    for _ in range(4):
        assert_matches(model, stock, accumulated, 1e-3)
        optimizer.step()
    assert feature("compile")["calls"] == 4 * 4 * 2
