"""A replacement holds only while the module is what it was proved to be."""

import collections
import functools
import sys
import threading
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize, prune

from hyperacc.ops.transformer.rmsnorm import cpu
from tests.helpers import close, feature, only, ran, tiny_llama
from tests.invisible.models import Mlp, Norm, Swish, same_as_stock

FACTOR = 1.0


class Configured(Norm):
    """Reads a shared object, a list, a tensor and a global."""

    def __init__(self):
        super().__init__()
        self.config, self.scales = type("Config", (), {"scale": 1.0})(), [1.0]
        self.gain = torch.ones(())

    def forward(self, x):
        return super().forward(x) * (self.config.scale * self.scales[0] * self.gain * FACTOR)


class Doubled(Norm):
    def forward(self, x):
        return 2 * super().forward(x)


class Square(nn.Module):
    def forward(self, weight):
        return weight * weight


def put(path, value):
    def change(module, monkeypatch):
        *owners, name = path.split(".")
        for owner in owners:
            module = getattr(module, owner)
        setattr(module, name, value)

    return change


def silu():
    return Mlp(nn.SiLU())


CHANGES = {
    "eps": (Norm, put("eps", 0.5)),
    "a factor": (Norm, put("share", 0.0)),
    "its class": (Norm, put("__class__", Doubled)),
    "its forward": (Norm, put("forward", torch.tanh)),
    "its class's forward": (Norm, lambda _, patch: patch.setattr(Norm, "forward", lambda _, x: x.sin())),
    "its weight": (Norm, put("weight", nn.Parameter(torch.tensor(2.0)))),
    "pruning": (Norm, lambda m, _: prune.l1_unstructured(m, "weight", 0.5)),
    "a parametrization": (Norm, lambda m, _: parametrize.register_parametrization(m, "weight", Square())),
    "a config": (Configured, put("config.scale", 2.0)),
    "a list's item": (Configured, lambda m, _: m.scales.insert(0, 2.0)),
    "a tensor's value": (Configured, lambda m, _: m.gain.data.fill_(3)),
    "a global": (Configured, lambda _, patch: patch.setattr(sys.modules[__name__], "FACTOR", 2.0)),
    "the dropout rate": (Mlp, put("p", 0.5)),
    "the activation function": (Mlp, put("act", F.softplus)),
    "the activation module": (silu, put("act", nn.Tanh())),
    "a child's attribute": (lambda: Mlp(Swish()), put("act.beta", 5.0)),
    "a child's class attribute": (lambda: Mlp(Swish()), lambda _, patch: patch.setattr(Swish, "beta", 5.0)),
    "a child's hook": (silu, lambda m, _: m.act.register_forward_hook(lambda _, __, y: y + 1)),
    "a child's backward hook": (
        silu,
        lambda m, _: m.act.register_full_backward_hook(lambda _, g, __: (g[0] * 0,)),
    ),
    "a projection's hook": (silu, lambda m, _: m.up.register_forward_hook(lambda _, __, y: y + 1)),
    "a projection": (silu, lambda m, _: setattr(m, "up", nn.Sequential(m.up, nn.Tanh()))),
    "the GELU's form": (lambda: nn.GELU("tanh"), put("approximate", "none")),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_later_change_takes_effect_at_the_next_call(name):
    build, change = CHANGES[name]

    def case(optimize):
        module, x = optimize(build()), (3 * torch.randn(8, 16)).requires_grad_()
        module(x).sum().backward()
        with pytest.MonkeyPatch.context() as patch:
            change(module, patch)
            y = module(x)
        return y, torch.autograd.grad(y.square().sum(), x)

    same_as_stock(case, 1e-5)
    assert any(feature(name)["calls"] for name in ("rmsnorm", "gated_mlp", "fast_gelu"))


class Reading(Norm):
    def __init__(self, state, read):
        super().__init__()
        self.state, self.read = state, read

    def forward(self, x):
        return super().forward(x) * self.read(self.state)


class Table:
    def __init__(self):
        self.rows = [1.0]

    def __getitem__(self, index):
        return self.rows[index]

    def __setitem__(self, index, value):
        self.rows[index] = value


class Slotted:
    __slots__ = ("scale",)


def holder(cls):
    state = cls()
    state.scale = 1.0
    return state


def last(state):
    return state[-1]


def set_last(state):
    (state.data if isinstance(state, torch.Tensor) else state)[-1] = 2.0


def scale(state):
    return state.scale


def set_scale(state):
    state.scale = 2.0


def scaled_by(state):
    return functools.wraps(abs)(lambda value: abs(value) * state[-1])


def decorated():
    function = scaled_by(state := [1.0])
    return state, lambda _: function(1.0), set_last


def as_default():
    return (state := [1.0]), lambda _, given=state: given[-1], set_last


def bound():
    get = (state := {-1: 1.0}).get
    return None, lambda _: get(-1), lambda _: set_last(state)


def imported(_):
    import hyperacc_test_settings

    return hyperacc_test_settings.scale


#: The state, how the module reads it, and a change of it. Then whether it can be followed.
STATES = {
    "a long list": (lambda: ([1.0] * 100, last, set_last), False),
    "a large dict": (lambda: (dict.fromkeys(range(98, -2, -1), 1.0), last, set_last), False),
    "many short lists": (
        lambda: (
            [[[1.0] * 30 for _ in range(30)] for _ in range(30)],
            lambda s: s[-1][-1][-1],
            lambda s: set_last(s[-1][-1]),
        ),
        False,
    ),
    "a large tensor": (lambda: (torch.ones(100), last, set_last), False),
    "a large array": (lambda: (np.ones(100), last, set_last), False),
    "a deque": (lambda: (collections.deque([1.0]), last, set_last), False),
    "a slot": (lambda: (holder(Slotted), scale, set_scale), False),
    "a thread's own state": (lambda: (holder(threading.local), scale, set_scale), False),
    "a list that grows": (lambda: ([1.0], last, lambda s: s.extend([1.0] * 99 + [2.0])), True),
    "a small array": (lambda: (np.ones(3), last, set_last), True),
    "a namespace": (lambda: (holder(types.SimpleNamespace), scale, set_scale), True),
    "an object with an operator": (lambda: (Table(), last, set_last), True),
    "a function's attribute": (lambda: (holder(lambda: lambda: None), scale, set_scale), True),
    "a decorator's closure": (decorated, True),
    "a default argument": (as_default, True),
    "a bound method of a dict": (bound, True),
    "an import": (lambda: (None, imported, lambda _: set_scale(sys.modules["hyperacc_test_settings"])), True),
}


@pytest.mark.parametrize("name", STATES)
def test_state_is_followed_or_there_is_no_replacement(name, monkeypatch):
    build, is_followed = STATES[name]
    monkeypatch.setitem(sys.modules, "hyperacc_test_settings", holder(lambda: types.ModuleType("settings")))
    state, read, change = build()
    module, x = only(Reading(state, read), rmsnorm=True, strict=False), torch.randn(8, 16)
    before = module(x)
    change(state)
    close(module(x), 2 * before)
    assert feature("rmsnorm")["calls"] == is_followed


def test_a_learned_factor_that_is_still_one_gets_its_gradient():
    factor = torch.ones((), requires_grad=True)
    module = only(Reading([factor], last), rmsnorm=True, strict=False)
    y = module(torch.randn(8, 16))
    close(*torch.autograd.grad(y.sum(), factor), y.sum().detach())


def test_a_rotary_function_that_reads_a_large_table_runs_as_it_is(monkeypatch):
    model, table = tiny_llama(), [1.0] * 100
    home = sys.modules[type(model).__module__]
    rotate = home.rotate_half
    monkeypatch.setattr(home, "rotate_half", lambda x: rotate(x) * table[-1])
    only(model, rope=True, strict=False)(torch.arange(24).view(2, 12))
    assert feature("rope")["calls"] == 0 and "more than can be followed" in feature("rope")["reason"]


def test_the_replacement_returns_with_its_premises():
    norm, x = only(Norm(), rmsnorm=True), torch.randn(8, 16)
    for norm.share in (1.0, 0.5, 1.0):
        norm(x)
    assert feature("rmsnorm")["calls"] == 2


def test_a_schedule_is_followed_at_every_step():
    def case(optimize):
        norm, x = optimize(Norm()), torch.randn(8, 16)
        return [(setattr(norm, "eps", step / 7), norm(x))[1] for step in range(1, 20)]

    same_as_stock(case)


def test_a_hook_for_all_modules_sees_every_call():
    def case(optimize):
        model, seen = optimize(silu()), []
        model(torch.randn(8, 16))
        with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(type(m))):
            model(torch.randn(8, 16))
        return seen

    same_as_stock(case)
    assert ran("gated_mlp")


def test_a_helper_of_the_rotary_function_that_is_replaced_later():
    def case(optimize):
        model, tokens = optimize(tiny_llama(initializer_range=0.5)), torch.arange(24).view(2, 12)
        model(tokens)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys.modules[type(model).__module__], "rotate_half", lambda x: x.flip(-1))
            return model(tokens).logits

    same_as_stock(case)
    assert ran("rope")


def test_a_dry_run_on_zeros_proves_nothing(monkeypatch):
    forward = cpu.forward
    monkeypatch.setattr(cpu, "forward", lambda outputs, *rest: (forward(outputs, *rest), outputs[0].mul_(2)))
    only(Norm(), rmsnorm=True, strict=False)(torch.zeros(8, 16))
    assert (feature("rmsnorm")["status"], feature("rmsnorm")["calls"]) == ("reverted", 0)
