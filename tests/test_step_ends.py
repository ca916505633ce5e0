"""When a step ends, for entry points that see only the optimizers."""

import sys

import pytest
import torch
from torch import nn
from torch.optim import SGD
from torch.utils.checkpoint import checkpoint

import hyperacc
from hyperacc import engine
from hyperacc.compat.torch import steps
from hyperacc.passes.model.fuse import Fuse
from hyperacc.runtime.edits import Edits
from tests import lightning_job
from tests.helpers import feature, needs, only


@pytest.fixture
def events(monkeypatch):
    """Gets a "." at each `after_step`."""
    found = []
    monkeypatch.setattr(Fuse, "after_step", lambda self: found.append("."))
    return found


def normed(width=4):
    return nn.Sequential(nn.Linear(width, width), nn.RMSNorm(width))


@pytest.mark.parametrize(
    "script",
    [
        "fa.fa.fa.",
        "a.a.a.",  # gradients set by hand
        "fa.bfab.fab.",
        "a.bab.ab.",
        "fa.fb.fa.fb.",
        "fa.fa.fb.fb.",
        "fa.bfafa..bfab.",  # b stays out once, so that step ends late
    ],
)
def test_each_step_ends_once(script, events):
    """f is a forward and backward pass, a and b are optimizers, and a dot is the end of a step."""
    model = only(normed(), rmsnorm=True, strict=False)
    optimizers = {name: SGD(part.parameters(), 0.1) for name, part in zip("ab", model, strict=True)}
    for event in script.replace(".", ""):
        events.append(event)
        model(torch.ones(4)).sum().backward() if event == "f" else optimizers[event].step()
    assert "".join(events) == script


def test_a_subclass_that_calls_its_parents_step_ends_one_step(events):
    class Derived(SGD):
        def step(self):
            super().step()

    model = only(normed(), rmsnorm=True)
    SGD(model.parameters())  # from now on torch runs the hooks in both classes
    optimizer = Derived(model.parameters())
    for _ in range(2):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    assert events == ["."] * 2


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=needs("torch", "2.6"))])
def test_a_subscriber_needs_no_engine_and_may_break_graphs(compiled, fresh_compiler):
    model, edits, seen = nn.Linear(2, 2), Edits(), []
    optimizer = SGD(model.parameters(), 0.1)
    step = torch.compile(optimizer.step, backend="eager") if compiled else optimizer.step
    steps.subscribe(edits, lambda last: seen.append((last, torch.compiler.is_compiling())), break_graphs=True)
    for index in range(4):
        if index == 3:
            edits.undo()
        model(torch.ones(2)).sum().backward()
        step()
    assert seen == [(optimizer, False)] * 3


@pytest.mark.parametrize("manual", [False, True])
def test_under_lightning_passes_hear_once_of_each_batch(manual, events):
    class Module(lightning_job.Module):
        def training_step(self, batch):
            events.append("t")
            if not manual:
                return self.loss(batch)
            for _ in range(2):
                self.manual_backward(self.loss(batch))
                self.optimizers().step()

        def validation_step(self, *_):
            events.append("v")

    module, callback = Module(), hyperacc.HyperAccCallback(all=False, rmsnorm=True)
    module.automatic_optimization = not manual
    settings = {"accumulate_grad_batches": 1 if manual else 2, "num_sanity_val_steps": 1, "max_epochs": 1}
    lightning_job.fit(module, callback, **settings)
    assert "".join(events) == "v" + "t." * 4 + "v." * 4


def step_in_backward(model, stepped=lambda: None):
    for parameter in model.parameters():
        optimizer = only(SGD([parameter], 0.1), optimizer=True)
        parameter.register_post_accumulate_grad_hook(lambda _, o=optimizer: o.step() or stepped())


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_optimizers_inside_backward_end_one_step_after_it(reentrant, events):
    model = only(nn.Sequential(normed(), normed()), rmsnorm=True)
    step_in_backward(model, lambda: events.append("o"))
    for _ in range(2):
        x = torch.ones(4, requires_grad=True)
        for block in model:
            x = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
        x.sum().backward()
    assert "".join(events) == "oooooo." * 2


def test_the_work_is_linear_in_the_number_of_optimizers():
    def lines_run(layers):
        count = 0

        def trace(frame, *_):
            nonlocal count
            count += 1
            return trace if frame.f_globals.get("__name__", "").startswith("hyperacc") else None

        model, tracer = nn.Sequential(*[nn.Linear(2, 2) for _ in range(layers)]), sys.gettrace()
        sys.settrace(trace)
        try:
            step_in_backward(model)
            for _ in range(2):
                model(torch.ones(2)).sum().backward()
            hyperacc.undo()
        finally:
            sys.settrace(tracer)
        return count

    _, few, many = map(lines_run, (1, 10, 80))
    assert many <= 8 * few


def test_a_freed_optimizer_is_forgotten():
    for _ in range(5):
        only(SGD(nn.Linear(2, 2).parameters()), optimizer=True)
    assert len(engine._live[-1]._applied) == 1


def train_in_turn(parts, optimizers, order):
    for index in order:
        parts[index](torch.ones(4)).sum().backward()
        optimizers[index].step()


@pytest.mark.parametrize("order", [(0, 1, 0, 1), (0, 0, 0, 0, 0, 1)])
def test_strict_waits_for_the_other_optimizer_of_a_gan(order):
    parts = nn.ModuleList([nn.Linear(4, 4), normed()])
    optimizers = [SGD(part.parameters(), 0.1) for part in parts]
    train_in_turn(only(parts, rmsnorm=True, gc=True), optimizers, order)
    assert feature("rmsnorm")["status"] == "applied"


@pytest.mark.parametrize(("count", "order"), [(1, [0]), (2, [0, 1]), (2, [0] * 100)])
def test_strict_raises_once_every_optimizer_has_had_its_chance(count, order):
    parts = only(nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4), normed()]), rmsnorm=True)
    optimizers = [SGD(part.parameters(), 0.1) for part in parts[:count]]
    train_in_turn(parts, optimizers, order[:-1])
    with pytest.raises(hyperacc.StrictError, match="rmsnorm is on but did nothing"):
        train_in_turn(parts, optimizers, order[-1:])
