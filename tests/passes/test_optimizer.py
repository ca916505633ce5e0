import copy
import functools
import inspect
import pickle
import sys

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

import hyperacc
from hyperacc.hardware import devices
from hyperacc.passes import optimizer as fused
from tests.helpers import Mixed, close, feature, images, only, python

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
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
    assert "another layout" in feature("optimizer")["reason"]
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
    assert feature("optimizer")["calls"] == 4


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
    model = Mixed()
    train(model, only(build(model.parameters()), optimizer="auto"), 1)
    assert feature("optimizer")["status"] == "skipped"


def test_a_wrong_fused_kernel_is_not_used(monkeypatch):
    monkeypatch.setattr(torch, "_fused_sgd_", lambda *args, **kwargs: None)
    model, stock = pair()
    train(model, only(SGD(model.parameters(), lr=0.01), optimizer=True, strict=False))
    train(stock, SGD(stock.parameters(), lr=0.01))
    same_weights(model, stock)
    assert feature("optimizer")["status"] == "reverted"


def test_a_device_without_fused_kernels_takes_the_usual_step(monkeypatch):
    monkeypatch.setattr(devices.Cpu, "has_fused_optimizers", False)
    model = Mixed()
    train(model, only(SGD(model.parameters(), lr=0.01), optimizer=True, strict=False), 1)
    assert feature("optimizer")["calls"] == 0
    assert "parameters of torch.float32 on cpu take the usual step" in feature("optimizer")["reason"]


def weights(*shapes, dtype=torch.float32):
    return [nn.Parameter(torch.randn(shape).to(DEVICE, dtype)) for shape in shapes]


