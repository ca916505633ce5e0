import pytest
import torch
from torch import nn

from tests.helpers import feature, ran
from tests.skipping.jobs import (
    batch_of,
    follows,
    masked_in,
    model_of,
    own_loss,
    skipped,
    unlabelled,
    with_lora,
)

SHARED = 10


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("llama", {"attn_implementation": "eager"}),
        ("mistral", {"sliding_window": 3}),
        ("mixtral", {"num_local_experts": 4}),
        ("gpt2", {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}),
    ],
)
def test_a_system_prompt_is_computed_once(kind, changes):
    follows(model_of(kind, **changes), own_loss(shared=SHARED), shared_prefix=True)
    assert feature("shared_prefix")["calls"] == 3
    assert 0 <= skipped("shared_prefix") - 3 * 3 * SHARED < 3, "the next token may agree by chance"
    assert skipped("padding") == masked_in([1, 2], shared=SHARED)


def log_probabilities(model, tokens, mask):
    logits = model(input_ids=tokens, attention_mask=mask).logits[:, :-1]
    return logits.log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0] * mask[:, 1:]


def test_preference_pairs():
    def loss_of(model, step):
        prompts, answers = torch.randint(3, 96, (2, SHARED)).repeat(2, 1), batch_of(step)
        tokens = torch.cat([prompts, answers["input_ids"]], 1)
        chosen, rejected = log_probabilities(model, tokens, (tokens != 0).long()).sum(1).chunk(2)
        return -nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean()

    follows(model_of("llama"), loss_of)
    assert skipped("shared_prefix") >= 3 * 2 * SHARED
    assert ran("attention")


def test_groups_whose_prompts_are_padded_on_the_left():
    def loss_of(model, step):
        prompts = batch_of(step, "left", rows=2)["input_ids"].repeat_interleave(3, 0)
        answers = batch_of(step + 9, rows=6)["input_ids"]
        tokens = torch.cat([prompts, answers], 1)
        found = log_probabilities(model, tokens, (tokens != 0).long())[:, -answers.shape[1] :]
        return (found * torch.randn(6, 1)).mean()

    follows(model_of("llama"), loss_of)
    assert skipped("shared_prefix") > 3 * 2 * 14
    assert skipped("padding") > 0


def test_each_copy_may_have_its_own_label():
    def loss_of(model, step):
        tokens = batch_of(step, shared=SHARED)["input_ids"]
        return model(input_ids=tokens, labels=torch.randint(96, tokens.shape)).loss

    follows(model_of("llama"), loss_of)
    assert skipped("shared_prefix") >= 3 * 3 * SHARED


def with_noise():
    model = model_of("llama")
    model.model.embed_tokens.register_forward_hook(lambda module, args, y: y + 0.1 * torch.randn_like(y))
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: model_of("gpt2"), "random numbers"),
        (lambda: model_of("llama", attention_dropout=0.1), "random numbers"),
        (lambda: with_lora(model_of("llama"), 0.1), "random numbers"),
        (with_noise, "random numbers"),
        (lambda: model_of("bert", "MaskedLM").eval(), "bidirectional"),
    ],
    ids=["dropout", "attention dropout", "LoRA's dropout", "noise", "bidirectional"],
)
def test_it_declines_where_the_rows_differ(build, reason):
    follows(build(), own_loss(shared=SHARED))
    assert (feature("shared_prefix")["status"], skipped("shared_prefix")) == ("skipped", 0)
    assert reason in feature("shared_prefix")["reason"]


def other_positions(batch):
    return {"position_ids": torch.arange(batch["input_ids"].shape[1]) * torch.arange(1, 5)[:, None]}


def other_masks(batch):
    return {
        "attention_mask": batch["attention_mask"].index_put(
            tuple(torch.arange(4).expand(2, 4)), torch.tensor(0)
        )
    }


def a_mask_that_looks_ahead(batch):
    length = batch["input_ids"].shape[1]
    return {"attention_mask": torch.ones(4, 1, length, length, dtype=torch.bool)}


@pytest.mark.parametrize("change", [other_positions, other_masks, a_mask_that_looks_ahead])
def test_equal_tokens_with_other_arguments(change):
    def loss_of(model, step):
        batch = batch_of(step, shared=SHARED)
        return model(**batch | (change(batch) if step else {})).loss

    follows(model_of("llama"), loss_of)
    assert feature("shared_prefix")["calls"] == 1


class WithImages(nn.Module):
    """An image enters through a projection that starts at zero."""

    def __init__(self):
        super().__init__()
        self.text, self.projection = model_of("llama"), nn.Linear(5, 32, bias=False)
        nn.init.zeros_(self.projection.weight)

    def forward(self, input_ids, images, **rest):
        x = self.text.model.embed_tokens(input_ids) + self.projection(images)[:, None]
        return self.text(inputs_embeds=x, **rest).loss


def test_equal_tokens_with_other_images():
    follows(
        WithImages(), lambda model, step: model(**batch_of(step, shared=SHARED), images=torch.randn(4, 5))
    )
    assert skipped("shared_prefix") == 0
    assert "`images`" in feature("shared_prefix")["reason"]


@pytest.mark.filterwarnings("ignore::FutureWarning")  # the newest transformers has renamed the argument
def test_the_cache_holds_every_sequences_keys():
    def loss_of(model, step):
        batch = unlabelled(batch_of(step, shared=SHARED))
        cache = model(input_ids=batch["input_ids"], use_cache=True).past_key_values
        tokens = torch.randint(96, (4, 3))
        return model(input_ids=tokens, labels=tokens, past_key_values=cache).loss

    follows(model_of("llama"), loss_of)
    assert skipped("shared_prefix") >= 3 * 3 * SHARED


def test_unrelated_sequences_are_left_alone():
    follows(model_of("llama"), own_loss(side="left"))
    assert feature("shared_prefix")["reason"] == "the sequences of a batch do not begin alike"
