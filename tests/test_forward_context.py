"""A recomputation gets its forward pass's context back. The back-off and the walker are here too."""

import contextlib
import threading
import types
from collections import UserDict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from hyperacc import forward_context
from hyperacc.forward_context import context, decided, needs_original_ops, outermost_call
from hyperacc.runtime import nested
from hyperacc.runtime.backoff import BackOff
from hyperacc.runtime.edits import Edits
from tests.helpers import only


@pytest.fixture
def restoring():
    forward_context.restore_in_recomputations(edits := Edits())
    yield
    edits.undo()


def on_another_thread(function):
    thread = threading.Thread(target=function)
    thread.start(), thread.join()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("watched", ["never", "forward", "backward", "inside"])
def test_a_recomputation_sees_what_its_forward_pass_did(reentrant, watched, restoring):
    seen, numbers = {}, iter(range(100))

    def mode(when):
        return FlopCounterMode(display=False) if when == watched else contextlib.nullcontext()

    def region(x, name):
        with mode("inside"):
            facts = needs_original_ops(), context.entered, decided("blocks", lambda: next(numbers))
        seen.setdefault(name, []).append(facts)
        return x.sin()

    def backward():
        with mode("backward"):
            (first + second).backward()

    x = torch.ones((), requires_grad=True)
    with mode("forward"), outermost_call("model"):
        first = checkpoint(region, x, "first", use_reentrant=reentrant)
    second = checkpoint(region, x, "second", use_reentrant=reentrant)
    on_another_thread(backward)
    assert seen["first"] == [(watched in ("forward", "inside"), {"model"}, 0)] * 2
    assert seen["second"] == [(watched == "inside", set(), 1)] * 2
    assert not context.entered and not context.is_recomputing


class OwnCheckpoint(torch.autograd.Function):
    """As libraries write it for themselves."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.x, ctx.state = layer, x.detach().requires_grad_(), torch.get_rng_state()
        return layer(x)

    @staticmethod
    def backward(ctx, grad):
        torch.set_rng_state(ctx.state)
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.layer(ctx.x), ctx.x, grad)


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout()

    def forward(self, x):
        return OwnCheckpoint.apply(self.dropout, x)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, BaseTorchFunctionMode])
def test_another_librarys_checkpoint_draws_its_forward_passs_masks(mode):
    model, x = only(Dropping(), dropout=True), torch.ones(256, requires_grad=True)
    with mode():
        y = model(x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def attempts(pays, occasions=700):
    back_off, found = BackOff(), []
    for occasion in range(occasions):
        if back_off.is_due():
            found.append(occasion)
            back_off.record(pays(occasion))
    return found


def test_attempts_that_do_not_pay_grow_rarer_until_one_does():
    assert attempts(lambda _: False) == [0, 1, 5, 21, 85, 341, 597]
    assert attempts(lambda occasion: 10 < occasion < 24, 31) == [0, 1, 5, 21, 22, 23, 24, 25, 29]
    torch.use_deterministic_algorithms(True)
    assert attempts(lambda _: False, 9) == [*range(9)]


CONTAINERS = [list, tuple, lambda parts: dict(enumerate(parts)), lambda parts: UserDict(enumerate(parts))]


def as_object(parts):
    return types.SimpleNamespace(**{f"part{i}": part for i, part in enumerate(parts)})


@given(st.lists(st.tuples(st.sampled_from([*CONTAINERS, as_object]), st.booleans()), max_size=nested.DEPTH))
def test_the_walker_finds_every_tensor_in_order(layers):
    value = torch.zeros(1)
    expected, in_containers = [value], [value]
    for wrap, comes_first in layers:
        new = torch.zeros(1)
        value = wrap([new, "text", None, value] if comes_first else [value, 3, new])
        for found in (expected, in_containers):
            found.insert(0 if comes_first else len(found), new)
        in_containers = [] if wrap is as_object else in_containers
    assert [*map(id, nested.tensors(value, enters_objects=True))] == [*map(id, expected)]
    assert [*map(id, nested.tensors(value))] == [*map(id, in_containers)]
