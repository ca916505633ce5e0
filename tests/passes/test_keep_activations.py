"""A checkpointed block is computed once while memory allows, and the job sees what it sees in stock."""

import copy
import functools
import gc
import json
import time
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import hyperacc
from hyperacc.hardware import devices
from hyperacc.hardware.limits import Gauge
from tests.helpers import ROOT, as_stock, assert_same, feature, needs, only, run, slow
from tests.skipping.jobs import (
    Pair,
    batch_of,
    checkpointed,
    follows,
    groups_of,
    model_of,
    one_step,
    own_loss,
    with_lora,
)

pytestmark = [needs("torch", "2.10"), pytest.mark.usefixtures("fresh_compiler")]
both_kinds = pytest.mark.parametrize("reentrant", [False, True], ids=["plain", "reentrant"])
MB, BLOCKS = 1 << 20, 3


class Block(nn.Module):
    scale = 1.0

    def __init__(self):
        super().__init__()
        self.up, self.down, self.dropout = nn.Linear(64, 320), nn.Linear(320, 64), nn.Dropout(0.1)

    def forward(self, x):
        return (x + self.down(self.dropout(F.gelu(self.scale * self.up(x))))).tanh()


def each_block(blocks, x, **settings):
    for block in blocks:
        x = checkpoint(block, x, **settings)
    return x


class Stack(nn.Module):
    def __init__(self, reentrant=False, block=Block, through=each_block, **settings):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.blocks = nn.Linear(8, 64), nn.Sequential(*(block() for _ in range(BLOCKS)))
        self.through = functools.partial(through, use_reentrant=reentrant, **settings)

    def forward(self, x):
        return self.through(self.blocks, self.first(x))


def loss_of(model, step, rows=512):
    return model(torch.randn(rows, 8, generator=torch.Generator().manual_seed(step))).square().mean()


def kept(model, loss_of=loss_of, steps=3, **options):
    """Trains it beside stock, and gives the blocks that each step has kept."""
    pair, counts = Pair(model, keep_activations=True, padding=False, **options), [0]
    for _ in range(steps):
        pair.follow(loss_of, 1)
        counts.append(feature("keep_activations")["calls"] - sum(counts))
    return counts[1:]


def products(model):
    with torch.profiler.profile() as profile:
        one_step(model, loss_of, 0)
    return sum(event.count for event in profile.key_averages() if event.key == "aten::addmm")


@both_kinds
def test_after_a_measured_step_backward_computes_no_block_again(reentrant):
    model = Stack(reentrant)
    assert products(model) == 1 + 4 * BLOCKS
    assert kept(model) == [0, BLOCKS, BLOCKS]
    assert products(model) == 1 + 2 * BLOCKS
    # Two activations of 320 values, a mask, and about four of 64.
    assert feature("keep_activations")["blocks"] == BLOCKS
    assert 3 * 320 < feature("keep_activations")["kept_mb"] * MB / (BLOCKS * 512 * 4) < 3 * 320 + 5 * 64


def in_closures(blocks, x, **settings):
    for block in blocks:
        x = checkpoint(lambda x, block=block: F.dropout(block(x * 2), 0.2).exp(), x, **settings)
    return x


def in_segments(blocks, x, **settings):
    return checkpoint_sequential([*blocks, nn.Identity()], 2, x, **settings)


def in_two_levels(outer, inner):
    def through(blocks, x, **_):
        return checkpoint(lambda x: each_block(blocks, x, use_reentrant=inner), x, use_reentrant=outer)

    return through


def writing_into(write):
    def through(blocks, x, **settings):
        for block in blocks:
            x = checkpoint(lambda x, block=block: write(block(x)).sin(), x, **settings)
        return x

    return through


def writing_afterwards(blocks, x, **settings):
    for block in blocks:
        x = checkpoint(block, x, **settings).mul_(0.5)  # stock's tanh has saved nothing yet
    return x


