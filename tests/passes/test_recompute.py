import gc
import random
import re
import sys
import weakref

import pytest
import torch
from torch import nn

import hyperacc
from hyperacc.hardware import devices
from hyperacc.tools.bench.memory import peak
from tests.helpers import as_stock, assert_same, feature, needs, only, with_twin
from tests.skipping.jobs import Pair, model_of, one_step, own_loss, with_lora

pytestmark = needs("torch", "2.8")
MB = 2**20
ROWS, WIDTH, BLOCKS = 256, 32, 8
#: The input, and what BatchNorm, GELU, dropout and the second layer keep.
BLOCK_MB = (1 + 4 * 4) * ROWS * WIDTH * 4 / MB


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.middle = nn.Sequential(nn.BatchNorm1d(4 * WIDTH), nn.GELU(), nn.Dropout(0.3))

    def forward(self, x):
        return x + self.down(self.middle(self.up(x)))


def stack(block=Block):
    return nn.Sequential(*(block() for _ in range(BLOCKS)))


def loss_of(model, step, rows=ROWS):
    return model(torch.randn(rows, WIDTH)).square().mean()


def follows(model, loss=loss_of, steps=3, **options):
    """Bit for bit, with the buffers and the generator's state. Returns the blocks recomputed in each step."""
    model, stock = with_twin(model, **{"recompute": "auto"} | options)
    optimizer, counts = torch.optim.SGD(model.parameters(), 0), []
    for step in range(steps):
        before = feature("recompute")["calls"]
        assert_same(one_step(model, loss, step), as_stock(one_step, stock, loss, step), 0)
        optimizer.step()
        counts.append(feature("recompute")["calls"] - before)
    return counts


@pytest.mark.parametrize("budget", [None, 1.05 * BLOCKS * BLOCK_MB])
def test_a_job_that_fits_is_left_alone(budget):
    assert follows(stack(), memory_budget_mb=budget) == [0, 0, 0]
    report = feature("recompute")
    assert (report["status"], report["reason"]) == ("skipped", "the step fits")
    assert report["activations_mb"] == pytest.approx(BLOCKS * BLOCK_MB, rel=0.05)


@pytest.mark.parametrize(("room", "recomputed"), [(7, 2), (5, 4), (3, 6)])
def test_the_fewest_blocks_make_it_fit(room, recomputed):
    """Each recomputed block keeps its input, and backward needs some room of its own."""
    model = stack()
    assert follows(model, memory_budget_mb=(room + 0.05) * BLOCK_MB) == [recomputed] * 3
    assert peak("cpu", lambda: loss_of(model, 0).backward()) <= (room + 0.05) * BLOCK_MB * MB


