"""The stock side of a comparison runs none of hyperacc's code, whatever that code does."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hyperacc.compat.torch import dispatcher
from hyperacc.guard import probe
from hyperacc.runtime.edits import Edits
from tests.helpers import as_stock, assert_matches, feature, process_state, with_twin


@pytest.fixture
def edits():
    edits = Edits()
    yield edits
    edits.undo()


def doubled(original, *args, **kwargs):
    """Wrong, and it does not ask whether a probe is running."""
    return 2 * original(*args, **kwargs)


@pytest.mark.parametrize(
    "plant",
    [
        lambda edits: edits.on_undo(dispatcher.override_below_autograd("addmm", doubled)),
        lambda edits: edits.on_undo(dispatcher.override_composite("linear", doubled)),
        lambda edits: edits.wrap(F, "linear", doubled),
        lambda edits: [edits.wrap(nn.Linear, name, doubled) for name in ("forward", "forward", "__call__")],
    ],
    ids=["kernel", "composite", "function", "methods"],
)
def test_a_wrong_replacement_that_ignores_probes_is_caught(plant, edits):
    layer, x = nn.Linear(4, 3), torch.randn(2, 4)
    expected = layer(x)
    plant(edits)
    assert torch.equal(as_stock(layer, x), expected)
    with pytest.raises(AssertionError, match="not close"):
        assert_matches(layer, layer, lambda model: model(x))
    edits.undo()
    assert torch.equal(layer(x), expected)


def test_the_oracle_takes_no_route_even_if_the_probes_switch_is_broken(monkeypatch):
    model, stock = with_twin(nn.Linear(16, 16), matmul=True)
    x, before = torch.ones(4, 16), process_state()
    model(x)
    monkeypatch.setattr(probe, "running", contextlib.nullcontext)
    as_stock(stock, x)
    assert feature("matmul")["calls"] == 1 and process_state() == before
    model(x)
    assert feature("matmul")["calls"] == 2
