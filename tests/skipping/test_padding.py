import pytest
import torch
from torch import nn

import hyperacc
from tests.helpers import as_stock, close, feature, needs, only, ran
from tests.skipping.jobs import (
    Encoder,
    Pair,
    batch_of,
    causal_loss,
    classify,
    follows,
    masked_in,
    model_of,
    one_step,
    own_loss,
    skipped,
    unlabelled,
)

sides = pytest.mark.parametrize("side", ["right", "left"])


def test_the_first_step_is_watched_and_later_ones_leave_out_the_padding():
    pair = follows(model_of("llama"), own_loss(), steps=1)
    pair.follow(own_loss(), steps=3)
    found = feature("padding")
    assert (found["status"], found["reason"]) == ("applied", "masked positions")
    assert found["rows"] == sum(batch_of(step)["input_ids"].numel() for step in range(4))
    assert found["rows_skipped"] == masked_in(range(1, 4))
    assert found["share_skipped"] == found["rows_skipped"] / found["rows"]
    assert ran("attention")


def test_the_products_really_have_fewer_rows():
    pair = follows(model_of("llama"), own_loss(), steps=2)
    batch = batch_of(2)
    with torch.profiler.profile(record_shapes=True) as profile:
        pair.model(**batch)
    rows = {event.input_shapes[0][0] for event in profile.events() if event.name == "aten::mm"}
    assert int(batch["attention_mask"].sum()) in rows
    assert batch["input_ids"].numel() not in rows


@sides
@pytest.mark.parametrize(
    ("kind", "head", "changes"),
    [
        ("llama", "CausalLM", {}),
        ("llama", "CausalLM", {"attn_implementation": "eager"}),
        ("llama", "CausalLM", {"attention_dropout": 0.2}),
        ("mistral", "CausalLM", {"sliding_window": 3}),
        ("gpt2", "CausalLM", {}),
        ("bert", "MaskedLM", {}),
    ],
)
def test_models_with_their_dropout_and_their_cache(kind, head, changes, side):
    follows(model_of(kind, head, **changes), own_loss(side=side))
    assert skipped("padding") == masked_in([1, 2])


@sides
def test_positions_that_start_after_the_padding_index(side):
    follows(model_of("roberta", "MaskedLM"), own_loss(side=side, pad=1))
    assert skipped("padding") == masked_in([1, 2])


def test_positions_with_several_axes():
    import transformers

    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 96}
    config = transformers.AutoConfig.for_model(
        "qwen2_vl_text", num_attention_heads=4, num_key_value_heads=2, rope_scaling=rope, **sizes
    )

    def loss_of(model, step):
        batch = unlabelled(batch_of(step, shared=8))
        positions = torch.randint(20, (3, *batch["input_ids"].shape))
        hidden = model(**batch, position_ids=positions).last_hidden_state
        return (hidden * batch["attention_mask"][..., None]).sin().mean()

    follows(transformers.models.qwen2_vl.modeling_qwen2_vl.Qwen2VLTextModel(config), loss_of)
    assert (skipped("padding"), skipped("shared_prefix")) == (masked_in([1, 2], shared=8), 0)


def test_the_last_padding_on_the_left_predicts_the_first_token():
    def loss_of(model, step):
        batch = batch_of(step, "left")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return model(**batch | {"labels": labels}).loss

    follows(model_of("llama"), loss_of)
    assert skipped("padding") == masked_in([1, 2]) - 2 * 3


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_an_encoder_and_a_decoder_with_a_mask_each(kind):
    def loss_of(model, step):
        source, target = unlabelled(batch_of(step)), batch_of(step + 7)
        return model(**source, labels=target["labels"], decoder_attention_mask=target["attention_mask"]).loss

    sizes = {
        "t5": {"d_ff": 48, "d_kv": 8, "num_decoder_layers": 2, "decoder_start_token_id": 0},
        "bart": {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "decoder_layers": 2},
    }
    follows(model_of(kind, "Seq2SeqLM", **sizes[kind]), loss_of)
    assert skipped("padding") == masked_in([1, 2, 8, 9])