@pytest.mark.parametrize(
    ("through", "reentrant", "expected"),
    [
        (in_closures, False, BLOCKS),
        (in_closures, True, None),
        (in_segments, False, 2),
        (in_segments, True, None),
        *((in_two_levels(outer, inner), False, None) for outer in (False, True) for inner in (False, True)),
        (writing_into(lambda y: (y.data.mul_(2), y)[1]), False, 0),
        (writing_afterwards, False, 0),
        (writing_afterwards, True, 0),
    ],
)
def test_any_function_may_be_checkpointed(through, reentrant, expected):
    counts = kept(Stack(reentrant, through=through))
    assert expected is None or counts[-1] == expected


def test_torchs_wrapper_and_a_checkpoint_inside_a_block():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Block()

        def forward(self, x):
            return x + checkpoint(self.inner, x, use_reentrant=False)

    def plainly(blocks, x, **_):
        return blocks(x)

    assert kept(Stack(block=Outer, through=plainly))[-1] == BLOCKS
    hyperacc.undo()
    assert kept(Stack(block=lambda: checkpoint_wrapper(Block()), through=plainly))[-1] == BLOCKS


class Counting(Block):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


class Normed(Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(64)

    def forward(self, x):
        return super().forward(self.norm(x))


class Branching(Block):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def hooked(part):
    def make():
        block = Block()
        block.calls = 0
        block.get_submodule(part).register_forward_pre_hook(count_call)
        return block

    return make


def count_call(module, _):
    module.calls = getattr(module, "calls", 0) + 1


@both_kinds
@pytest.mark.parametrize(
    ("block", "reason"),
    [
        (Counting, "changes Python state"),
        (Normed, "updates a buffer"),
        (Branching, "not one graph"),
        (hooked(""), "it is hooked"),
        (hooked("up"), "within it is hooked"),
    ],
)
def test_a_block_with_effects_is_recomputed(block, reason, reentrant):
    pair = follows(Stack(reentrant, block), loss_of, keep_activations=True, padding=False)
    calls = [[getattr(part, "calls", 0) for part in model.modules()] for model in (pair.model, pair.stock)]
    assert calls[0] == calls[1]
    assert not feature("keep_activations")["calls"] and reason in feature("keep_activations")["reason"]


def test_a_compiled_block_repeats_its_changes_of_python_state_as_in_stock():
    pair = follows(Stack(block=Counting), loss_of, compile=True, compile_backend="eager", strict=False)
    assert [block.calls for block in pair.model.blocks] == [6] * BLOCKS


def test_a_reentrant_checkpoints_forward_pass_has_no_gradients():
    class Asking(Block):
        def forward(self, x):
            return super().forward(x) * (2 if torch.is_grad_enabled() else 1)

    assert kept(Stack(True, Asking)) == [0, 0, 0]


@both_kinds
def test_the_functions_own_python_runs_twice(reentrant):
    def noting(blocks, x, **settings):
        for block in blocks:
            x = checkpoint(lambda x, b=block: seen.append(torch.is_grad_enabled()) or b(x), x, **settings)
        return x

    seen = []
    assert kept(Stack(reentrant, through=noting))[-1] == BLOCKS
    assert seen == 6 * ([not reentrant] * BLOCKS + [True] * BLOCKS)


def without_gradients(change):
    return lambda block: torch.no_grad()(change)(block)


@both_kinds
@pytest.mark.parametrize(
    "change",
    [
        without_gradients(lambda block: block.up.weight.mul_(2)),
        lambda block: block.up.weight.data.mul_(2),
        lambda block: block.up.bias.data.add_(1),
        lambda block: setattr(block.up.weight, "data", block.up.weight.data * 2),
    ],
)
def test_a_weight_that_changes_before_backward_is_seen(change, reentrant):
    def changing(model, step):
        loss = loss_of(model, step)
        if step == 2:
            change(model.blocks[1])
        return loss

    assert kept(Stack(reentrant), changing, 4) == [0, BLOCKS, BLOCKS - 1, BLOCKS]


@both_kinds
def test_a_setting_that_changes_before_backward_is_seen(reentrant):
    def changing(model, step):
        model.blocks[1].scale = 1.0
        loss = loss_of(model, step)
        model.blocks[1].scale = 3.0
        return loss

    assert kept(Stack(reentrant), changing)[-1] == BLOCKS - 1


@both_kinds
def test_a_checkpoint_that_draws_anew_gets_new_masks(reentrant):
    assert kept(Stack(reentrant, preserve_rng_state=False), steps=6) == [0] * 6
    assert feature("keep_activations")["refused"] < 5 * BLOCKS  # it has backed off


def twice(model, step):
    loss = loss_of(model, step)
    loss.backward(retain_graph=True)
    return loss


def penalised(model, step):
    loss = loss_of(model, step)
    (grad,) = torch.autograd.grad(loss, model.first.weight, create_graph=True)
    return loss + grad.square().sum()


def two_passes(model, step):
    return loss_of(model, step) + loss_of(model, step + 9, rows=100)


def autocast(model, step):
    with torch.autocast("cpu"):
        return loss_of(model, step).float()


@pytest.mark.parametrize(
    ("habit", "reentrant"),
    [
        (penalised, False),
        *((habit, kind) for habit in (twice, two_passes, autocast) for kind in (False, True)),
    ],
)
def test_other_ways_to_train(habit, reentrant):
    assert kept(Stack(reentrant), habit)[-1] >= BLOCKS


def test_a_selective_checkpoint_is_left_to_its_policy():
    policy = functools.partial(
        torch.utils.checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
    )
    assert kept(Stack(context_fn=policy)) == [0, 0, 0]


@both_kinds
def test_a_forward_pass_without_backward_frees_what_it_kept(reentrant):
    model = Stack(reentrant)
    kept(model)
    before = devices.host().allocated_bytes() or pytest.skip("the allocator does not tell")
    gc.disable()
    loss = loss_of(model, 0)
    assert devices.host().allocated_bytes() > before + 5 * MB
    del loss
    assert devices.host().allocated_bytes() < before + MB
    gc.enable()
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@needs("transformers", "5.0")
@pytest.mark.parametrize(
    ("make", "reentrant", "loss", "options"),
    [
        (lambda: with_lora(model_of("llama"), 0.1), False, own_loss(), {"padding": True}),
        slow(lambda: model_of("gpt2"), True, own_loss(), {"padding": False}),
        (lambda: model_of("llama"), True, lambda m, step: m(**groups_of(step)).loss, {"shared_prefix": True}),
        (
            lambda: model_of("qwen3"),
            False,
            lambda m, step: m(**batch_of(step), output_hidden_states=True).loss,
            {"padding": False},
        ),
        slow(lambda: model_of("bert", "MaskedLM"), True, own_loss(), {"padding": True}),
        slow(lambda: model_of("mixtral"), False, own_loss(), {"all": "auto"}),
        slow(lambda: model_of("llama"), True, own_loss(), {"compile": True, "compile_backend": "aot_eager"}),
    ],
)
def test_transformers_checkpoints_that_are_switched_off_and_on(make, reentrant, loss, options):
    def as_in_trl(model, step):
        model.gradient_checkpointing_disable()
        with torch.no_grad():
            model(**batch_of(step))
        return loss(checkpointed(model, reentrant), step)

    follows(make(), as_in_trl, 4, 2e-4, keep_activations=True, **options)
    assert feature("keep_activations")["calls"] == 3 * 2, feature("keep_activations")


class Memory:
    """A host of which the job uses 100 MB, and 120 at its peak."""

    def __init__(self, monkeypatch, spare_mb):
        self.used, self.peak, self.total = 100 * MB, 120 * MB, (120 + 64 + spare_mb) * MB
        monkeypatch.setattr(devices.Cpu, "memory_gauges", lambda _: [self.gauge()])

    def gauge(self):
        return Gauge(self.used, self.used, self.peak, self.total - self.used)


@pytest.mark.parametrize(("spare_mb", "blocks"), [(0, 0), (4, 0), (6, 1), (11, 2), (16, 3)])
def test_it_takes_half_of_what_stock_leaves(spare_mb, blocks, monkeypatch):
    Memory(monkeypatch, spare_mb)
    assert kept(Stack()) == [0, blocks, blocks]
    assert feature("keep_activations").get("kept_mb", 0) <= spare_mb / 2


@both_kinds
def test_it_stays_within_the_budget(reentrant):
    assert kept(Stack(reentrant), memory_budget_mb=5) == [0, 2, 2]
    assert 4 < feature("keep_activations")["kept_mb"] <= 5


def test_a_longer_batch_is_measured_before_it_keeps_anything(monkeypatch):
    Memory(monkeypatch, 40)
    rows = [512, 512, 1024, 256]
    assert kept(Stack(), lambda model, step: loss_of(model, step, rows[step]), 4) == [0, BLOCKS, 0, BLOCKS]


@both_kinds
def test_a_longer_batch_takes_the_memory_back_from_an_earlier_one(reentrant, monkeypatch):
    def then_longer(model, step):
        return loss_of(model, step) + (loss_of(model, step, 2048) if step == 2 else 0)

    Memory(monkeypatch, 40)
    assert kept(Stack(reentrant), then_longer) == [0, BLOCKS, 0]


def test_tensors_that_have_come_to_stay_leave_less_room(monkeypatch):
    def with_another_model(model, step):
        memory.used += 10 * MB * (step == 2 and model is ours)
        return loss_of(model, step)

    memory, ours = Memory(monkeypatch, 16), Stack()
    assert kept(ours, with_another_model, 4) == [0, BLOCKS, 1, 1]


@both_kinds
def test_a_new_model_gets_all_the_memory_for_its_first_call(reentrant, monkeypatch):
    def with_a_teacher(model, step):
        return loss_of(model, step) + (teacher(torch.ones(4)).sum() if step >= 2 else 0)

    Memory(monkeypatch, 20)
    teacher = nn.Linear(4, 4)
    assert kept(Stack(reentrant), with_a_teacher, 4) == [0, BLOCKS, 0, BLOCKS]


@both_kinds
def test_a_neighbour_that_grows_before_backward_gets_the_memory(reentrant, monkeypatch):
    memory, model = Memory(monkeypatch, 20), Stack(reentrant)
    stock = copy.deepcopy(model)
    only(model, keep_activations=True)
    one_step(model, loss_of, 0)

    def crowded(model, step):
        loss, full = loss_of(model, step), devices.host().allocated_bytes() or pytest.skip("it is not told")
        memory.total, end = memory.used + MB, time.monotonic() + 30
        while devices.host().allocated_bytes() > full - 5 * MB:
            assert time.monotonic() < end
            time.sleep(0.01)
        return loss

    assert_same(one_step(model, crowded, 1), as_stock(one_step, stock, loss_of, 1))
    assert feature("keep_activations")["calls"] == 0


@pytest.mark.slow
def test_batches_grow_under_a_cap_until_stock_only_just_fits():
    """Each tensor gets a mapping of its own. Otherwise the heap's holes decide what fits, in stock too."""
    run(
        "python",
        ROOT / "tests/passes/capped_job.py",
        env={"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "131072"},
    )
    kept_blocks = json.loads(Path("kept.json").read_text())
    assert max(kept_blocks[:4]) > 0 and kept_blocks[-1] == 0


@pytest.mark.parametrize(("setting", "blocks"), [("auto", 0), (True, BLOCKS)])
@pytest.mark.parametrize("risk", ["another process", "ulimit"])
def test_auto_declines_where_memory_could_not_be_given_back(risk, setting, blocks, monkeypatch):
    if risk == "ulimit":
        monkeypatch.setattr("resource.getrlimit", lambda _: (1 << 50, 1 << 50))
    else:
        monkeypatch.setattr(devices.Cpu, "is_shared", lambda _: True)
    follows(Stack(), loss_of, 2, keep_activations=setting)
    assert feature("keep_activations")["calls"] == blocks
