"""`padding` changes no value, whatever reads a masked position."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from hyperacc.hardware import native
from hyperacc.ops.layers.matmul import gemm
from tests.helpers import agree, as_stock, close, feature, needs, only
from tests.skipping.jobs import Encoder, batch_of, classify, follows, model_of, own_loss, unlabelled

sides = pytest.mark.parametrize("side", ["right", "left"])


def test_without_packing_the_report_claims_backward_only():
    follows(model_of("llama"), own_loss())
    padding = feature("padding")
    assert (padding["status"], padding["calls"], padding["rows_skipped"]) == ("applied", 3, 0)
    assert padding["reason"].startswith("backward only")


@sides
@pytest.mark.parametrize(
    ("kind", "head", "changes"),
    [
        ("llama", "CausalLM", {"attn_implementation": "eager"}),
        ("llama", "CausalLM", {"attention_dropout": 0.2}),
        ("mistral", "CausalLM", {"sliding_window": 3}),
        ("bert", "MaskedLM", {}),
    ],
)
def test_models_with_their_dropout_and_their_cache(kind, head, changes, side):
    follows(model_of(kind, head, **changes), own_loss(side=side), steps=2)
    assert feature("padding")["calls"] == 2


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("pools_padding", [True, False])
def test_a_hand_written_encoder(batch_first, pools_padding):
    follows(Encoder(batch_first), classify(pools_padding=pools_padding), steps=2)
    assert feature("padding")["calls"] == (0 if pools_padding else 2)


def test_masked_positions_and_each_copy_of_a_prefix_have_stocks_values_and_gradients():
    pair = follows(model_of("llama"), own_loss(shared=8), steps=2, all=True)
    pair.stock.load_state_dict(pair.model.state_dict())

    def seen(model):
        output = model(**batch_of(2, shared=8), output_hidden_states=True)
        return output.logits, *output.hidden_states, *torch.autograd.grad(output.loss, output.hidden_states)

    for got, want in zip(seen(pair.model), as_stock(seen, pair.stock), strict=True):
        close(got, want, 1e-4)


def test_a_loss_that_begins_to_read_the_padding():
    def loss_of(model, step):
        output = model(**batch_of(step), output_hidden_states=True)
        return output.loss + (step % 3 == 2) * output.hidden_states[1].square().mean()

    follows(model_of("llama"), loss_of, steps=4, all=True)
    assert feature("padding")["status"] == "applied"


def test_advantages_that_are_whitened_over_all_positions():
    def loss_of(model, step):
        batch = unlabelled(batch_of(step))
        scores = model(**batch).logits.log_softmax(-1).gather(-1, batch["input_ids"][..., None])[..., 0]
        advantages = ((scores - scores.mean()) / scores.std()).detach()
        return (scores * advantages * batch["attention_mask"]).mean()

    follows(model_of("llama"), loss_of, all=True)


def test_experts_with_a_capacity_drop_stocks_tokens():
    sizes = {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 2, "num_decoder_layers": 2, "num_experts": 2}
    sparse = {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "expert_capacity": 4}
    model = model_of("switch_transformers", "Seq2SeqLM", decoder_start_token_id=0, **sizes, **sparse)
    follows(model, own_loss(side="left"), tolerance=5e-4, all=True)


@needs("torch", "2.6")
def test_a_gradient_penalty():
    def loss_of(model, step):
        loss = model(**batch_of(step)).loss
        (grad,) = torch.autograd.grad(loss, model.model.embed_tokens.weight, create_graph=True)
        return loss + grad.square().sum()

    follows(model_of("llama", attn_implementation="eager"), loss_of, tolerance=1e-3)


class FirstRow(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 8))

    def forward(self, x):
        return self.layers(x)[:, 0].square().sum()


def test_rows_without_a_gradient_are_left_out_of_backward_with_no_mask():
    follows(FirstRow(), lambda model, _: model(torch.randn(4, 10, 8)), padding=True)
    assert feature("padding")["calls"] == 3


def test_infinity_in_a_row_without_a_gradient_still_gives_nan():
    model, x = only(FirstRow(), padding=True), torch.randn(4, 10, 8)
    x[1, 5, 2] = torch.inf
    model(x).backward()
    assert model.layers[0].weight.grad.isnan().any()


@pytest.mark.skipif(not native.is_tuned(), reason="needs AVX2")
@pytest.mark.parametrize("name", ["multiply_rows", "sum_rows"])
def test_a_wrong_product_of_rows_is_never_used(name, monkeypatch):
    right = getattr(gemm, name)
    monkeypatch.setattr(gemm, name, lambda *args: 1.01 * right(*args))
    follows(
        FirstRow(), lambda model, _: model(torch.randn(4, 10, 8)), padding=True, matmul="auto", strict=False
    )
    assert "product of chosen rows is not used" in feature("padding")["reason"]


@pytest.mark.parametrize("matmul", ["auto", False])
def test_products_with_rows_of_zeros_match_float64(matmul):
    model = only(nn.Identity(), padding=True, matmul=matmul)
    sizes = st.sampled_from([1, 5, 17, 70])

    @given(st.sampled_from([1, 9, 300, 3500]), sizes, sizes, st.floats(0, 0.7), st.booleans(), st.booleans())
    @example(40, 530, 600, 0.5, True, False)  # several blocks
    def check(rows, inputs, outputs, share, is_transposed, is_strided):
        torch.manual_seed(rows)
        x = torch.randn(rows, 2 * inputs)[:, :: 2 if is_strided else 1][:, :inputs]
        weight = torch.randn(outputs, inputs).t() if is_transposed else torch.randn(inputs, outputs)
        # Some rows have a gradient in their last column only.
        scale = (torch.rand(rows, 1) < share) * (torch.arange(outputs) >= (outputs - 1) * (x[:, :1] > 0))
        multiply = lambda x, weight: x @ weight * scale.to(x)  # noqa: E731
        agree(
            multiply,
            lambda x, w: (x[:, :, None] * w).sum(1) * scale,
            x.requires_grad_(),
            weight.requires_grad_(),
        )

    check()
    assert feature("padding")["calls"] > 20
    del model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("mask_batch", [0, 1, 4])
@pytest.mark.parametrize("has_gradient", [[0, 0, 0, 0], [0, 1, 0, 1], [1, 1, 1, 1]], ids=str)
def test_examples_without_a_gradient_are_left_out_of_attentions_backward(has_gradient, mask_batch, dtype):
    model, factors = only(nn.Identity(), padding=True), torch.tensor(has_gradient).view(4, 1, 1, 1)
    inputs = [torch.randn(4, n, 3, 8).to(dtype).transpose(1, 2).requires_grad_() for n in (9, 11, 11)]
    mask = torch.randn(mask_batch, 1, 9, 11).to(dtype) if mask_batch else None

    def gradients():
        result = nn.functional.scaled_dot_product_attention(*inputs, mask) * factors
        return torch.autograd.grad(result.square().sum(), inputs)

    for got, want in zip(gradients(), as_stock(gradients), strict=True):
        assert torch.equal(got, want) and got.stride() == want.stride()
    assert feature("padding")["calls"] == (0 in has_gradient)
    del model


def test_nan_in_an_example_without_a_gradient_still_reaches_attentions_gradients():
    model, x = only(nn.Identity(), padding=True), torch.randn(2, 2, 5, 8)
    x[1, 0, 2, 3] = torch.nan
    x.requires_grad_()
    nn.functional.scaled_dot_product_attention(x, x, x)[0].sum().backward()
    assert x.grad[1].isnan().any() and x.grad[0].isfinite().all()
    del model
