"""Which blocks `padding` packs, and that those it packs or refuses train as stock's do."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import hyperacc
from hyperacc.passes.model.capture.method import CapturedMethod
from hyperacc.passes.model.packing import masks
from hyperacc.passes.model.packing.axes import regrouped
from tests.generative.models import MaskedDecoder
from tests.helpers import as_stock, close, feature, slow
from tests.skipping.jobs import (
    Encoder,
    Pair,
    batch_of,
    causal_loss,
    classify,
    model_of,
    needs_packing,
    own_loss,
    packs,
    skipped,
    unlabelled,
    with_lora,
)

pytestmark = [*needs_packing, pytest.mark.usefixtures("fresh_compiler")]
T5 = {
    "d_model": 32,
    "d_ff": 48,
    "d_kv": 8,
    "num_layers": 2,
    "num_decoder_layers": 2,
    "decoder_start_token_id": 0,
}
BART = {"decoder_layers": 2, "decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}


def padding_in(steps, **settings):
    return sum(int((batch_of(step, **settings)["attention_mask"] == 0).sum()) for step in range(steps))


def either_side(model, step):
    """Without a label for the first token, which the padding before it would predict."""
    return model(**batch_of(step, "left" if step % 2 else "right")).loss


@pytest.mark.parametrize(
    ("kind", "head", "changes"),
    [
        ("llama", "CausalLM", {}),
        ("llama", "CausalLM", {"attention_dropout": 0.2}),
        ("llama", "CausalLM", {"attn_implementation": "eager", "attention_dropout": 0.2}),
        ("mistral", "CausalLM", {"sliding_window": 3}),
        ("gemma2", "CausalLM", {"sliding_window": 4}),
        ("mixtral", "CausalLM", {"num_local_experts": 4}),
        ("bert", "MaskedLM", {}),
    ],
)
def test_every_padded_position_is_left_out_of_every_block(kind, head, changes):
    packs(model_of(kind, head, **changes), either_side, steps=2, tolerance=3e-4, all=True)
    assert skipped("padding") == 2 * padding_in(2)


@pytest.mark.parametrize(("kind", "sizes"), [("t5", T5), slow("bart", BART)])
@pytest.mark.parametrize("pads_decoder", [False, True])
def test_an_encoder_and_a_decoder(kind, sizes, pads_decoder):
    def loss_of(model, step):
        batch, targets = batch_of(step), batch_of(step + 2)
        batch["labels"] = targets["labels"]
        return model(**batch, decoder_attention_mask=targets["attention_mask"] if pads_decoder else None).loss

    packs(model_of(kind, "Seq2SeqLM", **sizes), loss_of, steps=2, tolerance=5e-4)
    assert (skipped("padding") > 2 * padding_in(2)) == pads_decoder


@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_own_encoder(batch_first):
    packs(Encoder(batch_first), classify("left"), steps=2)
    assert skipped("padding") == 2 * padding_in(2)


def hand_written(model, step):
    batch = batch_of(step)
    return causal_loss(model(**batch).logits, batch["labels"])


@pytest.mark.parametrize("masking", ["additive", "filled", "capped"])
def test_attention_as_people_write_it(masking):
    packs(MaskedDecoder([], masking, is_causal=masking == "filled"), hand_written, steps=2)
    assert skipped("padding") == 3 * padding_in(2)


def test_a_batch_of_one():
    def loss_of(model, step):
        return model(**{name: x[1:2] for name, x in batch_of(step).items()}).loss

    packs(model_of("bert", "MaskedLM"), loss_of, steps=2)


def test_a_hole_in_a_row_stays_hidden():
    def loss_of(model, step):
        batch = batch_of(step)
        batch["attention_mask"][0, 2:5] = 0
        return model(**batch).loss

    packs(model_of("llama"), loss_of, steps=2)


def test_a_row_of_nothing_but_padding():
    def loss_of(model, step):
        batch = batch_of(step)
        batch["attention_mask"][2], batch["labels"][2] = 0, -100
        return model(**batch).loss

    packs(model_of("llama"), loss_of, steps=2)


def test_equal_layers_with_their_cache_are_captured_once_for_all_lengths(monkeypatch):
    graphs, capture = [], CapturedMethod.__call__
    monkeypatch.setattr(CapturedMethod, "__call__", lambda *args: graphs.append(1) or capture(*args))
    packs(model_of("llama", num_hidden_layers=5), own_loss(), steps=4)
    assert len(graphs) == 1


def test_a_batch_without_padding_is_not_captured(monkeypatch):
    monkeypatch.setattr(CapturedMethod, "__init__", None)
    ones = {"attention_mask": torch.ones(4, 14, dtype=torch.long)}
    for model in (model_of("llama"), model_of("llama", attn_implementation="eager")):
        Pair(model, padding=True).follow(lambda model, _: model(**batch_of(0) | ones).loss, steps=1)
    assert feature("padding")["rows"] == 0


@pytest.mark.parametrize(("width", "rows", "is_packed"), [(32, 4, False), (256, 32, True)])
def test_auto_packs_only_where_enough_work_is_spared(width, rows, is_packed):
    Pair(model_of("llama", hidden_size=width, intermediate_size=2 * width, initializer_range=0.02)).follow(
        own_loss(rows=rows), steps=1
    )
    assert (skipped("padding") > 0) == is_packed


class Block(nn.Module):
    """Masked attention, and then `then(x, is_real, self)`."""

    def __init__(self, then):
        super().__init__()
        self.projection, self.then = nn.Linear(8, 8), then
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x, is_real):
        q = self.projection(x)[:, None]
        return self.then(
            x + F.scaled_dot_product_attention(q, q, q, is_real[:, None, None])[:, 0], is_real, self
        )


class Stack(nn.Module):
    def __init__(self, then):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.blocks = nn.Embedding(96, 8), nn.ModuleList(Block(then) for _ in range(3))

    def forward(self, input_ids, attention_mask, labels):
        x, is_real = self.embedding(input_ids), attention_mask.bool()
        for block in self.blocks:
            x = block(x, is_real)
        return (x.tanh() * is_real[..., None]).square().mean()


def stack_loss(model, step):
    return model(**batch_of(step, "left"))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class Penalised(torch.autograd.Function):
    """Its backward gives the padding a gradient too."""

    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad + 0.01


def counting(x, _, block):
    block.seen += 1
    return x


def stored(x, _, block):
    block.latest = x.detach().sum(-1)
    return x


ROW_BY_ROW = {
    "the length": lambda x, *_: x / x.shape[1],
    "the position": lambda x, *_: x * torch.arange(x.shape[1])[:, None].cos(),
    "the example's length": lambda x, is_real, _: x / is_real.sum(1)[:, None, None],
    "stochastic depth": lambda x, *_: x * (torch.rand(len(x), 1, 1) < 0.7),
    "flat rows": lambda x, *_: F.dropout(x.flatten(0, 1).softmax(-1), 0.3).view_as(x),
    "dropout with the positions first": lambda x, *_: (
        x + F.dropout(x.transpose(0, 1).contiguous(), 0.3).transpose(0, 1)
    ),
    "a write to a new tensor": lambda x, *_: F.relu((x * 2).add_(x), inplace=True),
    "a Function": lambda x, *_: Doubled.apply(x),
    "a value that is stored": stored,
}
MIXING = {
    "mean may mix": lambda x, *_: x - x.mean(1, keepdim=True),
    "softmax may mix": lambda x, *_: x.softmax(0),
    "cumsum may mix": lambda x, *_: x.cumsum(1) / 9,
    "getitem may mix": lambda x, *_: x + x[:, :1],
    "view may mix": lambda x, *_: x.view(len(x), 8, -1).softmax(1).view_as(x),
    "roll may mix": lambda x, *_: x.roll(1, 1),
    "randn_like may mix": lambda x, *_: x + torch.randn_like(x),
    "conv1d has no rule": lambda x, *_: F.conv1d(x.mT, torch.ones(8, 8, 3) / 9, padding=1).mT,
    "writes to a shared tensor": counting,
    "autograd.Function may mix": lambda x, *_: Penalised.apply(x),
    "attention has no mask": lambda x, *_: F.scaled_dot_product_attention(*[x[:, None]] * 3)[:, 0],
}


@pytest.mark.parametrize("name", ROW_BY_ROW)
def test_what_acts_on_each_position_alone_is_packed(name):
    packs(Stack(ROW_BY_ROW[name]), stack_loss, steps=2)


@pytest.mark.parametrize("reason", MIXING)
def test_anything_else_keeps_its_padding_and_the_report_names_it(reason):
    Pair(Stack(MIXING[reason]), padding=True).follow(stack_loss, steps=1)
    assert reason in feature("padding")["reason"] and not skipped("padding")


@pytest.mark.parametrize("masking", ["weak", "capped too late"])
def test_a_mask_that_lets_the_padding_through(masking):
    Pair(MaskedDecoder([], masking, False), padding=True).follow(hand_written, steps=1)
    assert not skipped("padding")


def test_a_needed_query_that_sees_no_key_would_spread_over_the_padding():
    def loss_of(model, step):
        batch = batch_of(step)
        shown = batch.pop("attention_mask").bool()[:, None, None].repeat(1, 1, batch["labels"].shape[1], 1)
        shown[:, :, 1] = False
        return model(**batch, attention_mask=~shown * torch.finfo().min).loss

    Pair(model_of("llama", attn_implementation="eager"), padding=True).follow(loss_of, steps=1)
    assert "sees no key" in feature("padding")["reason"] and not skipped("padding")


@pytest.mark.parametrize("write", [lambda mask: mask.fill_(True), lambda mask: mask.data.fill_(True)])
def test_a_mask_that_is_written_to_between_two_blocks(write):
    model = model_of("llama", num_hidden_layers=3)
    hook = lambda _, args, kwargs: write(kwargs["attention_mask"]) is None or None  # noqa: E731
    model.model.layers[1].register_forward_pre_hook(hook, with_kwargs=True)
    Pair(model, padding=True).follow(own_loss(), steps=2)


def test_a_block_that_stores_its_argument():
    class Storing(Block):
        def forward(self, x, is_real):
            self.latest = x
            return super().forward(x, is_real)

    def loss_of(model, step):
        loss, latest = stack_loss(model, step), model.blocks[2].latest
        return loss + torch.autograd.grad(loss, latest, retain_graph=True)[0].sum() * latest.square().mean()

    model = Stack(lambda x, *_: x)
    for block in model.blocks:
        block.__class__ = Storing
    Pair(model, padding=True).follow(loss_of, steps=2)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("half", [False, True])
def test_checkpointing_with_lora_and_its_dropout(reentrant, half):
    model = model_of("llama", initializer_range=0.05)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def loss_of(model, step):
        with torch.autocast("cpu", enabled=half):
            return model(**batch_of(step), output_hidden_states=True).loss

    packs(with_lora(model, 0.2), loss_of, steps=2, tolerance=0.2 if half else 3e-4, all=True)
    assert skipped("padding") == 2 * padding_in(2)


@pytest.mark.parametrize(
    "options",
    [{"recompute": True}, *({"compile": True, "compile_backend": b} for b in ("eager", "aot_eager"))],
)
def test_other_features_act_on_the_packed_graph_and_dropout_keeps_stocks_masks(options):
    packs(model_of("bert", "MaskedLM"), own_loss(), steps=2, **options)
    assert feature(next(iter(options)))["calls"] == 2 * 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_reference_model_scores_its_answers(mode):
    def scores(model):
        batch = batch_of(0)
        with mode():
            logits = model(**unlabelled(batch)).logits[:, :-1]
            chosen = logits.log_softmax(-1).gather(-1, batch["input_ids"][:, 1:, None]).squeeze(-1)
            return (chosen * (batch["labels"][:, 1:] >= 0)).sum(1), model(**batch).loss

    pair = Pair(model_of("llama").eval(), padding=True)
    for got, want in zip(scores(pair.model), as_stock(scores, pair.stock), strict=True):
        close(got, want)
    assert skipped("padding") == 2 * 2 * padding_in(1)


def test_generate_reads_its_cache_and_so_is_not_packed():
    pair, prompts = Pair(model_of("llama").eval(), padding=True), unlabelled(batch_of(0, "left"))
    generate = functools.partial(transformers.GenerationMixin.generate, max_new_tokens=3, **prompts)
    assert torch.equal(pair.model.generate(max_new_tokens=3, **prompts), as_stock(generate, pair.stock))
    assert feature("padding")["rows"] == 0


def test_a_copy_of_a_packed_model_is_stock():
    pair = packs(model_of("llama"), own_loss(), steps=1)
    assert type(copy.deepcopy(pair.model).model(**unlabelled(batch_of(0))).last_hidden_state) is torch.Tensor
    hyperacc.undo()
    assert type(transformers.masking_utils.ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]) is not functools.partial


@given(st.integers(0, 999), st.integers(1, 4), st.integers(2, 9), st.booleans())
def test_the_tokens_mask_tells_what_a_survey_of_its_expansion_would(seed, examples, length, is_causal):
    is_real = torch.rand(examples, length, generator=torch.Generator().manual_seed(seed)) < 0.6
    expanded = is_real[:, None, None].expand(-1, 1, length, -1).tril(0 if is_causal else length)
    tables = masks.of_tokens(is_real, is_causal), masks.survey([masks.Mask(expanded, True)], length)
    ours, theirs = (masks.Sight(table, examples, length) for table in tables)
    assert ours.starts.tolist() == theirs.starts.tolist() and ours.ends.tolist() == theirs.ends.tolist()
    assert torch.equal(ours.count.expand(-1, length), expanded[:, 0].sum(-1))
    spans = ours.starts, ours.ends
    assert ours.reach(*spans, length, spans) == theirs.reach(*spans, length, spans)


@pytest.mark.parametrize(
    ("axes", "sizes", "expected"),
    [
        ((("b",), ("s",), (8,)), (("b", "s"), (2,), (4,)), (("b", "s"), (2,), (4,))),
        ((("s",), ("b",), (8,)), (("b", "s", 2), (4,)), (("s", "b", 2), (4,))),
        ((("b",), (2,), ("s",), (4,)), (("b", 2), ("s",), (4,)), (("b", 2), ("s",), (4,))),
        ((("b",), ("s",), (8,)), (("s",), ("b",), (8,)), None),
        ((("b",), ("s",), (8,)), (("b",), (8,), ("s",)), None),
        ((("b",), (2,), ("s",), (4,)), (("b",), ("s",), (8,)), None),
    ],
)
def test_a_reshape_may_not_cut_through_the_positions(axes, sizes, expected):
    assert regrouped(axes, sizes) == expected


def test_blocks_before_one_that_cannot_be_packed_stop_being_packed():
    class Mixing(Block):
        def forward(self, x, is_real):
            return super().forward(x, is_real).cumsum(1) / 9

    model = Stack(lambda x, *_: x)
    model.blocks.extend(
        [Mixing(model.blocks[0].then), Mixing(model.blocks[0].then), Block(model.blocks[0].then)]
    )
    Pair(model, padding=True).follow(stack_loss, steps=4)
    assert feature("padding")["fills"] == 1 and skipped("padding") == padding_in(4) - padding_in(1)
