"""A feature's `calls` and rows, and the layers left alone, against counts of the job's own."""

import collections

import pytest
import torch
from torch import nn

import hyperacc
from tests.helpers import feature, only, tiny_llama
from tests.skipping.jobs import batch_of, model_of, needs_lazy_logits, needs_packing


def train(model, loss, steps=4):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for step in range(steps):
        loss(step).backward()
        optimizer.step()
        optimizer.zero_grad()


def test_calls_and_layers_agree_with_hooks_in_a_step_that_accumulates():
    model, calls = tiny_llama(), collections.Counter()
    optimizer = only(torch.optim.AdamW(model.parameters()), optimizer=True)
    only(model, rmsnorm=True, gated_mlp=True)
    for layer in model.model.layers:
        for module in (layer.input_layernorm, layer.post_attention_layernorm):
            module.register_forward_hook(lambda *_: calls.update(["rmsnorm"]))
        layer.register_forward_hook(lambda *_: calls.update(["gated_mlp"]))
    model.model.norm.register_forward_hook(lambda *_: calls.update(["rmsnorm"]))
    optimizer.register_step_post_hook(lambda *_: calls.update(["optimizer"]))
    for step in range(6):
        model(**batch_of(step)).loss.backward()
        if step % 2:
            optimizer.step()
    assert {name: feature(name)["calls"] for name in calls} == calls and len(calls) == 3
    layers = collections.Counter(type(module).__name__ for module in model.modules())
    left = {entry["layer"]: entry["count"] for entry in hyperacc.report().left_alone()}
    assert left == {name: layers[name] for name in ("Linear", "Embedding", "LlamaRotaryEmbedding")}


@needs_packing[0]
@needs_packing[1]
@pytest.mark.parametrize("reads_padding", [False, True])
def test_padding_s_rows_are_the_mask_s(reads_padding):
    model, masks = only(model_of("llama").model, padding=True), []

    def loss(step):
        batch = batch_of(step)
        masks.append(mask := batch["attention_mask"].bool())
        hidden = model(batch["input_ids"], mask.long()).last_hidden_state
        if reads_padding:
            hidden.detach().numpy()
        return hidden[mask].square().mean()

    train(model, loss, 1)
    rows, real = (len(model.layers) * count for count in (masks[0].numel(), int(masks[0].sum())))
    found = feature("padding")
    assert (found["rows"], found["fills"]) == (rows, reads_padding)
    assert found["rows_skipped"] == (0 if reads_padding else rows - real)
    assert found["share_skipped"] == found["rows_skipped"] / rows


@needs_lazy_logits
@pytest.mark.parametrize("reads_logits", [False, True])
def test_logits_are_skipped_if_they_have_no_label_and_are_not_read(reads_logits):
    model, labels = only(model_of("llama"), ignored_labels=True), batch_of(0)["labels"]

    def loss(step):
        output = model(**batch_of(step))
        if reads_logits:
            output.logits.detach().numpy()
        return output.loss

    train(model, loss, 1)
    found = feature("ignored_labels")
    assert (found["calls"], found["rows"]) == (1, labels.numel())
    assert found["rows_skipped"] == (0 if reads_logits else labels.numel() - (labels[:, 1:] >= 0).sum())


def test_rows_that_only_backward_leaves_out_are_not_called_skipped(log):
    """As in a detector's box head, few rows have a gradient."""
    model = only(nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)), padding=True)
    train(model, lambda _: model(torch.randn(300, 32))[:10].abs().mean())
    hyperacc.undo()
    found = feature("padding")
    assert (found["calls"], found["rows_skipped"], found["share_skipped"]) == (4, 0, 0)
    assert "backward only" in found["reason"] and "Acted: padding" in log[0] and "skipped" not in "".join(log)
