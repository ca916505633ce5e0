import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hyperacc.options import resolve
from hyperacc.tools.bench import memory
from tests.helpers import as_stock, close, feature, only, ran, slow, with_twin
from tests.skipping.jobs import (
    Pair,
    batch_of,
    follows,
    model_of,
    needs_lazy_logits,
    own_loss,
    skipped,
    unlabelled,
    with_lora,
)

ALONE = {"ignored_labels": True, "cross_entropy": True, "padding": False}
pytestmark = needs_lazy_logits


def unscored(steps):
    return sum(int((batch_of(step)["labels"] < 0).sum()) for step in steps)


@pytest.mark.parametrize(
    ("kind", "head", "changes"),
    [
        ("llama", "CausalLM", {}),
        ("llama", "CausalLM", {"tie_word_embeddings": True}),
        ("gemma2", "CausalLM", {"final_logit_softcapping": 2.0}),
        ("granite", "CausalLM", {"logits_scaling": 3.0}),
        ("cohere", "CausalLM", {}),
        ("gpt2", "CausalLM", {}),
        ("bert", "MaskedLM", {}),
        ("t5", "Seq2SeqLM", {"d_ff": 48, "d_kv": 8, "num_decoder_layers": 2, "decoder_start_token_id": 0}),
        ("bart", "Seq2SeqLM", {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "decoder_layers": 2}),
    ],
)
def test_heads_score_only_labelled_rows(kind, head, changes):
    follows(model_of(kind, head, **changes), own_loss(), **ALONE)
    assert ran("ignored_labels")
    assert (feature("ignored_labels")["calls"], skipped("ignored_labels")) == (3, unscored(range(3)))


