"""`shared_prefix` computes each node of a batch's prefix tree once, and only where that is proved exact."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import hyperacc
from hyperacc.passes.model.packing.tree import PrefixTree
from tests.helpers import as_stock, close, feature, only, slow
from tests.skipping.jobs import (
    Pair,
    causal_loss,
    follows,
    groups_of,
    merges,
    model_of,
    needs_packing,
    own_loss,
    skipped,
    unlabelled,
    with_lora,
)

pytestmark = [*needs_packing, pytest.mark.usefixtures("fresh_compiler")]
NO_DROPOUT = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)


def group_loss(**settings):
    return lambda model, step: model(**groups_of(step, **settings)).loss


def prefixes_in(batch):
    """The number of distinct prefixes, by brute force. A token's position is part of it."""
    tokens = batch["input_ids"]
    positions = batch.get("position_ids", torch.arange(tokens.shape[1]).expand_as(tokens))
    rows = [
        [(int(token), int(at)) for token, at in zip(*pair, strict=True) if token]
        for pair in zip(tokens, positions, strict=True)
    ]
    return len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})


@given(st.data())
def test_the_tree_has_one_node_for_each_distinct_prefix(data):
    examples, length = data.draw(st.integers(1, 9)), data.draw(st.integers(1, 7))
    generator = torch.Generator().manual_seed(data.draw(st.integers(0, 1 << 30)))
    # The values differ in their high bytes, or in their sign.
    keys = tuple(torch.randint(-1, 1, (examples, length), generator=generator) << shift for shift in (0, 40))
    keys = keys[: data.draw(st.integers(1, 2))]
    starts, ends = torch.randint(length + 1, (2, examples), generator=generator).sort(0).values
    tree = PrefixTree(keys, starts, ends, length)
    computed, originals = {}, tree.originals()
    for example, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        for depth in range(end - start):
            prefix = tuple(tuple(key[example, start : start + depth + 1].tolist()) for key in keys)
            original = int(originals[example, depth])
            assert computed.setdefault(prefix, original) == original
            assert (original == example * length + start + depth) == (depth >= tree.copies[example])
    assert len(set(computed.values())) == len(computed) == (ends - starts - tree.copies).sum()


@pytest.mark.parametrize(
    "settings",
    [{}, {"side": "left"}, {"side": "left", "has_positions": True}, {"is_padded": False}],
    ids=["right", "left", "left with positions", "no padding"],
)
def test_each_distinct_prefix_is_computed_once(settings):
    merges(model_of("llama"), group_loss(**settings))
    batches = [groups_of(step, **settings) for step in range(3)]
    copies = sum(int(batch["attention_mask"].sum()) - prefixes_in(batch) for batch in batches)
    masked = sum(int((batch["attention_mask"] == 0).sum()) for batch in batches)
    assert (skipped("shared_prefix"), skipped("padding")) == (2 * copies, 2 * masked)
    assert (feature("attention")["backend"], feature("attention")["calls"]) == ("cpu", 6)


@pytest.mark.parametrize(
    ("kind", "changes", "settings"),
    [
        ("mistral", {"sliding_window": 4}, {"side": "left", "has_positions": True}),
        ("gemma2", {"sliding_window": 4}, {}),  # a scaled embedding, and attention written out
        ("gpt2", NO_DROPOUT, {}),
        ("gpt2", NO_DROPOUT, {"side": "left", "has_positions": True}),
        ("mixtral", {"num_local_experts": 2}, {"is_padded": False}),
        slow("qwen3", {}, {"side": "left"}),
        slow("gpt_neox", {}, {"has_positions": True}),
    ],
)
def test_architectures(kind, changes, settings):
    merges(model_of(kind, **changes), group_loss(**settings), steps=2)


