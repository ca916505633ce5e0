"""Whatever reads a position that `padding` has left out gets stock's value, with its own step's weights."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.dlpack import from_dlpack, to_dlpack

import hyperacc
from hyperacc.hardware import devices
from tests.helpers import as_stock, close, feature
from tests.skipping.jobs import Pair, batch_of, model_of, needs_packing, own_loss, packs, skipped, unlabelled

pytestmark = [*needs_packing, pytest.mark.usefixtures("fresh_compiler")]
BATCH = batch_of(0)
IS_REAL, LAST = BATCH["attention_mask"].bool(), BATCH["attention_mask"].sum(1) - 1


def written_through_a_view(x):
    x = x * 1
    x[:, 0] *= 2
    return x


def hooked(x):
    x.register_hook(lambda grad: grad + 0.01)
    return x[IS_REAL]


def retained(x):
    x.retain_grad()
    x[IS_REAL].square().sum().backward(retain_graph=True)
    return x.grad * x[:, :1]


def penalty(x):
    (grad,) = torch.autograd.grad(x.tanh().mean(), x, create_graph=True)
    return grad


#: Each takes the last hidden states.
NEED_NO_PADDING = {
    "the first position": lambda x: F.normalize(x[:, 0]) @ torch.ones(32, 2),
    "the last token": lambda x: x[torch.arange(4), LAST],
    "one token twice": lambda x: x[1].index_select(0, torch.tensor([1, 1, 0])),
    "the real tokens": lambda x: x.softmax(-1)[IS_REAL],
    "mean pooling": lambda x: (x * IS_REAL[..., None].expand_as(x).float()).sum(1),
    "max pooling": lambda x: x.masked_fill(~IS_REAL[..., None], -9).amax(1),
    "where": lambda x: torch.where(IS_REAL[:, 1:], x[:, 1:].square().sum(-1), 0),
    "a tagger's loss": lambda x: F.cross_entropy(
        F.dropout(x, 0.2).flatten(0, 1), BATCH["labels"].flatten().clamp(max=9)
    ),
    "a shifted copy": lambda x: x[:, :-1].reshape(-1, 32)[IS_REAL[:, 1:].flatten()],
    "two uses": lambda x: (x + x.tanh())[IS_REAL] + x[0, 1],
    "its gradient": retained,
}
NEED_THE_PADDING = {
    "a mean": lambda x: x.mean(1),
    "the last position": lambda x: x[:, -1],
    "a mask that leaks": lambda x: (x * (IS_REAL[..., None] + 0.1)).sum(1),
    "a write through a view": written_through_a_view,
    "a gradient from a hook": hooked,
    "a gradient of a gradient": penalty,
    "DLPack": lambda x: from_dlpack(to_dlpack(x.detach())) * x[:, :1],
    "NumPy": lambda x: torch.from_numpy(x.detach().numpy()) * x[:, :1],
    "a pickle": lambda x: pickle.loads(pickle.dumps(x.detach())) * x[:, :1],
    "a deep copy": lambda x: copy.deepcopy(x.detach()) * x[:, :1],
    "the memory around a view": lambda x: x[:, 0].as_strided((x.numel(),), (1,)),
    "a compiled function": torch.compile(lambda x: x.sum(1).sin(), backend="aot_eager"),
}


@pytest.mark.parametrize("uses", [NEED_NO_PADDING, NEED_THE_PADDING], ids=["real positions", "padding"])
def test_uses_of_the_hidden_states(uses, monkeypatch):
    monkeypatch.setattr(hyperacc.runtime.backoff.BackOff, "is_due", lambda _: True)
    pair = Pair(model_of("bert", "MaskedLM"), padding=True)
    for name, use in uses.items():
        fills = feature("padding")["fills"]
        pair.follow(
            lambda model, _, use=use: use(model.bert(**unlabelled(BATCH))[0]).add(1).sin().mean(),
            steps=1,
            tolerance=3e-4,
        )
        assert feature("padding")["fills"] - fills == (uses is NEED_THE_PADDING), name
    assert feature("padding")["rows"] == 2 * len(uses) * IS_REAL.numel()


def large():
    """Its weights are large enough to be shared until they are written."""
    return model_of("gpt2", hidden_size=160, initializer_range=0.05, vocab_size=200)


def by_optimizer(model):
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()


UPDATES = {
    "an optimizer": by_optimizer,
    "through data": lambda model: [p.data.mul_(0.5) for p in model.parameters()],
    "new data": lambda model: [setattr(p, "data", p.data * 0.5) for p in model.parameters()],
    "a checkpoint": lambda model: model.load_state_dict({k: v * 0.5 for k, v in model.state_dict().items()}),
}


def test_outputs_that_are_read_after_an_update_are_those_of_their_own_step():
    pair = Pair(large(), padding=True)

    def read_late(model, update):
        torch.manual_seed(1)
        output = model(**BATCH, output_hidden_states=True)
        output.loss.backward()
        update(model)
        torch.rand(5)
        before = torch.get_rng_state()
        cache = next(value for value in output.values() if hasattr(value, "layers"))
        values = [x + 0 * x.sum() for x in (output.logits, *output.hidden_states, cache.layers[1].keys)]
        assert torch.equal(torch.get_rng_state(), before)
        return values

    for number, update in enumerate(UPDATES.values(), start=1):
        pair.stock.load_state_dict(pair.model.state_dict())
        with torch.random.fork_rng(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(hyperacc.runtime.backoff.BackOff, "is_due", lambda _: True)
            for got, want in zip(
                read_late(pair.model, update), as_stock(read_late, pair.stock, update), strict=True
            ):
                close(got, want, 2e-4)
        assert feature("padding")["fills"] == number


@pytest.mark.parametrize("holder", [None, "NumPy", "DLPack"])
def test_a_weight_stays_where_others_hold_its_address(holder):
    model = Pair(large(), padding=True).model
    weights = [model.transformer.h[1].mlp.c_fc.weight, model.lm_head.weight]
    addresses = [weight.data_ptr() for weight in weights]
    alias = {"NumPy": lambda x: torch.from_numpy(x.numpy()), "DLPack": torch.from_dlpack}.get(holder)
    aliases = [alias(weight.detach()) for weight in weights] if alias else []
    output = model(**batch_of(0, rows=64))
    output.loss.backward()
    UPDATES["through data" if alias else "an optimizer"](model)
    assert skipped("padding") and skipped("ignored_labels")
    assert [weight.data_ptr() for weight in weights] == addresses
    assert all(map(torch.equal, aliases, weights))


def test_a_loop_that_holds_its_outputs_computes_no_padding_and_frees_them():
    model = Pair(model_of("llama"), padding=True).model
    optimizer, references = torch.optim.SGD(model.parameters(), 0.01), []
    gc.disable()
    try:
        for step in range(6):
            output = model(**batch_of(step), output_hidden_states=True)
            output.loss.backward()
            optimizer.step()
            references.append(weakref.ref(output.hidden_states[1].family))
    finally:
        gc.enable()
    assert not any(reference() for reference in references[:-1])
    assert feature("padding")["fills"] == 0 and skipped("padding")


def test_outputs_that_are_collected_get_their_values_and_release_the_weights():
    def loss_of(model, step):
        output = model(**batch_of(step), output_hidden_states=True)
        kept.append(output.hidden_states[1].detach())
        return output.loss

    kept = []
    Pair(model_of("llama"), padding=True).follow(loss_of, steps=5)
    assert kept[1].family.promise is None and "keeps its outputs" in feature("padding")["reason"]
    hyperacc.undo()
    for got, want in zip(kept[1::2], kept[::2], strict=True):
        close(got, want, 1e-4)


def test_repeated_fills_switch_packing_off_and_the_report_names_the_line():
    def loss_of(model, step):
        return model.model(**unlabelled(batch_of(step))).last_hidden_state.mean()

    Pair(model_of("llama"), padding=True).follow(loss_of, steps=12)
    report = feature("padding")
    assert (report["fills"], report["rows_skipped"]) == (3, 0)
    assert f"{__file__}:{loss_of.__code__.co_firstlineno + 1} read them" in report["reason"]


def test_validation_that_reads_everything_does_not_stop_training_from_packing():
    def loss_of(model, step):
        with torch.no_grad():
            model(**batch_of(step)).logits.sum()
        return own_loss()(model, step)

    Pair(model_of("llama"), padding=True).follow(loss_of, steps=5)
    assert skipped("padding") == 2 * sum(
        int((batch_of(step)["attention_mask"] == 0).sum()) for step in range(5)
    )


@pytest.mark.parametrize("score", ["gather", "cross_entropy", "logsumexp"])
@pytest.mark.parametrize("is_masked", [True, False])
def test_a_policys_scores_are_deferred_too(score, is_masked):
    def loss_of(model, step):
        batch = batch_of(step)
        logits, tokens = model(**unlabelled(batch)).logits[:, :-1] / 0.7, batch["input_ids"][:, 1:]
        scores = {
            "gather": lambda: logits.log_softmax(-1).gather(-1, tokens[..., None]).squeeze(-1),
            "cross_entropy": lambda: F.cross_entropy(logits.transpose(1, 2), tokens, reduction="none"),
            "logsumexp": lambda: logits.logsumexp(-1),
        }[score]()
        ratios = (scores - scores.detach()).exp() * torch.arange(4.0)[:, None]
        return (ratios * (batch["attention_mask"][:, 1:] if is_masked else 1)).sum() / 9

    Pair(model_of("llama"), padding=True, ignored_labels=True).follow(loss_of, steps=1)
    assert feature("padding")["fills"] == (not is_masked) and feature("ignored_labels")["calls"] == 1


def test_the_padding_before_a_first_token_with_a_label_is_computed():
    def loss_of(model, step):
        batch = batch_of(step, "left")
        return model(
            **batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}
        ).loss

    Pair(model_of("llama"), padding=True).follow(loss_of, steps=2)
    assert feature("padding")["fills"] == 2


def test_a_batch_without_labels():
    def loss_of(model, step):
        batch = batch_of(step)
        return model(**batch | {"labels": torch.full_like(batch["labels"], -100)}, num_items_in_batch=3).loss

    packs(model_of("llama"), loss_of, steps=1)


def test_a_deep_chain_is_filled_without_recursion():
    def loss_of(model, step):
        x = model.model(**unlabelled(BATCH)).last_hidden_state
        for _ in range(600):
            x = x + 1e-3
        return x.mean()

    Pair(model_of("llama"), padding=True).follow(loss_of, steps=1)


def test_copies_of_weights_must_fit_into_the_free_memory(monkeypatch):
    monkeypatch.setattr(devices.Cpu, "spare_bytes", lambda _: 1000)
    Pair(model_of("llama"), padding=True).follow(own_loss(), steps=1)
    assert "too much memory" in feature("padding")["reason"] and not skipped("padding")


@pytest.mark.parametrize("kind", ["gpt2", "mixtral", "gemma2"])
def test_the_last_block_ends_on_the_labelled_rows_until_the_job_reads_others(kind):
    def loss_of(model, step):
        hook = model.lm_head.register_forward_pre_hook(lambda _, args: states.append(args[0]))
        loss = model(**(batch := batch_of(step))).loss
        hook.remove()
        x = states.pop()
        if type(x) is not torch.Tensor:
            rows.append(
                (x.family.layout.size, int((batch["labels"] >= 0).sum()), int(batch["attention_mask"].sum()))
            )
        return loss + x[batch["attention_mask"].bool()].square().mean() if step > 1 else loss

    states, rows = [], []
    Pair(model_of(kind), padding=True).follow(loss_of, steps=4, tolerance=3e-4)
    assert [computed == labelled for computed, labelled, _ in rows] == [False, True, True, False]
    assert rows[3][0] == rows[3][2] and feature("padding")["fills"] == 1


def test_a_job_that_collects_every_steps_outputs_is_seldom_packed():
    def loss_of(model, step):
        kept.append(model.model(**unlabelled(BATCH)).last_hidden_state)
        return kept[-1][IS_REAL].mean()

    kept = []
    Pair(model_of("llama"), padding=True).follow(loss_of, steps=14)
    assert feature("padding")["fills"] == feature("padding")["rows"] / (2 * IS_REAL.numel()) <= 5


def test_states_that_were_filled_in_inference_mode_can_be_viewed_and_written():
    def use(model):
        with torch.inference_mode():
            hidden = model.model(**unlabelled(batch_of(0))).last_hidden_state
            first = hidden[0]
            hidden.abs_().view(-1)[:40].mul_(2)
            return torch.cat([hidden.data.view(-1), first.flatten()]), hidden.is_inference()

    pair = Pair(model_of("llama"), padding=True)
    (actual, is_inference), (expected, _) = use(pair.model), as_stock(use, pair.stock)
    close(actual, expected, 1e-4)
    assert is_inference and feature("padding")["fills"] == 1
