"""The report's operators, against torch's own profiler and the job's own clock."""

import gc
import itertools
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import hyperacc
from hyperacc.diagnostics import breakdown, costs, operators, steptimes
from tests.helpers import Mixed, images, only

NAP = 0.02


@pytest.fixture(autouse=True)
def whatever_the_host_s_load(monkeypatch):
    monkeypatch.setattr(costs, "_LEAST_SECONDS", 600)
    monkeypatch.setattr(breakdown, "_MOST_OPERATORS", 99)
    monkeypatch.setattr(breakdown, "_ALIKE", 0)


def steps():
    return hyperacc.report().to_dict()["steps"]


def shares():
    return {entry["name"]: entry["share"] for entry in steps()["operators"]}


class Nap(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: time.sleep(NAP) or x)


class Napper(nn.Module):
    def forward(self, x):
        return Nap.apply(x)


def test_a_step_with_a_full_collection_does_not_stand_for_the_others():
    class SlowToFree:
        def __del__(self):
            time.sleep(25 * NAP)

    model = only(nn.Sequential(nn.Linear(2, 2), Napper()), step_times=True)
    optimizer, seconds = torch.optim.SGD(model.parameters(), 1e-3), []
    for step in range(8):
        start = time.perf_counter()
        with torch.no_grad():
            model(torch.ones(2))
        model[0](torch.ones(2)).sum().backward()
        if step == 3:  # which is the first to be recorded
            cycle = SlowToFree()
            cycle.itself, cycle = cycle, None
            gc.collect(1)
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    assert hyperacc.report().steps.costs.operators.total <= max(seconds[4:]) + NAP and shares()["Nap"] > 0


@pytest.mark.parametrize("with_gradients", [False, True])
def test_a_frozen_encoder_has_its_share_of_a_step_that_accumulates(with_gradients):
    encoder, model = nn.Sequential(nn.Conv2d(3, 3, 1), Napper()).requires_grad_(False).eval(), Mixed()
    optimizer = torch.optim.SGD(only(model, step_times=True).parameters(), 1e-3)
    starts, in_encoder = [], []
    for _ in range(4):
        starts.append(time.perf_counter())
        for _ in range(3):
            start = time.perf_counter()
            with torch.set_grad_enabled(with_gradients):
                latents = encoder(images()[0])
            in_encoder.append(time.perf_counter() - start)
            time.sleep(NAP)  # in no module
            model(latents).sum().backward()
        optimizer.step()
    longest = time.perf_counter() - starts[2]  # the fourth step is recorded
    assert 3 * NAP / longest <= shares()["Nap"] <= sum(in_encoder[-3:]) / (6 * NAP)
    recorded = hyperacc.report().steps.costs.operators
    assert recorded.seconds["Nap", False] >= 3 * NAP and recorded.total - recorded.recorded > 2 * NAP
    assert sum(shares().values()) < 1


def test_they_are_the_outermost_operators_that_torch_s_profiler_sees():
    model, batches = Mixed(), DataLoader([images()[0]] * 4, None)
    with torch.profiler.profile() as profile:
        output = model(x := images()[0])
        output.backward(output.detach())
    model.zero_grad()

    def is_outermost(event):
        parent = event.cpu_parent
        return parent is None or (not parent.name.startswith("aten::") and is_outermost(parent))

    seen = {event.name for event in profile.events() if is_outermost(event)}
    optimizer = torch.optim.SGD(only(model, step_times=True).parameters(), 1e-3)
    for x in batches:
        (output := model(x)).backward(output.detach())
        optimizer.step()
        optimizer.zero_grad()
    assert {name for name in shares() if name.startswith("aten::")} == {
        name for name in seen if name.startswith("aten::")
    } - {"aten::randn", "aten::randint"}


def test_both_of_a_gan_s_steps_are_recorded():
    pair = only(nn.ModuleList([nn.Conv2d(3, 3, 1), nn.Linear(8, 8)]), step_times=True)
    optimizers = [torch.optim.SGD(model.parameters(), 1e-3) for model in pair]
    for model, optimizer in list(zip(pair, optimizers, strict=True)) * 3:
        model(images()[0]).sum().backward()
        optimizer.step()
    assert {"aten::conv2d", "aten::linear"} <= shares().keys()


def test_a_step_without_the_others_generation_does_not_stand_for_them(monkeypatch):
    now, model = [0.0], nn.Sequential(nn.Linear(2, 2), Napper())
    monkeypatch.setattr(breakdown, "_ALIKE", 0.8)
    monkeypatch.setattr(steptimes, "perf_counter", lambda: now[0])
    optimizer = torch.optim.SGD(only(model, step_times=True).parameters(), 1e-3)
    for step in range(10):
        now[0] += 9000 * (step % 2 == 0)
        loss = model[0](model[1](torch.ones(2))).sum()
        loss.register_hook(lambda _: now.__setitem__(0, now[0] + 1000))
        loss.backward()
        optimizer.step()
    seconds = hyperacc.report().steps.costs.operators.seconds["Nap", False]
    assert steps()["seconds"] == 5500 and shares()["Nap"] == pytest.approx(seconds / 5500)


def test_a_device_s_operators_are_shares_of_the_traced_steps():
    def row(key, on_device=0, on_cpu=0, count=1):
        times = {"self_device_time_total": on_device, "cpu_time_total": on_cpu}
        return SimpleNamespace(key=key, count=count, device_type=torch.autograd.DeviceType.CPU, **times)

    rows = [row("ProfilerStep*", on_cpu=8e6, count=2), *itertools.starmap(row, [("aten::mm", 2e6), ("t", 0)])]
    found = operators.on_device(SimpleNamespace(key_averages=lambda: rows))
    assert (found.products, found.steps, list(found.seconds)) == (0.25, 2, [("aten::mm", False)])
