"""Finding out what a module computes leaves its state alone."""

import pytest
import torch

from tests.helpers import feature, only
from tests.invisible.models import Mlp, Norm

TOTAL, LOG, CALLS = torch.zeros(()), [], 0


def in_a_global(_):
    global CALLS
    CALLS += 1


def assigned(module):
    module.count = module.count + 1


#: Each changes something at every call.
UPDATES = {
    "a tensor, in place": lambda module: module.count.add_(1),
    "a tensor's data": lambda module: module.count.data[...].add_(1),
    "a tensor, assigned": assigned,
    "a global tensor": lambda _: TOTAL.add_(1),
    "a global list": lambda _: LOG.append(1),
    "a global number": in_a_global,
    "a nested list": lambda module: module.history["calls"].append(1),
}


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
@pytest.mark.parametrize(
    ("name", "base", "is_buffer"),
    [("gated_mlp", Mlp, True), ("gated_mlp", Mlp, False), ("rmsnorm", Norm, False)],
)
def test_a_module_that_counts_its_calls(name, base, is_buffer, update):
    class Counting(base):
        def forward(self, x):
            update(self)
            return super().forward(x)

    def calls():
        return module.count + TOTAL + len(LOG) + CALLS + len(module.history["calls"])

    module = Counting()
    module.history = {"calls": []}
    if is_buffer:
        module.register_buffer("count", torch.zeros(()))
    else:
        module.count = torch.zeros(())
    before = calls()
    only(module, **{name: True}, strict=False)
    assert calls() == before
    for _ in range(3):
        module(torch.randn(8, 16)).sum().backward()
    assert (calls(), feature(name)["calls"]) == (before + 3, 0)
