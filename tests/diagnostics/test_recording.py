"""The operator profiler behind `step_times` runs only within a model's call or a backward pass."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hyperacc
from hyperacc.diagnostics import costs, recording
from hyperacc.guard import timing
from tests.helpers import only

is_profiling = torch.autograd._profiler_enabled


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(costs, "_LEAST_SECONDS", 600)


class Job:
    """It has taken three steps, so its next batch is the one that is recorded."""

    def __init__(self):
        self.threads, self.stock = threading.active_count(), torch.autograd.profiler._enable_profiler
        self.model = only(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), step_times=True)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-3)
        self.train(3)

    def loss(self):
        return checkpoint(self.model, torch.ones(2, 4), use_reentrant=False).sum()

    def train(self, steps):
        for _ in range(steps):
            self.loss().backward()
            self.optimizer.step()

    def assert_nothing_stays(self):
        assert not is_profiling()
        with torch.profiler.profile() as profile:
            torch.ones(2).neg()
        assert [event.name for event in profile.events()].count("aten::neg") == 1
        hyperacc.undo()
        assert torch.autograd.profiler._enable_profiler is self.stock
        assert threading.active_count() == self.threads


def operators():
    return [entry["name"] for entry in hyperacc.report().to_dict()["steps"]["operators"]]


def test_it_is_off_between_calls_and_in_a_sampling_loop():
    job, seen = Job(), []
    job.model[1].register_forward_hook(lambda *_: seen.append(is_profiling()))
    loss = job.loss()
    loss.register_hook(lambda _: seen.append(is_profiling()))
    assert not is_profiling()  # so a job may end here
    with torch.no_grad():
        for _ in range(costs._MOST_CALLS + 50):
            job.model(torch.ones(4))
    loss.backward()
    assert seen == [True] + [True] * costs._MOST_CALLS + [False] * 50 + [True]
    job.optimizer.step()
    assert "aten::linear" in operators()
    job.assert_nothing_stays()


def fail():
    raise KeyboardInterrupt


def own_profile():
    with torch.profiler.profile() as profile:
        torch.ones(2).neg()
    assert [event.name for event in profile.events()].count("aten::neg") == 1


def first_timing():
    timing.time_share(int, int, torch.device("cpu"))


def undo_elsewhere():
    with ThreadPoolExecutor() as pool:
        pool.submit(hyperacc.undo).result()


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("event", [fail, own_profile, first_timing, hyperacc.undo, undo_elsewhere])
def test_it_stops_whatever_happens_meanwhile(event, in_backward):
    job, seen = Job(), []

    def happen(*_):
        if not seen:
            seen.append(is_profiling())
            event()

    if in_backward:
        job.model[0].weight.register_hook(happen)
    else:
        job.model[0].register_forward_hook(happen)
    try:
        job.train(1)
    except KeyboardInterrupt:
        seen.append(fail)
    assert seen == ([True, fail] if event is fail else [True])
    job.assert_nothing_stays()


def test_backward_and_the_step_in_another_thread():
    job = Job()
    loss = job.loss()
    with ThreadPoolExecutor() as pool:
        assert not pool.submit(lambda: loss.backward() or job.optimizer.step() or is_profiling()).result()
    job.assert_nothing_stays()


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_long_loop_of_operators_is_muted_and_a_later_batch_recorded(in_backward, monkeypatch):
    peak, muted, lengths = [0], threading.Event(), []
    report, stop = recording.profiler.report_operators, recording.profiler.stop_recording_operators
    monkeypatch.setattr(recording.limits, "peak_resident", lambda: peak[0])
    monkeypatch.setattr(recording.profiler, "report_operators", lambda on: report(on) or on or muted.set())
    monkeypatch.setattr(recording.profiler, "stop_recording_operators", lambda: counted(list(stop())))

    def counted(events):
        lengths.append(len(events))
        return events

    def loop(*_):
        handle.remove()
        peak[0] += 2 * recording._MOST_BYTES
        assert any(muted.wait(0.01) for _ in range(6000))
        for _ in range(1000):
            torch.ones(1)

    job = Job()
    handle = job.model[0].weight.register_hook(loop) if in_backward else job.model.register_forward_hook(loop)
    job.train(1)
    assert 0 < max(lengths) < 1000 and not operators()
    job.train(2)
    assert "aten::linear" in operators()
    job.assert_nothing_stays()


def test_a_huge_graph_s_backward_pass_is_not_recorded(monkeypatch):
    monkeypatch.setattr(costs, "_MOST_NODES", 2)
    job, seen = Job(), []
    job.model[0].weight.register_hook(lambda _: seen.append(is_profiling()))
    job.train(1)
    assert seen == [False]