@pytest.mark.parametrize("window", [None, 4])
def test_without_our_kernel_attention_runs_on_tiles(window, capfd):
    model, settings = model_of("mistral", sliding_window=window), {"side": "left", "has_positions": True}
    pair, batch = (
        merges(model, group_loss(**settings), steps=2, attention=False, padding=False),
        groups_of(0, **settings),
    )
    with torch.profiler.profile(record_shapes=True) as profile:
        pair.model(**batch)
    shapes = [e.input_shapes[0] for e in profile.events() if e.name == "aten::scaled_dot_product_attention"]
    assert len(shapes) == 2 and shapes[0][0] * shapes[0][2] < 0.6 * batch["input_ids"].numel()
    assert feature("padding")["status"] == "off"
    assert "Exception in RecordFunction" not in capfd.readouterr().err  # of the profiler, on deferred tensors


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("has_lora", [False, True])
def test_checkpointing(has_lora, reentrant):
    model = model_of("llama")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    merges(with_lora(model) if has_lora else model, group_loss())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    pair, batch = Pair(model_of("llama"), shared_prefix=True), unlabelled(groups_of(0, is_padded=False))
    with mode():
        close(pair.model(**batch).logits, as_stock(lambda: pair.stock(**batch).logits), 1e-4)
    assert skipped("shared_prefix") and not feature("shared_prefix")["fills"]


def test_autocast():
    def loss_of(model, step):
        with torch.autocast("cpu"):
            return model(**groups_of(step)).loss

    merges(model_of("llama", initializer_range=0.05), loss_of, steps=2, tolerance=0.1)


@pytest.mark.parametrize(
    "options",
    [{"compile": True, "compile_backend": "aot_eager"}, {"recompute": True}],
    ids=["compile", "recompute"],
)
def test_other_features_act_on_the_merged_graph(options):
    merges(model_of("llama"), group_loss(), steps=2, **options)
    assert feature(next(iter(options)))["calls"]


def test_equal_examples_and_labels_on_the_prefix():
    def loss_of(model, step):
        tokens = groups_of(step, is_padded=False)["input_ids"][[0, 1, 0, 0, 2]]
        weights = torch.arange(1.0, 6.0)[:, None]
        scores = model(input_ids=tokens).logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None])
        return -(scores[..., 0] * weights).mean()

    merges(model_of("llama"), loss_of)


def test_a_policy_and_its_frozen_copy_in_one_module():
    def loss_of(models, step):
        batch = groups_of(step)
        with torch.no_grad():
            reference = causal_loss(models["reference"](**unlabelled(batch)).logits, batch["labels"])
        return (models["policy"](**batch).loss - reference + 1).square()

    merges(
        nn.ModuleDict({"policy": model_of("llama"), "reference": model_of("llama").requires_grad_(False)}),
        loss_of,
    )
    assert feature("shared_prefix")["calls"] == 6


