"""A recomputed block's second run sees what its first one did, and changes nothing."""

import contextlib
import contextvars

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from hyperacc.passes.model.recompute import replay
from tests.helpers import as_stock, assert_same, feature, needs, only, with_twin
from tests.skipping.jobs import Pair, model_of, one_step, own_loss

pytestmark = [pytest.mark.usefixtures("fresh_compiler"), needs("torch", "2.10")]
#: So wide that no matrix counts as small.
WIDTH = 160
#: Auto, on a device that is full.
FULL = {"recompute": "auto", "memory_budget_mb": 0.01, "strict": False}
strength, auxiliary = contextvars.ContextVar("strength", default=1.0), []


class Schedule:
    def __init__(self):
        self.step = 0


class Block(nn.Module):
    def __init__(self, habit=lambda block, hidden: hidden):
        super().__init__()
        self.habit, self.up, self.down = habit, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.average = nn.Parameter(torch.zeros(128, WIDTH), requires_grad=False)
        self.schedule = Schedule()

    def forward(self, x):
        return self.down(F.silu(self.habit(self, self.up(x * 0.5).sin()))).tanh() * 2


def stack(*habit):
    return nn.Sequential(*(Block(*habit) for _ in range(3)))


def loss_of(model, step):
    return model(torch.randn(128, WIDTH)).square().mean()


def follows(model, loss=loss_of, steps=2, tolerance=0, **options):
    """Bit for bit by default. Returns the number of recomputed calls."""
    model, stock = with_twin(model, **options or FULL)
    for step in range(steps):
        assert_same(one_step(model, loss, step), as_stock(one_step, stock, loss, step), tolerance)
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert "own checkpoint" not in feature("recompute")["reason"]
    return feature("recompute")["calls"]


def keeps_an_average(block, hidden):
    result = hidden - block.average.clone()
    block.average.data.lerp_(hidden.detach().float(), 0.5)
    return result


def counts_its_calls(block, hidden):
    block.schedule.step += 1
    return hidden * block.schedule.step


def collects_a_loss(block, hidden):
    auxiliary.append(hidden.exp().mean())
    return hidden


def leaves_autocast(block, hidden):
    with torch.autocast("cpu", enabled=False):
        return hidden.float().exp()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


@pytest.mark.parametrize("habit", [keeps_an_average, counts_its_calls, collects_a_loss, leaves_autocast])
def test_a_blocks_effects_happen_once(habit):
    def loss(model, step):
        auxiliary.clear()
        with torch.autocast("cpu"):
            return loss_of(model, step) + sum(auxiliary)

    assert follows(stack(habit), loss) > 0
    assert len(auxiliary) == (3 if habit is collects_a_loss else 0)
    assert torch.autocast_increment_nesting() == 1 and torch.autocast_decrement_nesting() == 0


@torch.compiler.allow_in_graph
def logged(hidden):
    auxiliary.append(None)
    return hidden * 2


@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        (lambda _, hidden: torch.func.grad(lambda h: h.sin().sum())(hidden), "its graph cannot run twice"),
        (lambda _, hidden: logged(hidden), "the effects of logged are not known"),
        (lambda _, hidden: hidden * (1 + 0 * np.random.rand()), "generator that is not torch's own"),
    ],
)
def test_a_graph_that_is_not_known_to_repeat_is_left_alone(habit, reason, capfd):
    assert follows(stack(habit), recompute=True) == 0
    assert reason in feature("recompute")["reason"] and "Traceback" not in capfd.readouterr().err


@contextlib.contextmanager
def weaker():
    token = strength.set(0.25)
    yield
    strength.reset(token)


def attends(block, hidden):
    heads = hidden.view(2, 4, 16, WIDTH)
    return F.dropout(F.scaled_dot_product_attention(heads, heads, heads).view_as(hidden)) * strength.get()


@pytest.mark.parametrize(
    "around", [weaker, lambda: sdpa_kernel(SDPBackend.MATH), lambda: torch.autocast("cpu")]
)
def test_what_is_set_around_the_forward_pass_alone_holds_in_the_second_run(around):
    def loss(model, step):
        with around() if step else contextlib.nullcontext():
            return loss_of(model, step)

    calls = follows(stack(attends), loss, steps=3)
    assert calls > 0 or around is weaker  # not every torch can trace a context variable


def in_place(weight):
    with torch.no_grad():
        weight.mul_(0.5)


def rebound(weight):
    weight.data = weight.data * 0.5


@pytest.mark.parametrize("change", [in_place, rebound, lambda weight: weight.data.mul_(0.5)])
def test_the_second_run_has_the_forward_passs_weights(change):
    def loss(model, step):
        with torch.autocast("cpu"):  # stock then keeps copies, and does not mind a write
            result = loss_of(model, step)
        for weight in model.parameters():
            change(weight)
        return result

    assert follows(stack(), loss, recompute=True) == 6


def test_weights_that_are_lent_for_one_call():
    def loss(model, step):
        weights = {name: weight * 0.5 for name, weight in model.named_parameters()}
        return torch.func.functional_call(model, weights, torch.randn(128, WIDTH)).square().mean()

    assert follows(stack(), loss, recompute=True) == 6


def test_a_write_to_a_weight_that_could_not_be_protected_is_named(monkeypatch):
    monkeypatch.setattr(replay, "put_off_copy", lambda _: None)
    model = only(stack(), recompute=True)
    loss = loss_of(model, 0)
    in_place(model[0].up.weight)
    with pytest.raises(RuntimeError, match=r"weight of shape \[160, 160\] was modified in place"):
        loss.backward()


@pytest.mark.parametrize("rows", [4, 128])
def test_a_caller_that_starts_to_write_into_the_input(rows):
    def loss(model, step):
        x = torch.randn(WIDTH, rows).t() * 2
        for block in model:
            x = x.add_(block(x)) if step == 2 else x + block(x)
        return x.square().mean()

    assert follows(stack(), loss, steps=3, recompute=True) == 9


@pytest.mark.parametrize("habit", [lambda _, hidden: F.dropout(hidden), lambda _, hidden: Cube.apply(hidden)])
def test_a_gradient_penalty(habit):
    def loss(model, step):
        score = model(x := torch.randn(128, WIDTH, requires_grad=True)).sum()
        return score + torch.autograd.grad(score, x, create_graph=True)[0].square().sum()

    assert follows(stack(habit), loss, tolerance=1e-5, recompute=True) == 6


def test_torchs_checkpoint_around_a_layer_writes_its_cache_once():
    model = model_of("llama")
    for layer in model.model.layers:
        layer.mlp.act_fn.forward = torch.compiler.disable(F.silu)
    Pair(model, recompute=True).follow(own_loss())
    assert "gets torch's own checkpoint" in feature("recompute")["reason"]
    output = model(tokens := torch.arange(3, 19).view(2, 8), labels=tokens)
    output.loss.backward()
    assert next(value for value in output.values() if hasattr(value, "layers")).get_seq_length() == 8
