"""The routes' timed trials are spread over a job's first steps, in the same way in every run."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hyperacc
from hyperacc import outcomes
from hyperacc.guard import timing
from tests.helpers import feature, only

WINDOWS = [(1, 1), (3, 1), (3, 2), (5, 1), (1, 2), (2, 1)]


@pytest.fixture
def timed(monkeypatch):
    """Grows by one for each timing."""
    found = []
    monkeypatch.setattr(timing, "time_share", lambda *_: found.append(1) or 0.5)
    return found


def train(steps, call=lambda layer, x: layer(x)):
    """Each layer needs trials of its own. Yields each step's gradients, and the calls that ours served."""
    hyperacc.undo(), outcomes.begin(), torch.manual_seed(0)
    layers = only(nn.ModuleList(nn.Conv2d(32, 32, *window) for window in WINDOWS), conv="auto")
    optimizer, x = torch.optim.SGD(layers.parameters(), 0.1), torch.randn(4, 32, 16, 16)
    for _ in range(steps):
        before = feature("conv")["calls"]
        optimizer.zero_grad()
        sum(call(layer, x).square().mean() for layer in layers).backward()
        optimizer.step()
        yield [p.grad for p in layers.parameters()], feature("conv")["calls"] - before


def test_a_step_runs_few_trials_and_every_layer_is_served_in_the_end(timed):
    trials, served = zip(*((len(timed), calls) for _, calls in train(7)), strict=True)
    assert all(later - earlier <= 4 for earlier, later in zip((0, *trials), trials, strict=False))
    assert 0 < served[0] < served[-1] == trials[-1] == 2 * len(WINDOWS)


def test_a_run_with_remembered_verdicts_repeats_the_first_bit_for_bit(timed):
    first, trials, second = list(train(4)), len(timed), list(train(4))
    assert len(timed) == trials
    for (grads, calls), (again, calls_again) in zip(first, second, strict=True):
        assert calls == calls_again and all(map(torch.equal, grads, again))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_sees_the_numbers_of_its_forward_pass(reentrant, timed):
    results = {}

    def call(layer, x):
        def block(x):
            results.setdefault(layer, []).append((y := layer(x)).detach())
            return y.sin()

        return checkpoint(block, x.requires_grad_(), use_reentrant=reentrant)

    ((_, calls),) = train(1, call)
    assert calls > 2 * len(WINDOWS) and all(torch.equal(*runs) for runs in results.values())
