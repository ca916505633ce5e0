"""What the log and the report say of a job: its figures, what was left alone, and advice."""

import contextlib
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import hyperacc
from hyperacc.diagnostics import advice, breakdown, operators, steptimes, training_loop
from hyperacc.hardware import devices, precision, topology
from hyperacc.runtime.batches import size_of
from tests import lightning_job
from tests.helpers import Mixed, feature, images, only, tiny_llama
from tests.skipping.jobs import model_of

TIMED = {"all": False, "step_times": True}


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A test's host may stall for any time."""
    monkeypatch.setattr("hyperacc.diagnostics.costs._LEAST_SECONDS", 600)


def train(model, batches, loss=lambda model, x: model(x).sum()):
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for batch in batches:
        loss(model, batch).backward()
        optimizer.step()
    return hyperacc.report().to_dict()["steps"]


def language_loss(model, batch):
    return model(**batch, labels=batch["input_ids"]).loss


def advised(steps, words):
    return [line for line in steps["advice"] if words in line]


def test_a_whole_run_logs_one_screen_even_when_everything_falls_back(log):
    model = hyperacc.optimize(tiny_llama(), voxel=True, fast_gelu=True)
    for name in ("rope", "conv", "compile", "attention"):
        for block in range(9):
            hyperacc.report().features[name].fault(f"block {block} fell back " + "at length " * 9)
    train(model, DataLoader([{"input_ids": torch.arange(12)}] * 56, 4), language_loss)
    hyperacc.undo()
    text = "\n".join(log)
    assert len(text.splitlines()) <= 25 - 3  # the start-up's lines, and a GPU's synchronisations
    assert all(
        words in text for words in ("Acted: gc", "rope, conv, attention, compile fell back", "tokens/s")
    )
    assert "voxel is on but idle" in text and "Left alone: " in text and "Costliest operators" in text
    assert "numabind" not in text and "numabind" in str(hyperacc.report())


def test_without_a_loader_no_samples_are_counted():
    batches = list(DataLoader([{"input_ids": torch.arange(12)}] * 24, 3))
    steps = train(only(tiny_llama(), **TIMED), batches, language_loss)
    assert steps["count"] and (steps["samples_per_second"], steps["tokens_per_second"]) == (None, None)


