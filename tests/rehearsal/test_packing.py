"""Packed blocks on a real or simulated GPU: stock's results, with few shapes, launches and waits."""

import copy

import pytest
import torch
import transformers
from packaging.version import Version

import hyperacc
from hyperacc.compat.torch import attention
from hyperacc.guard import timing
from hyperacc.hardware import devices
from hyperacc.passes.model.packing import operators
from tests.helpers import as_stock, close, feature, needs, slow
from tests.rehearsal import gpu
from tests.rehearsal.test_jobs import Module, fit
from tests.second_device import watch
from tests.skipping.jobs import Encoder, batch_of, groups_of, merges, model_of, needs_packing, packs

pytestmark = [gpu.on_device, *needs_packing]
simulated = pytest.mark.skipif(gpu.IS_REAL, reason="it counts what only the simulated device shows")
COMPILED = {"compile": True, "compile_backend": "aot_eager"}


def on_device(batch):
    return {name: x.to(gpu.DEVICE) for name, x in batch.items()}


def own_loss(half=False, **settings):
    def loss_of(model, step):
        with torch.autocast(gpu.DEVICE, torch.bfloat16, enabled=half):
            return model(**on_device(batch_of(step, rows=6, **settings))).loss

    return loss_of


@simulated
@needs("torch", "2.14")
@pytest.mark.parametrize(
    ("kind", "changes", "options"),
    [("llama", {}, COMPILED), ("mistral", {"sliding_window": 3}, {}), slow("llama", {}, {})],
)
def test_half_precision_takes_variable_length_attention(kind, changes, options):
    model = model_of(kind, initializer_range=0.05, **changes).to(gpu.DEVICE)
    pair = packs(model, own_loss(True, side="left"), steps=2, tolerance=0.1, **options)
    with watch() as activity:
        own_loss(True)(pair.model, 0).backward()
    assert (
        options
        or activity.launches["varlen_attention"] == activity.launches["varlen_attention_backward"] == 2
    )
    assert not feature("padding")["reason"].startswith("attention keeps")


@pytest.mark.parametrize("options", [{}, COMPILED], ids=["eager", "compiled"])
def test_dropout_draws_stocks_masks(options):
    if options and not gpu.IS_REAL and torch.__version__ < "2.14":
        pytest.skip("this torch cannot trace the simulated device's attention")
    packs(model_of("bert", "MaskedLM").to(gpu.DEVICE), own_loss(), steps=2, tolerance=5e-4, **options)


def group_loss(half=False, groups=1, **settings):
    def loss_of(model, step):
        parts = [groups_of(step + 3 * group, **settings) for group in range(groups)]
        batch = on_device({name: torch.cat([part[name] for part in parts]) for name in parts[0]})
        with torch.autocast(gpu.DEVICE, torch.bfloat16, enabled=half):
            return model(**batch).loss

    return loss_of


@pytest.mark.parametrize(
    ("half", "window", "options"),
    [(True, None, COMPILED), (True, 4, {}), (False, 4, COMPILED), (False, None, {})],
)
def test_shared_prefixes_take_no_more_launches_for_more_groups(half, window, options):
    model = model_of("mistral", initializer_range=0.05, sliding_window=window).to(gpu.DEVICE)
    # transformers 5.17 makes its rotary tables with a matrix product, through which no prefix is followed.
    has_positions = Version(transformers.__version__) >= Version("5.27")
    loss_of = group_loss(half, side="left", has_positions=has_positions)
    pair = merges(model, loss_of, steps=2, tolerance=0.1 if half else 5e-4, ignored_labels=False, **options)
    assert "attention keeps" not in feature("padding")["reason"]
    if gpu.IS_REAL or options:
        return
    counts = []
    for groups in (2, 6):
        group_loss(half, groups)(pair.model, 0).backward()  # the guard may check a new size
        pair.model.zero_grad()
        with watch() as activity:
            group_loss(half, groups)(pair.model, 0).backward()
        counts.append((activity.launches, len(activity.waits)))
    assert counts[0] == counts[1]
    assert counts[0][0]["varlen_attention"] == 2 * half * attention.has_varlen()
    assert feature("shared_prefix")["calls"] == 6


@needs("torch", "2.14")
@pytest.mark.parametrize("reentrant", [True, False])
def test_each_copys_gradient_under_a_checkpoint(reentrant):
    def saliency(model):
        output = model(**on_device(groups_of(0)), output_hidden_states=True)
        output.hidden_states[1].retain_grad()
        output.loss.backward()
        return output.hidden_states[1].grad.cpu()

    model = model_of("llama").to(gpu.DEVICE)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    pair = merges(model, group_loss(), steps=1, tolerance=5e-4)
    pair.stock.load_state_dict(pair.model.state_dict())
    close(saliency(pair.model), as_stock(saliency, pair.stock), 5e-4)
    assert feature("shared_prefix")["fills"] == 1


