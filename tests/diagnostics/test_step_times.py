"""Time here is a counter that the job itself advances, so every share is exact."""

import gc
import json
import time
import tracemalloc
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import hyperacc
from hyperacc.diagnostics import steptimes
from hyperacc.diagnostics.breakdown import find_straggler
from hyperacc.hardware import devices
from hyperacc.outcomes import STEP_PARTS
from hyperacc.runtime import gc_timer
from tests import lightning_job
from tests.diagnostics.watching import watched_loop
from tests.helpers import needs, python

TIMED = {"all": False, "step_times": True}
NOW = [0.0]
EXPECTED = {"data": 0.5, "forward": 0.2, "backward": 0.3, "optimizer": 0, "gc": 0, "other": 0}


def spend(seconds):
    NOW[0] += seconds


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(steptimes, "perf_counter", lambda: NOW[0])
    monkeypatch.setattr(gc_timer, "perf_counter", lambda: NOW[0])


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        spend(5)
        return torch.ones(2), 0


class Net(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def forward(self, x):
        spend(2)
        y = super().forward(x)
        if y.requires_grad:
            y.register_hook(lambda _: spend(3))
        return y


def steps():
    return json.loads(json.dumps(hyperacc.report().to_dict()))["steps"]


def train(model, optimizers, epochs=2, between=lambda: None):
    for _ in range(epochs):
        for x, _ in DataLoader(Slow()):
            model(x).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
        between()


def sgd(*parameters):
    return torch.optim.SGD(parameters, lr=0.01)


def test_the_log_names_the_flag_once_while_a_job_waits_for_data(log):
    model = hyperacc.optimize(Net(), **TIMED, dataloader="auto")
    train(model, [sgd(*model.parameters())], epochs=30)
    (told,) = [line for line in log if "50% of the step waits for data" in line]
    assert "dataloader=True" in told


def test_each_part_gets_its_time_and_a_slow_dataset_is_named(log):
    class Cycle:
        def __del__(self):
            spend(4)

    def litter_and_log(*_):
        cycle = Cycle()
        cycle.itself = cycle
        del cycle
        gc.collect(0)
        spend(1)

    model = hyperacc.optimize(Net(), **TIMED)
    model.register_forward_hook(litter_and_log)
    optimizer = sgd(*model.parameters())
    optimizer.register_step_post_hook(lambda *_: spend(1))
    train(model, [optimizer])
    hyperacc.undo()
    found = steps()
    assert (found["count"], found["seconds"], found["bottleneck"]) == (14, 16, "data")
    assert [found["shares"][part] * 16 for part in STEP_PARTS] == [5, 3, 3, 1, 4, 0]
    assert "dataloader_workers" in found["advice"][0] and "gc=True" in found["advice"][1]
    assert "data 31%" in str(hyperacc.report()) and "data 31%" in log[-1]


@pytest.mark.parametrize("pause", ["checkpoint", "no_grad", "eval", "unannounced"])
def test_pauses_do_not_count(pause):
    def between():
        if pause == "checkpoint":
            return spend(500)
        model.train(pause != "eval")
        with torch.set_grad_enabled(pause != "no_grad"):
            for x, _ in DataLoader(Slow()):
                model(x)
        model.train()

    model = hyperacc.optimize(Net(), **TIMED)
    spend(1000)
    train(model, [sgd(*model.parameters())], 3, between)
    assert (steps()["seconds"], steps()["shares"]) == (10, EXPECTED)


def test_two_optimizers_and_a_subclass_make_one_step():
    class Child(torch.optim.SGD):
        def step(self):
            return super().step()

    model = hyperacc.optimize(Net(), **TIMED)
    train(model, [sgd(model.weight), Child([model.bias], lr=0.1)])
    assert (watched_loop().step, steps()["seconds"]) == (16, 10)


def test_a_step_that_ends_late_is_counted_and_leaves_no_empty_one():
    model = hyperacc.optimize(Net(), **TIMED)
    always, sometimes = sgd(model.weight), sgd(model.bias)
    for index in range(12):
        model(torch.ones(2)).sum().backward()
        always.step()
        if index % 2:
            sometimes.step()
    assert watched_loop().step == 12 and steps()["seconds"] >= 5


def test_optimizers_inside_backward_make_steps():
    model = hyperacc.optimize(Net(), **TIMED)
    for parameter in model.parameters():
        optimizer = sgd(parameter)
        parameter.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step())
    train(model, [])
    assert (steps()["count"], steps()["shares"]) == (14, EXPECTED)


def test_lightning_with_accumulation_validation_and_checkpoints():
    class Module(lightning_job.Module):
        def on_save_checkpoint(self, checkpoint):
            spend(3)

    checkpoints = lightning_job.lightning.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=1)
    settings = {"accumulate_grad_batches": 2, "val_check_interval": 2, "enable_checkpointing": True}
    trainer = lightning_job.trainer(hyperacc.HyperAccCallback(**TIMED), checkpoints, **settings)
    trainer.fit(module := Module(Net), DataLoader(Slow()), DataLoader(Slow()))
    trainer.test(module, DataLoader(Slow()), verbose=False)
    assert (steps()["count"], steps()["seconds"], steps()["shares"]) == (6, 20, EXPECTED)


def test_accelerate_with_a_checkpoint_after_every_step():
    from accelerate import Accelerator

    accelerator, model = hyperacc.HyperAccPlugin(**TIMED).attach(Accelerator(cpu=True)), Net()
    accelerator.register_save_state_pre_hook(lambda *_: spend(3))
    model, optimizer, loader = accelerator.prepare(model, sgd(*model.parameters()), DataLoader(Slow()))
    for x, _ in loader:
        accelerator.backward(model(x).sum())
        optimizer.step()
        accelerator.save_state("state")
    # Accelerate loads one batch ahead, so the last of the six steps loads none.
    assert (steps()["count"], steps()["seconds"] * 6, steps()["shares"]["other"]) == (6, 55, 0)


