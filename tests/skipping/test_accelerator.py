"""An accelerator's decisions, on CPU tensors: verdicts arrive a batch late, and attention is torch's."""

import pytest
import torch

import hyperacc
from hyperacc.hardware import devices
from hyperacc.passes.model.skipping import attention
from hyperacc.passes.model.skipping.batch import thread
from hyperacc.passes.model.skipping.readback import Readback
from tests.helpers import feature
from tests.skipping.jobs import Encoder, batch_of, classify, follows, model_of, one_step, own_loss, skipped
from tests.skipping.test_padding import a_penalty_on_hidden_states

FEATURES = ("padding", "shared_prefix", "ignored_labels")
OPTIONS = {"attention": False}


class Remote(devices.Cpu):
    is_host = False
    #: How long a batch takes, by whether it has skipped rows.
    costs = (2.0, 1.0)

    def start_timer(self):
        return lambda: lambda seconds=self.costs[bool(thread.context.batch.masked)]: seconds


@pytest.fixture(autouse=True)
def synchronisations(monkeypatch):
    """A growing list, with an entry for each copy to the host."""
    monkeypatch.setitem(devices.ADAPTERS, "cpu", Remote)
    copies, read = [], Readback.read

    def noted(self, tensors=()):
        if tensors or self.has_pending:
            copies.append(len(tensors))
        return read(self, tensors)

    monkeypatch.setattr(Readback, "read", noted)
    return copies


def test_all_three_act_with_one_synchronisation_a_batch(synchronisations):
    follows(model_of("llama"), own_loss(shared=10), steps=5, **OPTIONS)
    assert len(synchronisations) == 5
    assert all(skipped(name) > 0 for name in FEATURES)


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_mask_that_the_model_makes_itself(batch_first, synchronisations):
    follows(Encoder(batch_first), classify(), steps=4, **OPTIONS, shared_prefix=False)
    assert len(synchronisations) == 4
    assert skipped("padding") > 0


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(("kind", "head"), [("llama", "CausalLM"), ("bert", "MaskedLM")])
def test_attention_runs_in_groups_of_like_length(kind, head, side, monkeypatch):
    calls, in_groups = [], attention.in_groups
    monkeypatch.setattr(attention, "in_groups", lambda *args: calls.append(1) or in_groups(*args))
    follows(model_of(kind, head).eval(), own_loss(side=side, rows=8), steps=5, **OPTIONS)
    assert len(calls) >= 4


def test_a_gradient_at_a_skipped_row_is_reported_with_its_own_step():
    pair = follows(model_of("llama"), own_loss(), steps=2, **OPTIONS)
    one_step(pair.model, a_penalty_on_hidden_states, 2)
    torch.optim.SGD(pair.model.parameters(), 0).step()
    with pytest.raises(hyperacc.StrictError, match="padding: taken back: in step 3"):
        pair.model(**batch_of(3))


def test_rows_that_differ_are_never_shared():
    follows(model_of("bert", "MaskedLM").eval(), own_loss(shared=10), steps=6, **OPTIONS)
    assert skipped("shared_prefix") == 0


@pytest.mark.parametrize(("costs", "pays"), [((2.0, 1.0), True), ((1.0, 2.0), False)])
def test_auto_keeps_skipping_only_where_it_measures_faster(costs, pays, monkeypatch):
    monkeypatch.setattr(Remote, "costs", costs)
    pair = follows(model_of("llama", num_hidden_layers=1), own_loss(), steps=22, **OPTIONS)
    before = skipped("padding")
    pair.follow(own_loss(), steps=2)
    assert (skipped("padding") > before) == pays
    assert ("measured slower" in feature("padding")["reason"]) != pays
    hyperacc.undo()
    monkeypatch.setattr(Remote, "costs", costs[::-1])
    follows(model_of("llama", num_hidden_layers=1), own_loss(), steps=24, **OPTIONS)
    assert ("measured slower" in feature("padding")["reason"]) != pays, "a later run keeps the verdict"