@sides
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("norm_first", [True, False])
def test_a_hand_written_encoder(side, batch_first, norm_first):
    follows(Encoder(batch_first, norm_first=norm_first), classify(side))
    assert skipped("padding") == masked_in([1, 2])


def labels_equal_to_the_inputs(model, step):
    batch = batch_of(step)
    return model(**batch | {"labels": batch["input_ids"]}).loss


def pooling_without_the_mask(model, step):
    return model.model(**unlabelled(batch_of(step))).last_hidden_state.mean(1).sin().sum()


def a_penalty_on_hidden_states(model, step):
    output = model(**batch_of(step), output_hidden_states=True)
    return output.loss + output.hidden_states[1].square().mean()


def a_penalty_on_all_logits(model, step):
    output = model(**batch_of(step))
    return output.loss + 0.1 * output.logits.logsumexp(-1).square().mean()


@pytest.mark.parametrize(
    "loss_of",
    [
        labels_equal_to_the_inputs,
        pooling_without_the_mask,
        a_penalty_on_hidden_states,
        a_penalty_on_all_logits,
    ],
)
def test_a_loss_that_reads_the_padding(loss_of):
    follows(model_of("llama"), loss_of)
    assert skipped("padding") == 0
    assert feature("padding")["reason"] == "the loss reads the masked positions, so forward computes them"


def test_a_hand_written_encoder_that_pools_the_padding():
    follows(Encoder(), classify(pools_padding=True))
    assert skipped("padding") == 0


def test_the_balancing_loss_of_experts():
    def loss_of(model, step):
        batch = batch_of(step)
        output = model(**batch, output_router_logits=True)
        return output.loss + sum(logits.softmax(-1).square().mean() for logits in output.router_logits)

    follows(model_of("mixtral", num_local_experts=4), loss_of)
    assert skipped("padding") == 0