class KeptOnCtx(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.copies = [x.repeat(16, 1)]
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        del ctx.copies
        return grad


class Headed(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = stack()

    def forward(self, x):
        return KeptOnCtx.apply(self.blocks(x))


def test_what_a_function_keeps_on_its_ctx_counts():
    follows(model := Headed(), memory_budget_mb=8.5 * BLOCK_MB)
    assert peak("cpu", lambda: loss_of(model, 0).backward()) <= 8.5 * BLOCK_MB * MB


@pytest.mark.parametrize("share", [0.55, 0.7, 0.85])
def test_a_language_model_with_a_chunked_loss_stays_within_the_budget(share, fresh_compiler):
    tokens = torch.randint(3, 2048, (4, 64))

    def trained(**options):
        """The peak of a third step, without the gradients, which the budget does not cover."""
        model = model_of("llama", num_hidden_layers=12, hidden_size=64, vocab_size=2048)
        only(model, all=True, **options)
        for _ in range(2):
            model(tokens, labels=tokens).loss.backward()
        return peak("cpu", lambda: model(tokens, labels=tokens).loss.backward()) / MB

    budget = share * trained(recompute=False)
    assert trained(memory_budget_mb=budget) <= budget
    assert feature("ignored_labels")["calls"] and 0 < feature("recompute")["blocks"] < 12


def test_the_budget_is_what_the_device_has_free(monkeypatch):
    monkeypatch.setattr(devices.Cpu, "is_host", False)
    free = iter([100, 5.6 * BLOCK_MB, 5.6 * BLOCK_MB])
    monkeypatch.setattr(devices.Cpu, "free_bytes", lambda _: next(free) * MB)
    assert follows(stack()) == [0, 4, 4]


def test_each_batch_gets_what_its_size_needs():
    rows = [ROWS // 8, ROWS // 8, ROWS // 8, ROWS, ROWS // 2, ROWS]
    counts = follows(
        stack(), lambda m, step: loss_of(m, step, rows[step]), 6, memory_budget_mb=5.05 * BLOCK_MB
    )
    assert counts == [0, 0, 0, 4, 0, 4]


def test_two_forward_passes_share_the_budget():
    counts = follows(
        stack(), lambda m, step: loss_of(m, step) + loss_of(m, step), memory_budget_mb=9.2 * BLOCK_MB
    )
    assert counts[0] > 0 and counts[1:] == [8, 8]


def test_accumulated_batches_do_not():
    def loss(model, step):
        loss_of(model, step).backward()
        return loss_of(model, step)

    assert follows(stack(), loss, memory_budget_mb=9 * BLOCK_MB) == [0, 0, 0]


def test_a_budget_that_cannot_be_met_says_what_can(log):
    assert follows(stack(), memory_budget_mb=0.1, strict=False)[1:] == [BLOCKS - 1] * 2
    (warning,) = [line for line in log if line.startswith("WARNING")]
    least = float(re.search(r"0.1 MB is too little.* is ([\d.]+) MB", warning)[1])
    hyperacc.undo()
    follows(model := stack(), memory_budget_mb=least)
    assert peak("cpu", lambda: loss_of(model, 0).backward()) <= least * MB


@pytest.mark.parametrize("budget", [0, -1, "lots", True, "nan"])
def test_a_bad_budget_is_named(budget):
    with pytest.raises(hyperacc.ConfigError, match=r"memory_budget_mb.*a number above 0"):
        only(stack(), memory_budget_mb=budget)


class Stateful(Block):
    """Its result depends on what it changes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(ROWS * 4, WIDTH))
        self.calls, self.history = 0, []

    def forward(self, x):
        self.calls += 1
        self.history.append(self.calls)
        self.average.data.lerp_(x.detach().mean(), 0.5)
        return super().forward(x * self.calls / len(self.history) + self.average[0].clone())


class Overwriting(Block):
    def forward(self, x):
        return super().forward(x.mul_(0.5))


@pytest.mark.parametrize("block", [Stateful, Overwriting])
def test_on_recomputes_every_block_and_its_effects_happen_once(block):
    model = stack(block)
    assert follows(model, recompute=True) == [BLOCKS] * 3
    assert getattr(model[3], "history", [1, 2, 3]) == [1, 2, 3]


def test_a_change_of_mode_before_backward():
    def loss(model, step):
        result = loss_of(model.train(), step)
        model.eval()
        return result

    assert follows(stack(), loss, recompute=True) == [BLOCKS] * 3


class Gambling(Block):
    def forward(self, x):
        return super().forward(x) * (1 + 0 * random.random())


def test_what_a_second_run_would_not_repeat_is_left_alone():
    model = nn.Sequential(Gambling(), Gambling(), Block(), Block())
    model[2].up.register_forward_hook(lambda *_: None)
    assert follows(model, recompute=True, steps=1) == [1]
    assert "generator that is not torch's" in feature("recompute")["reason"]
    assert "a module within it is hooked" in feature("recompute")["reason"]


@pytest.mark.parametrize(
    "compiles", [False, pytest.param(True, marks=[pytest.mark.slow, needs("torch", "2.10")])]
)
@pytest.mark.parametrize("kind", ["llama", "gpt2", "llama with lora"])
def test_language_models_with_their_cache_and_the_default_set(kind, compiles, fresh_compiler):
    model = model_of(kind.split()[0], num_hidden_layers=4)
    options = {"all": True, "compile": compiles, "compile_backend": "aot_eager", "padding": not compiles}
    pair = Pair(with_lora(model, 0.1) if "lora" in kind else model, **options, recompute=True)
    pair.follow(own_loss(), tolerance=5e-4)
    assert feature("recompute")["calls"] == 12
    assert feature("compile")["calls"] > 0 if compiles else feature("padding")["calls"] > 0


def test_the_cache_is_written_once_and_a_dropped_graph_is_freed():
    model, tokens = only(model_of("llama"), recompute=True), torch.arange(3, 19).view(2, 8)
    output = model(tokens, labels=tokens)
    output.loss.backward()
    cache = next(value for value in output.values() if hasattr(value, "get_seq_length"))
    assert cache.get_seq_length() == 8
    reference = weakref.ref(next(v for v in model(tokens).values() if hasattr(v, "get_seq_length")))
    gc.collect()
    assert reference() is None


class Timed(nn.Module):
    """Its first argument says nothing of its size."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)

    def forward(self, time, x):
        return x + time * self.layer(x).tanh()


@pytest.mark.parametrize("seed", range(4))
def test_a_step_that_fits_is_never_recomputed_whatever_its_blocks_take(seed):
    draw = random.Random(seed)
    model = nn.ModuleDict({"timed": nn.ModuleList(Timed() for _ in range(4)), "plain": stack()})
    rows = [draw.choice([2, 16, ROWS]) for _ in range(6)]

    def loss(model, step):
        x = torch.randn(rows[step], WIDTH)
        for block in model["timed"]:
            x = block(torch.rand(()), x)
        return model["plain"](x.repeat(ROWS // len(x), 1)).square().mean()

    assert follows(model, loss, 6, memory_budget_mb=1.2 * BLOCKS * BLOCK_MB) == [0] * 6


def test_planning_takes_as_much_work_for_each_call_however_many_there_are():
    def python_calls(length):
        model = only(nn.ModuleList(Timed() for _ in range(2)), recompute="auto", memory_budget_mb=100)
        for _ in range(2):  # the second pass is planned from the first
            x, events = torch.randn(2, WIDTH), []
            sys.setprofile(lambda *_, events=events: events.append(None))
            for block in [*model] * length:
                x = block(1.0, x)
            sys.setprofile(None)
            x.sum().backward()
        return len(events)

    assert python_calls(200) < 4.2 * python_calls(50)