@pytest.mark.parametrize(
    ("batch", "batch_size", "expected"),
    [
        (images(4), 4, (4, 0)),
        (images(3), 4, (3, 0)),
        (images(5), None, (5, 0)),
        (([torch.ones(3, 9, 9)] * 2, [{}, {}]), None, (2, 0)),
        (([torch.ones(8, 3), torch.ones(8, 3)], torch.ones(8)), 8, (8, 0)),
        (torch.ones(20, 4, 6), 4, (4, 0)),
        ((torch.ones(2, 7, dtype=torch.long),) * 2, None, (2, 14)),
        ({"text": ["a", "b"]}, None, (2, 0)),
        (object(), None, (0, 0)),
        (["a", "b", "c"], 4, (3, 0)),
        ([{"prompt": [{}, {}], "answer": "4"}] * 3, None, (3, 0)),
        ([{"input_ids": torch.arange(5)}] * 3, 3, (3, 15)),
        ([{"input_ids": torch.arange(5)}] * 3, None, (0, 15)),
        ((torch.ones(3, 4), torch.ones(3)), 4, (3, 0)),
        ((torch.ones(3, 4), torch.ones(11, 4)), None, (0, 0)),
        ({"pixel_values": torch.ones(40, 3), "input_ids": torch.ones(2, 3, 7)}, None, (2, 42)),
        (dict.fromkeys(("input_ids", "position_ids"), torch.arange(9)[None]), 4, (0, 9)),
    ],
)
def test_the_size_of_a_batch(batch, batch_size, expected):
    assert size_of(batch, batch_size) == expected


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(training_loop, "monotonic", lambda: now[0])
    monkeypatch.setattr(steptimes, "perf_counter", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


def test_lightning_s_time_in_validation_and_checkpoints(clock):
    class Module(lightning_job.Module):
        def training_step(self, batch):
            clock(1)
            return super().training_step(batch)

        def validation_step(self, batch):
            clock(2)

        def on_save_checkpoint(self, checkpoint):
            clock(5)

    lightning_job.fit(Module(), hyperacc.HyperAccCallback(**TIMED), enable_checkpointing=True)
    steps = hyperacc.report().to_dict()["steps"]
    assert (steps["validation_seconds"], steps["checkpoint_seconds"], steps["samples_per_second"]) == (
        16,
        10,
        4,
    )


def test_a_plain_loop_s_time_in_validation_and_checkpoints(clock):
    class Slow:
        def __reduce__(self):
            clock(5)
            return int, ()

    model = only(nn.Linear(2, 2), **TIMED)
    for _ in range(2):
        train(model, DataLoader(torch.ones(4, 2)), lambda model, x: clock(1) or model(x).sum())
        with torch.no_grad():
            for _ in DataLoader(torch.ones(3, 2)):
                clock(2)
        torch.save(Slow(), "model.pt")
    steps = hyperacc.report().to_dict()["steps"]
    assert (steps["validation_seconds"], steps["checkpoint_seconds"], steps["seconds"]) == (12, 10, 1)


def test_the_layers_that_were_left_alone():
    class OddRMSNorm(nn.RMSNorm):
        def forward(self, x):
            return super().forward(x).tanh()

    model = nn.Sequential(Mixed(), OddRMSNorm(5), nn.Tanh(), nn.Tanh(), nn.Identity())
    train(only(model, rmsnorm=True, strict=False), [images()[0]])
    found = {entry["layer"]: (entry["count"], entry["reason"]) for entry in hyperacc.report().left_alone()}
    assert found["OddRMSNorm"] == (1, "rmsnorm: unknown variant") and found["Conv2d"] == (
        2,
        "conv did not act",
    )
    assert found["Tanh"] == (2, "hyperacc has no kernel for it")
    assert not found.keys() & {"RMSNorm", "Identity", "Sequential", "Mixed"}
    assert "left alone: 1 OddRMSNorm" in str(hyperacc.report())


def test_a_model_of_experts_is_not_said_to_lack_gated_units():
    train(
        hyperacc.optimize(model_of("mixtral")), [{"input_ids": torch.arange(24).view(2, 12)}], language_loss
    )
    assert "no SwiGLU" not in str(hyperacc.report())


def test_whatever_is_pending_says_why():
    model = only(
        nn.ModuleDict({"used": nn.Linear(2, 2), "unused": nn.RMSNorm(2)}), rmsnorm=True, strict=False
    )
    assert feature("rmsnorm")["reason"] == "1 module; no step has run yet"
    train(model["used"], [torch.ones(2)])
    assert (
        feature("rmsnorm")["status"] == "pending" and "no step has called it" in feature("rmsnorm")["reason"]
    )


class Sleep(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: time.sleep(0.01) or x.clone())
    backward = staticmethod(lambda ctx, grad: grad)


def test_the_operators_of_a_real_step_are_named_and_ours_are_told_apart(monkeypatch):
    monkeypatch.setattr(breakdown, "_MOST_OPERATORS", 99)
    monkeypatch.setattr(breakdown, "_MOST_UNRECORDED", 1)
    model = only(nn.Sequential(nn.Linear(64, 64), nn.RMSNorm(64)), rmsnorm=True, matmul=True)
    model.register_forward_hook(lambda _, args, output: Sleep.apply(output.sort().values))
    steps = train(model, torch.randn(6, 256, 64))
    ours = {entry["name"]: entry["ours"] for entry in steps["operators"]}
    assert [ours[name] for name in ("aten::sort", "Sleep", "aten::linear", "aten::mm")] == [
        False,
        False,
        True,
        True,
    ]
    assert any(name.startswith("hyperacc::rms") and is_ours for name, is_ours in ours.items())
    untouched = sum(entry["share"] for entry in steps["operators"] if not entry["ours"])
    assert steps["untouched_share"] == pytest.approx(untouched) and 0 < untouched < 1
    assert advised(steps, "Costliest operators") and not advised(steps, "compile")


def test_nested_and_unmatched_ranges_add_up():
    events = [
        (None, 9, 0),
        ("aten::linear", 1, 0),
        ("aten::addmm", 2, 1),
        ("hyperacc::matmul", 3, 2),
        (None, 3, 2),
    ]
    events += [(None, 2, 3), (None, 1, 4), ("Own", 4, 4), ("aten::sort", 5, 5), ("gloo:all_reduce", 6, 5)]
    events += [(None, 5, 8), (None, 4, 10)]
    operators.add_on_host(found := operators.Operators(20), events)
    assert found.seconds == {("aten::linear", True): 4, ("aten::sort", False): 3, ("Own", False): 3}
    assert found.products == 0.2


@pytest.mark.parametrize("starts_at", range(2, 6))
def test_the_program_s_own_profiler_is_never_in_the_way(starts_at):
    model, calls, profile = only(nn.Linear(2, 2), **TIMED), iter(range(99)), torch.profiler.profile()

    def loss(model, x):
        result = model(x).sum()
        if next(calls) == starts_at:
            profile.start()
        return result

    train(model, torch.ones(8, 2), loss)
    profile.stop()
    assert sum(event.name == "aten::linear" for event in profile.events()) == 7 - starts_at


@pytest.mark.parametrize(
    ("speed", "expected"), [(0.125, "bfloat16 is 8.0 times as slow as float32"), (0.9, None)]
)
def test_a_precision_that_is_slower_here_is_named(speed, expected, monkeypatch, clock):
    assert precision.gflops("float32", devices.host()) > 0
    monkeypatch.setattr(precision, "gflops", lambda name, _: 1.0 if name == "float32" else speed)
    loss = torch.autocast("cpu", torch.bfloat16)(lambda model, x: clock(1) or model(x).sum())
    found = advised(train(only(nn.Linear(8, 8), **TIMED), torch.ones(6, 4, 8), loss), "Train in float32")
    assert found[0].startswith(expected) if expected else not found


@pytest.mark.parametrize(("products", "instructions"), [(0.9, True), (0.9, False), (0.1, True)])
def test_a_faster_precision_is_timed_only_where_it_may_pay(products, instructions, monkeypatch, clock):
    timed = []
    monkeypatch.setattr(topology, "has_bfloat16_instructions", lambda: instructions)
    monkeypatch.setattr(operators.Operators, "products", products)
    monkeypatch.setattr(
        precision, "gflops", lambda name, _: timed.append(name) or 1 + 3 * (name != "float32")
    )
    steps = train(only(nn.Linear(8, 8), **TIMED), torch.ones(6, 4, 8), lambda m, x: clock(1) or m(x).sum())
    pays = instructions and products > 0.5
    assert (bool(timed), len(advised(steps, "bfloat16 is 4.0 times as fast"))) == (pays, pays)


def test_precisions_are_timed_between_steps_and_outside_the_program_s_profile(monkeypatch):
    model, events = only(nn.Linear(2, 2).double(), **TIMED), []
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    monkeypatch.setattr(precision, "gflops", lambda name, _: events.append(name) or 1.0)
    for step in range(1, 7):
        model(torch.ones(2).double()).sum().backward()
        events.append(step)
        with torch.profiler.profile() if step == 4 else contextlib.nullcontext():
            optimizer.step()
    assert events == [1, 2, 3, 4, 5, "float32", "float64", 6]


@pytest.mark.parametrize(("busy", "expected"), [(1.0, "7 of 8 cores are idle"), (7.9, None)])
def test_idle_cores_are_named(busy, expected, monkeypatch, clock):
    monkeypatch.setattr(advice.limits, "allowed_cpus", lambda: set(range(8)))
    monkeypatch.setattr(advice.limits, "cpu_quota", lambda: None)
    monkeypatch.setattr(advice.limits, "cpu_seconds", lambda: busy * time.monotonic())
    monkeypatch.setattr(breakdown, "monotonic", time.monotonic)
    monkeypatch.setattr(topology, "cores", list)
    monkeypatch.setattr(
        operators.Operators, "add", lambda self, *_: setattr(self, "in_large_calls", float("inf"))
    )
    steps = train(only(nn.Linear(8, 8), **TIMED), torch.ones(6, 4, 8), lambda m, x: clock(1) or m(x).sum())
    found = advised(steps, "OMP_NUM_THREADS")
    assert found[0].startswith(expected) if expected else not found


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("free_mb", [4, 4000])
def test_checkpointing_is_named_only_where_the_activations_would_fit(free_mb, reentrant, monkeypatch, clock):
    if devices.host().allocated_bytes() is None:
        pytest.skip("this allocator does not say what it has handed out")
    monkeypatch.setattr(devices, "perf_counter", training_loop.monotonic)
    monkeypatch.setattr(devices.Cpu, "free_bytes", lambda self: free_mb << 20)
    monkeypatch.setattr(devices.Cpu, "peak_bytes", lambda self: 1)
    model = only(nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(4))), **TIMED)

    def loss(model, x):
        x = model[0](x)
        return checkpoint(lambda x: clock(1) or model[1:](x), x, use_reentrant=reentrant).sum()

    found = advised(train(model, torch.ones(5, 8192, 64), loss), "Activation checkpointing")
    assert len(found) == (free_mb > 4)
    for line in found:  # three activations of 2 MB, and the last layer's input while it runs
        assert "takes 50% of the step" in line and any(f"about {size} MB" in line for size in (6, 8))


def test_nothing_that_is_on_is_advised(clock):
    def loss(model, x):
        clock(1)
        return model(x).sum()

    options = {"profiling": {"enable_profiling": True, "profile_step_start": 2, "profile_step_end": 9}}
    steps = train(only(nn.Linear(2, 2), gc=True, optimizer=True, **options), torch.ones(12, 2), loss)
    assert steps["advice"] and not any(advised(steps, words) for words in ("=true", "=True"))


def test_a_look_that_fails_costs_only_the_operators(monkeypatch):
    monkeypatch.setattr(precision, "in_use", lambda *_: 1 / 0)
    steps = train(only(nn.Linear(2, 2), **TIMED), torch.ones(8, 2))
    assert (steps["count"] > 0, steps["operators"], torch.autograd._profiler_enabled()) == (True, [], False)