def test_it_is_on_by_default_and_leaves_nothing_behind():
    def hooks():
        return torch.autograd.backward, type(iter(DataLoader([]))).__next__, list(gc.callbacks)

    before = hooks()
    for options, count in [({"gc": True}, 6), ({"gc": True, "step_times": False}, 0), ({}, 0)]:
        model = hyperacc.optimize(Net(), all=False, **options)
        train(model, [sgd(*model.parameters())], 1)
        hyperacc.undo()
        assert (steps()["count"], hooks()) == (count, before)


def test_the_variable_alone_is_enough_for_the_shim():
    code = """
    import hyperacc.auto, torch
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    for x in torch.utils.data.DataLoader(torch.ones(20, 2)):
        model(x).sum().backward(), optimizer.step()
    print(hyperacc.report().to_dict()["steps"]["count"])
    """
    assert 0 < int(python(code, env={"HA_STEP_TIMES": "1"}).stdout) <= 18


def test_memory_stays_flat():
    hyperacc.optimize(Net(), **TIMED)
    loop, optimizer = watched_loop(), sgd(torch.ones(1))
    tracemalloc.start()
    sizes = []
    for _ in range(10):
        for _ in range(1024):
            spend(1)
            loop._clock.optimizer_begins()
            loop._clock.optimizer_stepped(optimizer, 0)
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert steps()["count"] == 10238
    assert sizes[-1] - sizes[1] < 8000  # less than a byte a step


def test_a_model_that_the_job_compiles_as_one_graph(fresh_compiler):
    graphs, model = [], hyperacc.optimize(nn.Linear(2, 2), **TIMED)
    optimizer = sgd(*model.parameters())
    forward = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for x, _ in DataLoader(Slow()):
        forward(x).sum().backward()
        optimizer.step()
    assert len(graphs) == 1


@pytest.mark.parametrize("whole_step", [False, True])
@needs("torch", "2.6")
def test_the_compiler_sees_the_same_graphs(whole_step, fresh_compiler):
    from torch._dynamo.utils import counters

    def graphs(prepare):
        torch.compiler.reset(), counters.clear()
        seen, model = [], prepare(nn.Linear(2, 2))
        optimizer = sgd(*model.parameters())
        compiled = torch.compile(backend=lambda graph, _: seen.append(len(graph.graph.nodes)) or graph)
        forward = model if whole_step else compiled(model)

        def step(x):
            forward(x).sum().backward()
            optimizer.step()

        step = compiled(step) if whole_step else step
        for x, _ in DataLoader(Slow()):
            step(x)
        return seen, sum(counters["graph_break"].values())

    stock, watched = graphs(lambda model: model), graphs(lambda model: hyperacc.optimize(model, **TIMED))
    assert watched[0] == stock[0] and watched[1] <= stock[1]
    assert steps()["count"] == 6


def test_a_device_is_timed_by_events_that_are_never_waited_for():
    class Event:
        """The device runs two steps behind the host, at half its speed."""

        def __init__(self, *, enable_timing):
            assert enable_timing

        def record(self, stream):
            assert stream == torch.device("cuda:1")
            self.time = NOW[0]

        def query(self):
            return NOW[0] >= self.time + 20

        def elapsed_time(self, end):
            assert end.query()
            return (end.time - self.time) * 2000

    class Lagging(devices.Accelerator):
        runtime = SimpleNamespace(Event=Event, current_stream=lambda on: on, is_current_stream_capturing=bool)

    model = hyperacc.optimize(Net(), **TIMED)
    watched_loop().meet(Lagging("cuda", 1))
    train(model, [sgd(*model.parameters())])
    assert (steps()["count"], steps()["seconds"], steps()["shares"]) == (12, 20, EXPECTED)


@pytest.mark.parametrize(
    ("slow", "waiting", "verdict"),
    [
        ("data", "backward", (2, "data")),
        ("data", "forward", (2, "data")),
        ("forward", "backward", (2, "forward")),
        ("backward", "backward", None),
    ],
)
def test_the_straggler_is_not_a_rank_that_waits(slow, waiting, verdict):
    even = dict.fromkeys(STEP_PARTS, 1.0)
    assert find_straggler([even | {slow if rank == 2 else waiting: 4.0} for rank in range(4)]) == verdict


def test_short_steps_are_sampled_and_give_the_same_figures():
    hyperacc.optimize(Net(), **TIMED)
    weight = torch.ones(1, requires_grad=True)
    optimizer = sgd(weight)
    for _ in range(128 + 4 * 320):
        spend(0.003)
        weight.sum().backward()
        optimizer.step()
    assert (steps()["count"], watched_loop().step) == (126 + 4 * 32, 128 + 4 * 320)
    assert (steps()["seconds"], steps()["shares"]["forward"]) == pytest.approx((0.003, 1))


def test_a_program_that_mocks_the_clock_keeps_every_reading(monkeypatch):
    monkeypatch.setattr(steptimes, "perf_counter", time.perf_counter)
    monkeypatch.setattr(gc_timer, "perf_counter", time.perf_counter)
    model = hyperacc.optimize(Net(), gc_monitor=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with mock.patch("time.perf_counter") as theirs:
        train(model, [optimizer], between=gc.collect)
    assert steps()["count"] and not theirs.called