def members(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def descend(optimizer, steps=3):
    for _ in range(steps):
        for parameter in members(optimizer):
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
    return optimizer


def as_in_stock(scenario, tolerance=1e-5):
    """Runs `scenario(change)` without and with the pass, and compares all of the optimizers it returns."""
    found = []
    for change in (lambda optimizer: optimizer, functools.partial(only, optimizer="auto")):
        torch.manual_seed(0)
        optimizer = scenario(change)
        saved = optimizer.state_dict()
        tensors = members(optimizer) + [p.grad for p in members(optimizer) if p.grad is not None]
        tensors += [tensor for state in saved["state"].values() for tensor in state.values()]
        facts = [(t.stride(), t.device, t._version) for t in tensors]
        keys = [(index, list(state)) for index, state in saved["state"].items()]
        found.append(
            (tensors, (facts, keys, saved["param_groups"], set(vars(optimizer)), float(torch.rand(()))))
        )
    (expected, stock_facts), (actual, facts) = found
    assert facts == stock_facts
    for got, want in zip(actual, expected, strict=True):
        close(got, want, tolerance)
    return feature("optimizer")


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_state_version_counters_and_random_numbers_are_stocks(name, dtype):
    def scenario(change):
        groups = [{"params": weights(40, (3, 5), 0, (), dtype=dtype)}, {"params": weights(7), "lr": 0.1}]
        return descend(change(OPTIMIZERS[name](groups)))

    torch.set_default_dtype(dtype)  # that of the step counts
    try:
        assert as_in_stock(scenario)["calls"] == 3
    finally:
        torch.set_default_dtype(torch.float32)


def test_backward_after_a_step_raises_as_in_stock():
    (weight,) = weights(8)
    optimizer = only(Adam([weight]), optimizer=True)
    loss = weight.square().sum()
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("beside", [0, 1])
def test_16_bit_parameters_round_as_in_stock(dtype, beside):
    halves = []

    def scenario(change):
        halves.extend(weights(256, dtype=dtype))
        return descend(
            change(AdamW([halves[-1], *weights(*[9] * beside)], 0.01, eps=1e-3, weight_decay=0.1)), 20
        )

    found = as_in_stock(scenario)
    assert torch.equal(*halves)
    assert found["calls"] == 20 * beside and "16-bit" in found["reason"]


@pytest.mark.parametrize("own", [True, False])
def test_hooks_see_what_they_see_in_stock_and_no_self_test(own):
    seen = []

    def scenario(change):
        optimizer, calls = change(Adam(weights((6, 4), 5), 0.1)), []
        seen.append(calls)

        def record(stepping, args, kwargs):
            calls.append((stepping is optimizer, len(args), kwargs, stepping.state_dict()["param_groups"]))

        def transpose_in_memory(stepping, *_):
            weight = members(stepping)[0]
            weight.grad = weight.grad.t().contiguous().t()

        before = optimizer.register_step_pre_hook if own else register_optimizer_step_pre_hook
        after = optimizer.register_step_post_hook if own else register_optimizer_step_post_hook
        with before(record), before(transpose_in_memory), after(record):
            return descend(optimizer)

    assert as_in_stock(scenario)["calls"] == 3
    assert seen[0] == seen[1] and len(seen[0]) == 6


def test_a_closure_from_a_hook_may_change_layouts():
    def scenario(change):
        optimizer = change(SGD(weights((6, 4), 5), 0.1, momentum=0.9))

        def closure():
            members(optimizer)[0].grad = torch.randn(4, 6, device=DEVICE).t()

        optimizer.register_step_pre_hook(lambda _, args, kwargs: (args, {"closure": closure}))
        return descend(optimizer)

    assert as_in_stock(scenario)["calls"] == 3


def test_step_keeps_its_signature_and_a_users_wrapper_its_keywords():
    optimizer = Adam(weights(4))
    signature, inner = inspect.signature(optimizer.step), optimizer.step
    assert inspect.signature(only(optimizer, optimizer=True).step) == signature
    with pytest.raises(TypeError, match="unexpected keyword"):
        optimizer.step(epoch=1)
    hyperacc.undo()
    optimizer.step = lambda *, epoch=0: (inner(), epoch)[1]
    assert descend(only(optimizer, optimizer=True)).step(epoch=2) == 2
    assert feature("optimizer")["calls"] == 4


def twice(change):
    (weight,) = weights(40)
    return change(AdamW([weight, weight], 0.1))


def overlapping(change):
    flat = torch.randn(60, device=DEVICE)
    return change(AdamW([nn.Parameter(flat[:40]), nn.Parameter(flat[20:])], 0.1, weight_decay=1))


def one_count_for_all(change):
    optimizer = descend(Adam(weights(40, 9), 0.1), 1)
    first, second = optimizer.state.values()
    second["step"] = first["step"]
    return change(optimizer)


@pytest.mark.parametrize("build", [twice, overlapping, one_count_for_all])
def test_tensors_that_share_memory_take_the_usual_step(build):
    if DEVICE != "cpu" and build is not one_count_for_all:
        pytest.skip("there the usual step races with itself")
    assert "share memory" in as_in_stock(lambda change: descend(build(change)), 0)["reason"]


def test_neighbours_in_one_buffer_and_a_parameter_of_two_optimizers_are_fused():
    def scenario(change):
        parts = [nn.Parameter(part) for part in torch.randn(60, device=DEVICE).split(20)]
        descend(change(SGD(parts[:1], 0.1)))
        return descend(change(Adam(parts, 0.1)))

    assert as_in_stock(scenario)["calls"] == 6


def test_settings_that_change_between_steps():
    def scenario(change):
        optimizer = change(SGD(weights(40), 0.1))
        for changes in ({}, {"momentum": 0.9}, {"lr": torch.tensor(0.5)}, {"lr": 0.1, "foreach": False}):
            optimizer.param_groups[0].update(changes)
            descend(optimizer, 2)
        optimizer.add_param_group({"params": weights(9), "maximize": True})
        return descend(optimizer, 2)

    assert as_in_stock(scenario)["calls"] == 6


def test_a_grad_scaler_unscales_and_skips():
    def scenario(change):
        optimizer, scaler = change(AdamW(weights(40), 0.1)), torch.amp.GradScaler(DEVICE)
        for factor in (1, float("inf"), 2):
            optimizer.zero_grad()
            scaler.scale(members(optimizer)[0].square().sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return optimizer

    assert as_in_stock(scenario)["calls"] == 2


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_a_copy_is_stock_and_steps_by_itself(duplicate):
    assert as_in_stock(lambda change: descend(duplicate(descend(change(Adam(weights(40)))))))["calls"] == 3


def test_a_mode_sees_the_usual_operators():
    seen = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen[-1].append(function)
            return function(*args, **kwargs or {})

    def scenario(change):
        optimizer = change(Adam(weights(40)))
        seen.append([])
        with Watching():
            return descend(optimizer)

    as_in_stock(scenario, 0)
    assert seen[0] == seen[1]


def test_a_compiled_step_updates_once(fresh_compiler):
    def scenario(change):
        optimizer = descend(change(Adam(weights(40), 0.1)), 1)
        step = torch.compile(optimizer.step, backend="eager")
        step(), step()
        return optimizer

    assert as_in_stock(scenario)["calls"] == 1


def test_many_optimizers_share_one_self_test_and_undo_leaves_nothing(monkeypatch):
    self_tests, compare = [], fused._compare_steps
    monkeypatch.setattr(fused, "_compare_steps", lambda *args: self_tests.append(1) or compare(*args))
    classes = (Adam, AdamW, SGD)
    before = [dict(vars(sys.modules[cls.__module__])) for cls in classes]
    for weight in weights(*[4] * 20):
        descend(only(Adam([weight]), optimizer=True), 1)
    assert (len(self_tests), feature("optimizer")["calls"]) == (1, 20)
    hyperacc.undo()
    assert [dict(vars(sys.modules[cls.__module__])) for cls in classes] == before


@pytest.mark.parametrize("first", ["hyperacc", "compiler"])
def test_it_serves_a_process_in_which_the_compiler_has_patched_the_optimizers(first):
    done = python(f"""
        import torch, hyperacc

        def use_compiler():
            torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))

        if {first == "compiler"}:
            use_compiler()
        weight = torch.nn.Parameter(torch.ones(4))
        kinds = torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD
        optimizers = [hyperacc.optimize(kind([weight], 0.1)) for kind in kinds]
        use_compiler()
        weight.sum().backward()
        for optimizer in optimizers:
            optimizer.step()
        print(hyperacc.report().features["optimizer"].calls)
    """)
    assert done.stdout == "3\n"