@simulated
def test_merging_costs_one_more_wait_before_the_blocks_and_none_in_backward():
    pair, batch = merges(model_of("llama").to(gpu.DEVICE), group_loss(), steps=1), on_device(groups_of(1))
    with watch() as forward:
        loss = pair.model(**batch).loss
    with watch() as backward:
        loss.backward()
    assert (len(forward.waits), len(backward.waits)) == (2, 0)


def test_a_write_to_the_embedding_that_no_version_shows_rules_merging_out():
    def noise(_, __, output):
        output.data.mul_(torch.arange(1, 7, device=output.device)[:, None, None])

    model = model_of("llama").to(gpu.DEVICE)
    model.get_input_embeddings().register_forward_hook(noise)
    packs(model, group_loss(), steps=1, tolerance=5e-4, shared_prefix=True)
    assert not feature("shared_prefix")["calls"]


@needs("torch", "2.14")
def test_torchs_own_encoder():
    def loss_of(model, step):
        return model(batch_of(step, rows=6)["input_ids"].to(gpu.DEVICE)).square().sum()

    packs(Encoder().to(gpu.DEVICE), loss_of, steps=2, tolerance=5e-4)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(reentrant):
    model = model_of("gpt2").to(gpu.DEVICE)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    packs(model, own_loss(), steps=2, tolerance=5e-4)


def test_padding_that_is_read_after_a_write_through_data_has_its_own_steps_weights_and_masks():
    pair = packs(model_of("gpt2").to(gpu.DEVICE), own_loss(), steps=1, tolerance=5e-4)
    pair.stock.load_state_dict(pair.model.state_dict())

    def read_late(model):
        torch.manual_seed(1)
        addresses, output = [p.data_ptr() for p in model.parameters()], model(**on_device(batch_of(0)))
        output.loss.backward()
        for weight in model.parameters():
            weight.data.mul_(0.5)
        assert addresses == [p.data_ptr() for p in model.parameters()]
        return output.logits.cpu()

    close(read_late(pair.model), as_stock(read_late, pair.stock), 5e-4)


@simulated
def test_a_batch_that_is_on_the_device_already_costs_one_wait_and_no_upload_that_blocks():
    pair, batch = packs(model_of("llama").to(gpu.DEVICE), own_loss(), steps=1), on_device(batch_of(1))
    with watch() as activity:
        pair.model(**batch).loss.backward()
    assert len(activity.waits) == 1 and {upload.what for upload in activity.uploads} == {"pinned"}


@pytest.mark.parametrize("name", ["attention_mask", "labels"])
def test_a_write_that_no_version_shows_outdates_the_hosts_copy(name):
    def loss_of(model, batch):
        batch[name].data[:, 2:5] = 0
        return model(**batch).loss

    model, batches = model_of("llama"), [batch_of(step) for step in range(2)]
    stock = as_stock(fit, Module(copy.deepcopy(model), loss_of), batches)
    callback = hyperacc.HyperAccCallback(compile=False, padding=True, strict=True)
    ours = fit(Module(model, loss_of), batches, callback)
    for (loss, *_), (expected, *_) in zip(ours.steps, stock.steps, strict=True):
        close(loss, expected, 1e-4)


def test_row_counts_and_attentions_shapes_stay_few(monkeypatch):
    rows, attend = set(), operators.attend
    monkeypatch.setattr(operators, "attend", lambda q, *rest: rows.add(q.shape[2]) or attend(q, *rest))
    model = hyperacc.optimize(model_of("llama").to(gpu.DEVICE), all=False, padding=True)
    generator = torch.Generator().manual_seed(0)
    for _ in range(16):
        is_real = torch.arange(64) < torch.randint(8, 64, (8, 1), generator=generator)
        model.model(input_ids=is_real.long().to(gpu.DEVICE), attention_mask=is_real.to(gpu.DEVICE))
    assert 1 < len(rows) <= 8 and not any(count % 32 for count in rows)


@simulated
def test_a_verdict_holds_only_for_its_share_of_padding(monkeypatch, tmp_path):
    """By this clock, packing costs 0.4 of a step and the rows that it computes."""

    def start_timer(_):
        before = feature("padding")["calls"]

        def stop():
            seconds = 0.4 + share if feature("padding")["calls"] > before else 1.0
            return lambda: seconds

        return stop

    monkeypatch.setattr(timing, "step_share", lambda padded, packed: min(packed) / min(padded))
    monkeypatch.setattr(type(devices.adapter(gpu.DEVICE)), "start_timer", start_timer)
    packed_steps = []
    for share in (0.8, 0.2, 0.8, 0.2):
        model = hyperacc.optimize(
            model_of("llama").to(gpu.DEVICE), all=False, padding="auto", cache_dir=tmp_path
        )
        optimizer, mask = (
            torch.optim.SGD(model.parameters(), 1e-3),
            (torch.arange(40) < 40 * share).expand(8, 40),
        )
        for _ in range(10):
            model(
                **on_device({"input_ids": mask.long(), "attention_mask": mask, "labels": mask * 101 - 100})
            ).loss.backward()
            optimizer.step()
        packed_steps.append(feature("padding")["calls"])
        hyperacc.undo()
    assert packed_steps == [4, 6, 0, 10]
