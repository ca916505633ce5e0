"""`padding` and `ignored_labels` together, with what else a fine-tuning job turns on."""

import functools
import json
from pathlib import Path

import pytest
import torch
from torch.utils import checkpoint

from tests.helpers import ROOT, feature, run, slow
from tests.skipping.jobs import Pair, follows, model_of, needs_lazy_logits, own_loss, with_lora

pytestmark = needs_lazy_logits
LOSS = own_loss(rows=6)


def all_acted(steps=3):
    assert feature("padding")["calls"] >= feature("ignored_labels")["calls"] == steps


@pytest.mark.parametrize("reentrant", [None, True, False])
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("half", [False, True])
def test_lora_autocast_and_checkpointing(lora, reentrant, half):
    model = model_of("llama", initializer_range=0.05)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    loss_of = torch.autocast("cpu", enabled=half)(LOSS)
    follows(with_lora(model) if lora else model, loss_of, tolerance=0.2 if half else 2e-4, all=True)
    all_acted()


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("kind", ["gpt2", "llama with lora"])
def test_recomputation_draws_the_same_dropout(kind, reentrant):
    model = model_of(kind.split()[0])
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    follows(model if kind == "gpt2" else with_lora(model, 0.2), LOSS, tolerance=5e-4)
    all_acted()


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_layer_is_still_recomputed(reentrant):
    model, runs = model_of("llama"), []
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    pair = follows(model, LOSS, steps=1, all=True)
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: runs.append(1))
    LOSS(pair.model, 1).backward()
    assert len(runs) == 2


def test_selective_checkpointing():
    saved = [torch.ops.aten.mm.default]
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, saved)
    model = model_of("llama")
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    follows(model, LOSS)
    all_acted()


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_around_the_whole_model(reentrant):
    def loss_of(model, step):
        anchor = torch.ones((), requires_grad=True)
        return checkpoint.checkpoint(lambda one: one * LOSS(model, step), anchor, use_reentrant=reentrant)

    follows(model_of("llama"), loss_of)


@pytest.mark.parametrize("together", [False, True])
def test_accumulation(together):
    def loss_of(model, step):
        first = LOSS(model, 2 * step) / 2
        if not together:
            first.backward()
            first = first.detach()
        return first + LOSS(model, 2 * step + 1) / 2

    model = model_of("llama")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    follows(model, loss_of)
    assert feature("ignored_labels")["calls"] == 6 and feature("padding")["calls"] >= 3


def test_loss_scaling_that_overflows_takes_nothing_back():
    pair = follows(model_of("llama"), LOSS, steps=2)
    (LOSS(pair.model, 2) * torch.inf).backward()
    assert not pair.model.lm_head.weight.grad.isfinite().all()
    pair.follow(LOSS)
    assert feature("padding")["status"] == "applied"


def test_varying_lengths_cause_no_stream_of_recompiles(fresh_compiler, log):
    pair = follows(model_of("llama"), LOSS, steps=3, compile=True, compile_backend="aot_eager")
    graphs = feature("compile")["graphs"]
    pair.follow(LOSS, steps=5)
    assert 0 < feature("compile")["graphs"] == graphs
    assert feature("compile")["status"] == "applied"
    assert feature("ignored_labels")["calls"] == 8
    assert not [line for line in log if line.startswith("WARNING")]


def test_a_model_that_the_script_compiles_afterwards_recompiles_without_the_idle_overrides(fresh_compiler):
    pair = Pair(model_of("llama", num_hidden_layers=1), all=True)
    compiled = torch.compile(pair.model, backend="aot_eager")
    pair.follow(lambda model, step: LOSS(compiled if model is pair.model else model, step), steps=2)
    assert all(p.grad is not None for p in pair.model.parameters())


def test_varying_lengths_cause_no_stream_of_timings(monkeypatch):
    from hyperacc.guard import timing

    timings = []
    monkeypatch.setattr(timing, "time_share", lambda *_: timings.append(1) or 0.5)
    pair = follows(model_of("llama"), LOSS, steps=10, all=True)
    before = len(timings)
    pair.follow(LOSS, steps=15)
    assert before > 0
    assert len(timings) <= before + 3


@pytest.mark.parametrize("wrapper", [slow("ddp"), "fsdp2"])
def test_two_ranks_of_which_one_has_a_batch_without_labels(wrapper):
    run("torchrun", "--standalone", "--nproc-per-node=2", ROOT / "tests/skipping/ranks.py", wrapper)
    for rank in range(2):
        features = json.loads(Path(f"rank{rank}.json").read_text())["features"]
        assert all(features[name]["calls"] >= 3 for name in ("padding", "ignored_labels"))
        assert features["shared_prefix"]["calls"] == 4 + rank
        for name in ("padding", "shared_prefix"):
            assert features[name]["fills"] == 1 and features[name]["rows_skipped"]


@pytest.mark.parametrize(
    ("wrapper", "kind"),
    [slow("ddp", "plain"), slow("fsdp2", "plain"), slow("ddp", "reentrant"), slow("fsdp2", "reentrant")],
)
def test_two_ranks_that_keep_different_blocks(wrapper, kind):
    run("torchrun", "--standalone", "--nproc-per-node=2", ROOT / "tests/skipping/ranks.py", wrapper, kind)
    reports = [json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(2)]
    roomy, short = (report["features"]["keep_activations"]["calls"] for report in reports)
    assert 0 < short < roomy and roomy >= 6


def test_fabrics_hook_on_the_outputs_reads_nothing(fresh_compiler):
    import lightning

    pair, fabric = Pair(model_of("llama"), padding=True), lightning.Fabric(accelerator="cpu", devices=1)
    wrapped = fabric.setup(pair.model)
    pair.follow(lambda model, step: LOSS(wrapped if model is pair.model else model, step), steps=2)
    assert feature("ignored_labels")["share_skipped"] > 0.5 and not feature("padding")["fills"]