class Block(nn.Module):
    def __init__(self, extra, is_causal):
        super().__init__()
        self.norm, self.projection, self.output = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.extra, self.is_causal = extra, is_causal

    def forward(self, x, scales):
        q, k, v = self.projection(self.norm(x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4).unbind()
        mask = None if self.is_causal else torch.ones(x.shape[1], x.shape[1], dtype=torch.bool)
        attended = F.scaled_dot_product_attention(q, k, v, mask, is_causal=self.is_causal)
        return self.extra(x + self.output(attended.transpose(1, 2).flatten(2)), scales)


def unchanged(x, scales):
    return x


class Decoder(nn.Module):
    """As people write it by hand. Each function gets a tensor and a number for each example."""

    def __init__(self, before=unchanged, within=unchanged, between=unchanged, is_causal=True):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.positions, self.head = nn.Embedding(96, 16), nn.Embedding(32, 16), nn.Linear(16, 96)
        self.blocks = nn.ModuleList(Block(within, is_causal) for _ in range(3))
        self.before, self.between = before, between

    def forward(self, tokens):
        scales = torch.linspace(0.5, 1.5, len(tokens))[:, None, None]
        x = self.before(self.tokens(tokens) * 0.5 + self.positions(torch.arange(tokens.shape[1])), scales)
        x = self.between(self.blocks[0](x, scales), scales)
        return self.head(self.blocks[2](self.blocks[1](x, scales), scales))


def decoder_loss(model, step):
    batch = groups_of(step, is_padded=False)
    return causal_loss(model(batch["input_ids"]), batch["labels"])


def test_a_hand_written_decoder_without_a_mask():
    merges(Decoder(), decoder_loss)
    assert not torch._C._len_torch_function_stack()


def through_data(x, scales):
    x.data.mul_(scales)
    return x


def through_numpy(x, scales):
    x.detach().numpy()[1] *= 2
    return x


def through_a_view(x, scales):
    x[1] *= 2
    return x


def without_a_trace(x, scales):
    with torch._C.DisableTorchFunction():
        return through_data(x, scales)


class Clipped(torch.autograd.Function):
    """Its backward is not linear, so it must not get the sum of two copies' gradients."""

    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad * grad.abs() * 100


CHANGES = {
    "a factor for each example": lambda x, scales: x * scales,
    "dropout": lambda x, _: F.dropout(x, 0.2),
    "noise": lambda x, _: x + 0.1 * torch.randn(x.shape),
    "a partial detach": lambda x, scales: torch.where(scales > 1, x, x.detach()),
    "the example's number": lambda x, _: x + torch.arange(x.shape[0])[:, None, None],
    "a backward that is not linear": lambda x, _: Clipped.apply(x),
}
WRITES = {f.__name__: f for f in (through_data, through_numpy, through_a_view, without_a_trace)}


@pytest.mark.parametrize("name", CHANGES | WRITES)
def test_what_tells_examples_apart_before_the_blocks_rules_merging_out(name):
    follows(Decoder(before=(CHANGES | WRITES)[name]), decoder_loss, steps=1, shared_prefix=True)
    assert not skipped("shared_prefix") and "follow from the tokens" in feature("shared_prefix")["reason"]


@pytest.mark.parametrize("name", CHANGES)
def test_within_the_blocks_too(name):
    follows(Decoder(within=CHANGES[name]), decoder_loss, steps=1, shared_prefix=True)
    assert not skipped("shared_prefix") and "computed every copy" in feature("shared_prefix")["reason"]


@pytest.mark.parametrize("name", CHANGES | WRITES)
def test_between_the_blocks_it_ends_the_merging_there(name):
    follows(Decoder(between=(CHANGES | WRITES)[name]), decoder_loss, steps=1, shared_prefix=True)
    batch, found = groups_of(0, is_padded=False), feature("shared_prefix")
    if "backward" in name:  # It changes no row, and it reads each copy's gradient.
        assert (found["rows_skipped"], found["fills"]) == (0, 1)
    else:
        assert (found["rows_skipped"], found["fills"]) == (batch["input_ids"].numel() - prefixes_in(batch), 0)


class TwoStreams(Block):
    """As blocks that fuse the residual sum with the next norm."""

    def forward(self, x, residual):
        return super().forward(x + residual, None), residual * x.sigmoid()


class TwoStreamDecoder(Decoder):
    def __init__(self, watch):
        super().__init__()
        self.blocks, self.watch = nn.ModuleList(TwoStreams(unchanged, True) for _ in range(3)), watch

    def forward(self, tokens):
        x = residual = self.tokens(tokens)
        for block in self.blocks:
            x, residual = block(self.watch(x, None), residual)
        return self.head(x + residual)


def test_a_block_with_two_arguments_and_two_results():
    merges(TwoStreamDecoder(unchanged), decoder_loss, steps=2)


def test_each_copys_gradient_is_the_sum_over_a_blocks_results():
    def weigh_examples(x, _):
        x.register_hook(lambda grad: grad * torch.arange(6)[:, None, None])
        return x

    follows(TwoStreamDecoder(weigh_examples), decoder_loss, steps=1, shared_prefix=True)
    assert feature("shared_prefix")["fills"] == 1


@pytest.mark.parametrize("first", ["padding", "shared_prefix"])
def test_the_two_features_from_separate_calls(first):
    pair = Pair(model_of("llama"), **{"padding": False, first: True})
    only(pair.model, **{"padding" if first == "shared_prefix" else "shared_prefix": True})
    pair.follow(group_loss(), steps=1).follow(own_loss(), steps=1)
    assert skipped("padding") and feature("shared_prefix")["calls"] == 1


def policy_loss(read):
    def loss_of(model, step):
        batch = groups_of(step)
        logits = model(**unlabelled(batch)).logits[:, :-1]
        scores = logits.log_softmax(-1).gather(-1, batch["input_ids"][:, 1:, None])[..., 0]
        return read(scores, batch)

    return loss_of


def of_answers(scores, batch):
    return -(scores * (batch["labels"][:, 1:] >= 0) * torch.arange(6)[:, None]).mean()


def of_answers_and_then_prompts(scores, batch):
    return of_answers(scores, batch) + scores[:, :4].exp().sum() + scores[:, 2:7].mean()


def test_only_the_scores_that_a_mask_keeps_are_computed():
    merges(model_of("llama"), policy_loss(of_answers), steps=1)
    found, batch = feature("ignored_labels"), groups_of(0)
    assert found["rows"] - found["rows_skipped"] == (batch["labels"] >= 0).sum()


def test_the_other_scores_are_computed_when_they_are_read():
    merges(model_of("llama"), policy_loss(of_answers_and_then_prompts), steps=2)


def test_scores_that_are_read_after_the_update_have_their_own_steps_weights():
    def read_late(model):
        with torch.no_grad():
            scores = policy_loss(lambda scores, _: scores)(model, 0)
            for weight in model.parameters():
                weight.mul_(0.5)
        return scores[:, :8] + 0

    pair = Pair(model_of("llama"), shared_prefix=True)
    close(read_late(pair.model), as_stock(read_late, pair.stock), 1e-4)
    assert (feature("ignored_labels")["calls"], feature("shared_prefix")["fills"]) == (1, 0)


def test_logits_to_keep():
    def loss_of(model, step):
        batch = groups_of(step, "left")
        return causal_loss(model(**unlabelled(batch), logits_to_keep=8).logits, batch["labels"][:, -8:])

    merges(model_of("llama"), loss_of)


def test_attention_that_is_not_causal():
    follows(Decoder(is_causal=False), decoder_loss, steps=1, shared_prefix=True)
    assert not skipped("shared_prefix") and "not plainly causal" in feature("shared_prefix")["reason"]


def other_positions(batch, _):
    return batch | {
        "position_ids": torch.arange(batch["input_ids"].shape[1]) * torch.arange(1, 7)[:, None]
        + torch.arange(6)[:, None]
    }


def with_a_hole(batch, _):
    batch["attention_mask"][1, 2] = 0
    return batch


def embedded(batch, model):
    return batch | {"input_ids": None, "inputs_embeds": model.get_input_embeddings()(batch["input_ids"])}


@pytest.mark.parametrize("change", [other_positions, with_a_hole, embedded])
def test_equal_tokens_are_not_enough(change):
    follows(
        model_of("llama"),
        lambda model, step: model(**change(groups_of(step), model)).loss,
        1,
        shared_prefix=True,
    )
    assert not skipped("shared_prefix")


def test_an_error_before_the_first_block_leaves_no_mode_behind():
    model = only(Decoder(before=lambda x, _: x.view(7)), shared_prefix=True)
    with pytest.raises(RuntimeError, match="invalid for input"):
        decoder_loss(model, 0)
    assert not torch._C._len_torch_function_stack()


def test_masked_positions_are_computed_if_they_are_read():
    pair, batch = Pair(model_of("llama"), shared_prefix=True, padding=False), unlabelled(groups_of(0))
    close(pair.model(**batch).logits, as_stock(lambda: pair.stock(**batch).logits), 1e-4)
    assert (feature("shared_prefix")["fills"], skipped("shared_prefix")) == (1, 0)


def test_the_cache_of_keys_has_every_copy():
    def continued(model):
        cache = model(**unlabelled(groups_of(0, is_padded=False))).cache
        return model(input_ids=torch.arange(3, 9)[:, None], cache=cache).logits

    pair = Pair(model_of("llama"), shared_prefix=True)
    close(continued(pair.model), as_stock(continued, pair.stock), 1e-4)
    assert feature("shared_prefix")["calls"] == 1


def test_auto_merges_only_a_large_batch_with_much_in_common():
    model = hyperacc.optimize(model_of("llama", hidden_size=256, intermediate_size=1024, head_dim=64))
    tokens = torch.randint(3, 96, (8, 64), generator=torch.Generator().manual_seed(0))
    for rows, common, calls in ((8, 1, 0), (2, 8, 0), (8, 32, 1)):
        tokens[:, :common] = tokens[0, :common].clone()
        model(input_ids=tokens[:rows, : common + 8 * rows - 15], labels=None)
        assert feature("shared_prefix")["calls"] == calls


def test_the_report_says_why_nothing_was_merged():
    follows(model_of("llama"), own_loss(), steps=1, shared_prefix=True)
    assert feature("shared_prefix")["reason"].endswith("no batch had enough in common")


def test_strict_raises_for_a_model_without_an_embedding():
    with pytest.raises(hyperacc.StrictError, match="no embedding"):
        only(nn.Linear(2, 2), shared_prefix=True)
