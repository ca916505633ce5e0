import copy
import functools

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW

from tests.helpers import Mixed, close, feature, images, only

OPTIMIZERS = {
    "adam": functools.partial(Adam, lr=1e-3, weight_decay=0.1, eps=1e-4),
    "amsgrad": functools.partial(Adam, lr=1e-3, amsgrad=True, maximize=True, eps=1e-4),
    "adamw": functools.partial(AdamW, lr=1e-3, eps=1e-4),
    "sgd": functools.partial(SGD, lr=1e-2),
    "nesterov": functools.partial(SGD, lr=1e-2, momentum=0.9, nesterov=True, weight_decay=0.1),
}


def train(model, optimizer, steps=3, scheduler=None):
    for seed in range(steps):
        optimizer.zero_grad()
        x, y = images(seed=seed)
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def pair():
    model = Mixed()
    return model, copy.deepcopy(model)


def same_weights(model, stock):
    for got, want in zip(model.parameters(), stock.parameters(), strict=True):
        close(got, want, 1e-4)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_fused_kernel_runs_and_stays_invisible(name):
    model, stock = pair()
    ours, theirs = (
        only(OPTIMIZERS[name](model.parameters()), optimizer=True),
        OPTIMIZERS[name](stock.parameters()),
    )
    train(model, ours, 1)
    with torch.profiler.profile() as profile:
        train(model, ours)
    train(stock, theirs, 1), train(stock, theirs)
    assert any("_fused_" in event.key for event in profile.key_averages())
    same_weights(model, stock)
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    assert ours.defaults == theirs.defaults


@pytest.mark.parametrize("scheduler_first", [True, False])
@pytest.mark.filterwarnings("error")
def test_schedulers_made_before_or_after(scheduler_first):
    model, stock = pair()
    schedule = functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    ours, theirs = OPTIMIZERS["adamw"](model.parameters()), OPTIMIZERS["adamw"](stock.parameters())
    scheduler = schedule(ours) if scheduler_first else None
    only(ours, optimizer=True)
    train(model, ours, scheduler=scheduler or schedule(ours))
    train(stock, theirs, scheduler=schedule(theirs))
    same_weights(model, stock)
    assert feature("optimizer")["calls"] == 3


def test_state_saved_with_channels_last_weights_resumes_correctly():
    source = Mixed().features.to(memory_format=torch.channels_last).append(nn.Flatten())
    saver = OPTIMIZERS["adam"](source.parameters())
    train(source, saver)
    models = [copy.deepcopy(source).to(memory_format=torch.contiguous_format) for _ in range(2)]
    for index, model in enumerate(models):
        optimizer = OPTIMIZERS["adam"](model.parameters())
        optimizer.load_state_dict(copy.deepcopy(saver.state_dict()))
        train(model, optimizer if index else only(optimizer, optimizer=True))
    same_weights(*models)
    assert feature("optimizer")["calls"] == 3


def test_a_parameter_whose_first_gradient_comes_late():
    results = []
    for wrap in (functools.partial(only, optimizer=True), lambda optimizer: optimizer):
        a, b = nn.Parameter(torch.ones(40)), nn.Parameter(torch.ones(40))
        optimizer = wrap(SGD([a, b], lr=0.1, momentum=0.9, dampening=0.5))
        for step in range(4):
            optimizer.zero_grad()
            (a * b if step else a).square().sum().backward()
            optimizer.step()
        results.append(torch.cat([a, b]))
    close(*results)
    assert feature("optimizer")["calls"] == 3


def test_sparse_gradients_take_the_usual_step():
    table = nn.Embedding(4, 2, sparse=True)
    optimizer, before = only(SGD(table.parameters(), lr=1), optimizer="auto"), table.weight.detach().clone()
    table(torch.tensor([1])).sum().backward()
    optimizer.step()
    close(table.weight[1], before[1] - 1)
    assert feature("optimizer")["status"] == "skipped"


def test_the_closure_and_its_errors_never_see_the_flag():
    model = Mixed()
    optimizer = only(AdamW(model.parameters()), optimizer=True)

    def closure():
        assert optimizer.param_groups[0]["fused"] is None
        model(images()[0]).sum().backward()
        return 7

    assert optimizer.step(closure) == 7
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    assert optimizer.param_groups[0]["fused"] is None


@pytest.mark.parametrize(
    "build",
    [functools.partial(Adam, foreach=False), functools.partial(Adam, fused=True), torch.optim.RMSprop],
)
def test_the_users_choice_stands(build):
    optimizer = only(build(Mixed().parameters()), optimizer="auto")
    assert "step" not in vars(optimizer)
    assert feature("optimizer")["status"] == "skipped"


def test_a_wrong_fused_kernel_is_not_used(monkeypatch):
    monkeypatch.setattr(torch, "_fused_sgd_", lambda *args, **kwargs: None)
    model, stock = pair()
    train(model, only(SGD(model.parameters(), lr=0.01), optimizer=True, strict=False))
    train(stock, SGD(stock.parameters(), lr=0.01))
    same_weights(model, stock)
    assert feature("optimizer")["status"] == "reverted"