def test_the_balancing_loss_that_takes_the_mask():
    model = model_of("mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=1.0)
    follows(model, own_loss())
    assert skipped("padding") == masked_in([1, 2])


def test_a_teacher_under_no_grad_is_exact_everywhere():
    pair = follows(model_of("llama"), own_loss(shared=8))
    pair.stock.load_state_dict(pair.model.state_dict())
    batch, before = unlabelled(batch_of(5, shared=8)), hyperacc.report().to_dict()["features"]
    with torch.no_grad():
        logits = pair.model(**batch).logits
        close(logits, as_stock(pair.stock, **batch).logits)
    assert type(logits) is torch.Tensor
    assert all(feature(name) == before[name] for name in ("padding", "shared_prefix", "ignored_labels"))


def test_a_reference_model_beside_the_trained_one_changes_nothing_in_the_report():
    pair, reference = Pair(model_of("llama")), only(model_of("llama"), padding="auto")

    def loss_of(model, step):
        with torch.no_grad():
            baseline = reference(**batch_of(step)).loss
        return model(**batch_of(step)).loss + baseline

    pair.follow(loss_of)
    assert (feature("padding")["reason"], skipped("padding")) == ("masked positions", masked_in([1, 2]))


class Mixing(nn.Module):
    """Row-wise layers around one that mixes positions, and a loss on the real ones."""

    def __init__(self, kind):
        super().__init__()
        self.embedding, self.before, self.after = nn.Embedding(96, 16), nn.Linear(16, 16), nn.Linear(16, 16)
        self.mixer = Mixer(kind)

    def forward(self, tokens, mask):
        x = self.after(self.mixer(self.before(self.embedding(tokens))))
        return (x.sin() * mask[..., None]).mean()


class Mixer(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.linear, self.gate = kind, nn.Linear(16, 16), nn.Parameter(torch.zeros(()))
        self.conv, self.norm = nn.Conv1d(16, 16, 3, padding=2), nn.BatchNorm1d(16)

    def forward(self, x):
        x, length = self.linear(x), x.shape[1]
        if self.kind == "convolution":
            return self.conv(x.mT)[..., 1 : length + 1].mT
        if self.kind == "causal convolution":
            return self.conv(x.mT)[..., :length].mT
        if self.kind == "linear attention":
            return x @ (x.mT @ x) / length
        if self.kind == "batch norm":
            return self.norm(x.flatten(0, 1)).view_as(x)
        if self.kind == "running sum":
            return x.cumsum(1)
        return x + self.gate * x.roll(-1, 1)  # which mixes only once it has been trained


@pytest.mark.parametrize(
    "kind", ["convolution", "causal convolution", "linear attention", "batch norm", "running sum"]
)
def test_layers_that_mix_positions_stay_exact_as_the_padding_changes_sides(kind):
    def loss_of(model, step):
        batch = batch_of(step, "right" if step < 3 else "left")
        return model(batch["input_ids"], batch["attention_mask"])

    follows(Mixing(kind), loss_of, steps=6)
    is_causal = kind in ("causal convolution", "running sum")
    assert skipped("padding") == (masked_in([1, 2]) if is_causal else 0)


@needs("transformers", "5")
@sides
def test_a_gated_convolution_that_relies_on_zeros_at_the_padding(side):
    follows(model_of("lfm2", layer_types=["conv", "full_attention"]), own_loss(side=side, shared=8))
    assert skipped("padding") > 0


@sides
def test_a_padding_token_whose_embedding_is_zero(side):
    follows(model_of("llama", pad_token_id=0), own_loss(side=side))
    assert skipped("padding") == masked_in([1, 2])


def test_a_gate_that_begins_to_mix_positions_is_caught():
    def loss_of(model, step):
        batch = batch_of(step)
        return model(batch["input_ids"], batch["attention_mask"])

    with pytest.raises(hyperacc.StrictError, match="taken back: in step 2"):
        follows(Mixing("gate"), loss_of)


def test_a_step_whose_labels_reach_the_padding_is_computed_in_full(log):
    pair = follows(model_of("llama"), own_loss(), steps=2)
    before = skipped("padding")
    pair.follow(labels_equal_to_the_inputs, steps=2)
    assert skipped("padding") == before
    pair.follow(own_loss(), steps=1)
    assert skipped("padding") == before + masked_in([4])
    assert not [line for line in log if line.startswith("WARNING")]


def test_a_gradient_at_a_skipped_row_takes_the_feature_back(log):
    pair = follows(model_of("llama"), own_loss(), steps=2, strict=False)
    one_step(pair.model, a_penalty_on_hidden_states, 2)
    (warning,) = [line for line in log if line.startswith("WARNING")]
    assert "[padding] taken back: in step 3" in warning
    assert feature("padding")["status"] == "reverted"
    pair.follow(a_penalty_on_hidden_states)


@pytest.mark.parametrize("pad", [None, 0])
def test_strict_raises_then(pad):
    pair = follows(model_of("llama", pad_token_id=pad), own_loss(), steps=2)
    with pytest.raises(hyperacc.StrictError, match="padding: taken back: in step 3"):
        one_step(pair.model, a_penalty_on_hidden_states, 2)


def test_a_masked_position_holds_finite_values_and_the_others_hold_stocks():
    pair = follows(model_of("llama"), own_loss(), steps=2)
    pair.stock.load_state_dict(pair.model.state_dict())
    batch = batch_of(2)
    ours = pair.model(**batch, output_hidden_states=True)
    theirs, is_real = as_stock(pair.stock, **batch, output_hidden_states=True), batch["attention_mask"] == 1
    for got, want in zip(
        (ours.logits, *ours.hidden_states), (theirs.logits, *theirs.hidden_states), strict=True
    ):
        assert got.isfinite().all()
        close(got[is_real], want[is_real])
    assert not torch.allclose(ours.logits[~is_real], theirs.logits[~is_real])


def test_hooks_see_stocks_shapes():
    model, shapes = model_of("llama"), []
    mlp = model.model.layers[0].mlp
    for module in (mlp, mlp.up_proj, mlp.act_fn):
        module.register_forward_hook(lambda _, args, y: shapes.append(y.shape[:2]))
    follows(model, own_loss())
    assert shapes == [batch_of(step)["input_ids"].shape for step in range(3) for _ in range(6)]
    assert skipped("padding") > 0


def test_a_mask_of_all_ones_with_the_cache_on_keeps_the_sequences_apart():
    def loss_of(model, step):
        batch = batch_of(step)
        mask = torch.ones_like(batch["attention_mask"]) if step % 2 else batch["attention_mask"]
        return model(**batch | {"attention_mask": mask}, use_cache=True).loss

    follows(model_of("llama"), loss_of, steps=5)
    assert skipped("padding") == masked_in([2, 4])


@pytest.mark.filterwarnings("ignore::FutureWarning")  # the newest transformers has renamed the argument
def test_a_cache_that_a_second_call_continues():
    def loss_of(model, step):
        prompt, answer = unlabelled(batch_of(step, "left")), batch_of(step + 3)
        cache = model(**prompt, use_cache=True).past_key_values
        mask = torch.cat([prompt["attention_mask"], answer["attention_mask"]], 1)
        return model(**answer | {"attention_mask": mask}, past_key_values=cache).loss

    follows(model_of("llama"), loss_of)
    assert skipped("padding") > 0


@pytest.mark.parametrize("row", [0, 2])
def test_a_sequence_that_is_all_padding(row):
    def loss_of(model, step):
        batch = batch_of(step)
        batch["attention_mask"][row], batch["labels"][row] = 0, -100
        return model(**batch).loss

    follows(model_of("llama"), loss_of)
    assert skipped("padding") > masked_in([1, 2])


def test_token_types_are_not_taken_for_a_mask():
    def loss_of(model, step):
        batch = batch_of(step)
        return model(**batch, token_type_ids=(batch["labels"] >= 0).long()).loss

    follows(model_of("bert", "MaskedLM"), loss_of)
    assert skipped("padding") == masked_in([1, 2])


def test_a_loss_that_the_script_computes():
    def loss_of(model, step):
        batch = batch_of(step)
        return causal_loss(model(**unlabelled(batch)).logits, batch["labels"])

    follows(model_of("llama"), loss_of)
    assert skipped("padding") == masked_in([1, 2])


@needs("torch", "2.6")
def test_a_gradient_penalty():
    def loss_of(model, step):
        loss = model(**batch_of(step)).loss
        (grad,) = torch.autograd.grad(loss, model.model.embed_tokens.weight, create_graph=True)
        return loss + grad.square().sum()

    follows(model_of("llama", attn_implementation="eager"), loss_of, tolerance=1e-3)
    assert skipped("padding") > 0


class FirstRow(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 8))

    def forward(self, x):
        return self.layers(x)[:, 0].square().sum()


def test_rows_without_a_gradient_are_left_out_of_backward_with_no_mask():
    follows(FirstRow(), lambda model, _: model(torch.randn(4, 10, 8)), padding=True)
    assert (feature("padding")["rows"], skipped("padding")) == (3 * 40, 3 * 36)


def test_infinity_in_a_row_without_a_gradient_still_gives_nan():
    model, x = only(FirstRow(), padding=True), torch.randn(4, 10, 8)
    x[1, 5, 2] = torch.inf
    model(x).backward()
    assert model.layers[0].weight.grad.isnan().any()


def test_under_deterministic_algorithms_auto_leaves_forward_alone():
    torch.use_deterministic_algorithms(True)
    Pair(model_of("llama")).follow(own_loss())
    assert "backward only" in feature("padding")["reason"]
    assert skipped("padding") == 0