@pytest.mark.parametrize("wrapped", [{"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}])
def test_a_head_that_peft_has_wrapped(wrapped):
    model = with_lora(model_of("llama"), 0.1, **{"target_modules": ["q_proj"]} | wrapped)
    follows(model, own_loss(), **ALONE)
    assert skipped("ignored_labels") == unscored(range(3))


class Small(nn.Module):
    def __init__(self, vocabulary=96, width=16):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)

    def forward(self, tokens):
        return self.head(self.embedding(tokens))


def with_logits(loss):
    def loss_of(model, step):
        batch = batch_of(step)
        return loss(model(batch["input_ids"]), batch["labels"])

    return loss_of


def flat(z, y, **settings):
    return F.cross_entropy(z.view(-1, z.shape[-1]), y.view(-1), **settings)


def picked(z, y):
    return z.gather(-1, y.clamp(min=0)[..., None])[..., 0]


LAZY = {
    "mean": flat,
    "sum": lambda z, y: flat(z, y, reduction="sum") / 7,
    "none": lambda z, y: flat(z, y, reduction="none").square().mean(),
    "smoothed": lambda z, y: flat(z, y, label_smoothing=0.1),
    "another ignored label": lambda z, y: flat(z, y.clamp(min=0), ignore_index=0),
    "module": lambda z, y: nn.CrossEntropyLoss()(z.flatten(0, 1), y.flatten()),
    "shifted": lambda z, y: flat(z[..., :-1, :].contiguous().float(), y[..., 1:].contiguous()),
    "classes second": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "selected": lambda z, y: F.cross_entropy(z[y >= 0], y[y >= 0]),
    "capped": lambda z, y: flat(3 * torch.tanh(z / 3), y),
    "cut vocabulary": lambda z, y: F.cross_entropy(z[..., :90].flatten(0, 1), y.clamp(max=89).flatten()),
    "nll": lambda z, y: F.nll_loss(z.log_softmax(-1).flatten(0, 1), y.flatten()),
    "gathered": lambda z, y: (picked(z.log_softmax(-1), y) * (y >= 0)).sum(),
    "gathered at the padding too": lambda z, y: (picked(z.log_softmax(-1), y) * torch.rand(y.shape)).sum(),
    "gathered with a temperature": lambda z, y: (picked((z / 0.7).log_softmax(-1), y) * (y >= 0)).sum(),
    "less logsumexp": lambda z, y: ((picked(z, y) - z.logsumexp(-1)) * (y >= 0)).sum(),
    "sequence by sequence": lambda z, y: sum(map(F.cross_entropy, z, y)),
    "two losses": lambda z, y: flat(z, y) + 0.5 * flat(z, y.roll(1, 1)),
}


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("name", LAZY)
def test_losses_that_the_script_computes(name, half):
    def loss(z, y):
        result = LAZY[name](z, y)
        is_left_to_torch = half and name == "less logsumexp"
        assert type(z) is torch.Tensor or z.family.was_read == is_left_to_torch
        return result

    loss_of = torch.autocast("cpu", enabled=half)(with_logits(loss))
    options = ALONE | {"cross_entropy": name != "less logsumexp"}
    follows(Small(), loss_of, steps=2, tolerance=3e-2 if half else 1e-5, **options)
    assert feature("ignored_labels")["calls"] == 2


@pytest.mark.parametrize("name", ["none", "gathered", "gathered at the padding too", "less logsumexp"])
def test_several_chunks_of_which_backward_reuses_some(name):
    def loss_of(model, step):
        batch = batch_of(step, rows=40)
        loss = LAZY[name](model(batch["input_ids"]), batch["labels"])
        loss.backward(retain_graph=True)
        return loss

    follows(Small(), loss_of, tolerance=1e-5, ignored_labels=True)


@pytest.mark.parametrize("name", ["gathered", "less logsumexp"])
def test_scores_of_which_none_has_a_gradient(name):
    follows(Small(), with_logits(lambda z, y: 0 * LAZY[name](z, y)), ignored_labels=True)
    assert feature("ignored_labels")["calls"] == 3


def test_an_inner_layer_as_wide_as_the_vocabulary_is_no_head():
    follows(model_of("phi3", pad_token_id=0), own_loss(), **ALONE, gated_mlp=True)
    assert feature("gated_mlp")["calls"] == 3 * 2


def written_to(z, y):
    z[..., 0] = -30
    return flat(z.div_(2), y)


def written_through_a_view(z, y):
    z[:, 1:].mul_(2)
    return flat(z, y)


def retained(z, y):
    loss = flat(z, y)
    return loss + torch.autograd.grad(loss, z, create_graph=True)[0].square().sum()


def hooked(z, y):
    loss = flat(z, y)
    z.register_hook(lambda grad: grad.roll(1, 1))
    return loss


def cut_off(z, y):
    with torch.no_grad():
        constant = z * 2
    return flat(z, y) + flat(constant, y) + flat(z.detach(), y)


OTHERS = {
    "class weights": lambda z, y: flat(z, y, weight=torch.arange(96.0)),
    "soft labels": lambda z, y: F.cross_entropy(z.flatten(0, 1), torch.rand(y.numel(), 96)),
    "entropy": lambda z, y: flat(z, y) + (z.softmax(-1) * z.log_softmax(-1)).mean(),
    "a bias for each row": lambda z, y: flat(z + torch.randn(z.shape), y),
    "dropout": lambda z, y: flat(F.dropout(z), y),
    "joined": lambda z, y: flat(torch.cat([z, z]), torch.cat([y, y])),
    "distribution": lambda z, y: torch.distributions.Categorical(logits=z).log_prob(y.clamp(min=0)).mean(),
    **{f.__name__: f for f in (written_to, written_through_a_view, retained, hooked, cut_off)},
}


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_use_gets_stocks_values_and_gradients(name):
    follows(Small(), with_logits(OTHERS[name]), tolerance=1e-5, ignored_labels="auto", cross_entropy=False)


def through_a_file(z):
    torch.save(z.detach(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


READS = {
    "argmax": lambda z: z.argmax(-1),
    "last": lambda z: z[:, -1].softmax(-1),
    "numpy": lambda z: torch.from_numpy(z.detach().float().cpu().numpy()),
    "list": lambda z: torch.tensor(z.tolist()),
    "item": lambda z: torch.tensor(z[1, 2, 3].item()),
    "data": lambda z: z.data.sum(0),
    "pickle": lambda z: pickle.loads(pickle.dumps(z.detach())),
    "deepcopy": lambda z: copy.deepcopy(z.detach()),
    "saved": through_a_file,
    "printed": lambda z: torch.tensor(len(str(z.detach()))),
    "geometry": lambda z: torch.tensor([*z.shape, *z.mT.stride(), z[:, 1:].is_contiguous(), z.requires_grad]),
    "compiled": lambda z: torch.compile(lambda t: t.sin() + 1, backend="aot_eager")(z.detach()),
}


@pytest.mark.parametrize("name", READS)
def test_logits_that_are_read_after_the_update_have_their_own_steps_weights(name, fresh_compiler):
    pair, batch = Pair(model_of("llama", tie_word_embeddings=True), **ALONE), batch_of(0)
    output, expected = pair.model(**batch), as_stock(pair.stock, **batch)
    output.loss.backward()
    torch.optim.SGD(pair.model.parameters(), 10.0).step()
    pair.model.lm_head.weight.data.zero_()
    assert isinstance(output.logits, torch.Tensor)
    assert skipped("ignored_labels") == unscored([0])
    close(READS[name](output.logits), READS[name](expected.logits))
    assert skipped("ignored_labels") == (unscored([0]) if name == "geometry" else 0)


def test_the_gradient_of_the_logits_can_be_retained():
    pair, batch = Pair(model_of("llama"), **ALONE), batch_of(0)
    outputs = pair.model(**batch), as_stock(pair.stock, **batch)
    for output in outputs:
        output.logits.retain_grad()
        output.loss.backward()
    close(outputs[0].logits.grad, outputs[1].logits.grad)


@pytest.mark.parametrize("backend", ["aot_eager", slow("inductor")])
def test_a_loss_that_the_script_compiles_as_one_graph(backend, fresh_compiler):
    compiled = torch.compile(flat, backend=backend, fullgraph=True)

    def loss(z, y):
        return (flat if type(z) is torch.Tensor else compiled)(z[1:], y[1:]) + flat(z, y)

    follows(Small(), with_logits(loss), steps=2, tolerance=1e-5)


def test_backward_twice():
    def loss_of(model, step):
        loss = model(**batch_of(step)).loss
        (3 * loss).backward(retain_graph=True)
        return loss

    follows(model_of("llama"), loss_of, **ALONE)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_batch_without_labels_gives_every_parameter_its_gradient(reduction):
    model, tokens = only(Small(), **ALONE), batch_of(0)["input_ids"]
    loss = flat(model(tokens), torch.full_like(tokens, -100), reduction=reduction)
    loss.backward()
    assert loss.isnan() if reduction == "mean" else loss == 0
    assert all(p.grad is not None and not p.grad.any() for p in model.parameters())
    assert skipped("ignored_labels") == tokens.numel()


def test_a_label_out_of_range_raises_torchs_error():
    model, tokens = only(Small(), **ALONE), batch_of(0)["input_ids"]
    with pytest.raises(IndexError, match="Target 96 is out of bounds"):
        flat(model(tokens), torch.full_like(tokens, 96))


def test_a_job_that_always_reads_its_logits_soon_gets_plain_ones():
    kinds = []

    def loss(z, y):
        kinds.append(type(z) is torch.Tensor)
        return flat(z, y) + 0 * z.argmax(-1).sum()

    follows(Small(), with_logits(loss), steps=12, **ALONE)
    assert sum(kinds[1::2]) >= 8


@pytest.mark.parametrize("way", ["keyword", "variable", "file"])
def test_linear_cross_entropy_is_a_name_for_it(way, monkeypatch):
    Path("old.yaml").write_text("hyperacc: {linear_cross_entropy: true}")
    monkeypatch.setenv("HA_USE_LINEAR_CROSS_ENTROPY", "1" if way == "variable" else "")
    options = {"keyword": {"linear_cross_entropy": True}, "file": {"config": "old.yaml"}}.get(way, {})
    model, stock = with_twin(model_of("llama"), **options)
    output = model(**batch_of(0))
    output.loss.backward()
    assert feature("linear_cross_entropy") == feature("ignored_labels")
    assert skipped("ignored_labels") == unscored([0])
    close(output.logits, as_stock(stock, **batch_of(0)).logits)


@pytest.mark.parametrize(
    ("keywords", "variables", "expected"),
    [
        ({"linear_cross_entropy": False}, {}, "auto"),
        ({"linear_cross_entropy": False, "all": False}, {"HA_USE_LINEAR_CROSS_ENTROPY": "1"}, "off"),
        ({"linear_cross_entropy": True}, {"HA_USE_IGNORED_LABELS": "0"}, "on"),
        ({"ignored_labels": False}, {"HA_USE_LINEAR_CROSS_ENTROPY": "1"}, "off"),
        ({"linear_cross_entropy": True, "ignored_labels": False}, {}, "off"),
    ],
)
def test_the_two_names_follow_the_usual_precedence(keywords, variables, expected):
    assert resolve(keywords, environ=variables)["ignored_labels"] == expected


def test_generation_is_stocks():
    pair, prompt = follows(model_of("llama"), own_loss()), unlabelled(batch_of(0, "left"))
    pair.stock.load_state_dict(pair.model.state_dict())
    settings = {"max_new_tokens": 4, "pad_token_id": 0}
    assert pair.model.generate(**prompt, **settings).equal(
        as_stock(pair.stock.generate, **prompt, **settings)
    )


@pytest.mark.parametrize("name", ["mean", "capped", "gathered"])
def test_the_logits_never_exist_whole(name):
    model, tokens = only(Small(4096), **ALONE), torch.randint(4096, (8, 1024))

    def step():
        LAZY[name](model(tokens), tokens).backward()

    step()  # in which the kernel proves itself
    assert memory.peak("cpu", step) < tokens.numel() * 4096 * 4 / 2


def test_the_head_of_llama_3_8b_takes_under_a_third_of_stocks_memory():
    peaks = {row["contender"]: row["peak_bytes"] for row in memory.large_head()}
    assert peaks["stock"] > 14e9
    assert peaks["default set"] <= 4.3e9


@pytest.mark.slow
def test_a_large_vocabulary_takes_a_quarter_of_stocks_resident_memory():
    shares = {row["contender"]: row["against_stock"] for row in memory.large_vocabulary("cpu")}
    assert shares["default set"] <= 0.25
