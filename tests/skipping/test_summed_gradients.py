"""A merged row has the sum of its copies' gradients. Whoever looks gets each copy's, in that same step."""

import gc
import weakref

import pytest
import torch
from torch import nn

from hyperacc.passes.model.deferred.replay import Replay
from hyperacc.runtime import nested
from tests.helpers import as_stock, assert_same, feature
from tests.skipping.jobs import Pair, groups_of, model_of, needs_packing, skipped, with_lora

pytestmark = [*needs_packing, pytest.mark.usefixtures("fresh_compiler")]
ROWS = torch.arange(6.0)[:, None, None]


def retained(loss, x, model):
    x.retain_grad()
    loss.backward()
    return x.grad


def hooked(loss, x, model):
    seen = []
    x.register_hook(lambda grad: seen.append(grad.norm(dim=-1)))
    loss.backward()
    return seen


def hooked_during_backward(loss, x, model):
    seen = []
    loss.register_hook(lambda _: x.register_hook(lambda grad: seen.append(grad * 1)) and None)
    loss.backward()
    return seen


def hooked_at_its_node(loss, x, model):
    seen = []
    x.grad_fn.register_prehook(lambda grads: seen.append(grads[0].tolist()))
    loss.backward()
    return torch.tensor(seen)


def clipped_for_each_example(loss, x, model):
    x.register_hook(lambda grad: grad / grad.flatten(1).norm(dim=1)[:, None, None])
    loss.backward()


def scaled_in_place(loss, x, model):
    x.register_hook(lambda grad: grad.mul_(ROWS))
    loss.backward()


def read_after_the_weights_have_changed(loss, x, model):
    seen = []
    x.register_hook(seen.append)
    loss.backward()
    for weight in model.parameters():
        weight.data.mul_(0.5)
    return seen[0] + 0


def asked_for(loss, x, model):
    (grad,) = torch.autograd.grad(loss, x, retain_graph=True)
    (2 * loss).backward()
    return grad[1], grad.sum(0)


def penalised(loss, x, model):
    (grad,) = torch.autograd.grad(loss, x, create_graph=True)
    (loss + grad.square().sum()).backward()


def used_twice(loss, x, model):
    x.retain_grad()
    (loss + (x[:, :9] * ROWS).square().mean()).backward()
    return x.grad


OBSERVERS = [
    *(retained, hooked, hooked_during_backward, hooked_at_its_node, clipped_for_each_example),
    *(scaled_in_place, read_after_the_weights_have_changed, asked_for, penalised, used_twice),
]


def observed(model, observer, layer, **settings):
    model.zero_grad()
    modules, states = (
        [m for m in model.modules() if type(m).__name__ in ("Embedding", "LlamaDecoderLayer")],
        [],
    )
    with modules[layer].register_forward_hook(lambda _, __, x: states.append(x)):
        output = model(**groups_of(0, **settings))
    seen = observer(output.loss, states[0], model)
    return output.loss.detach(), [p.grad for p in model.parameters()], nested.tensors(seen)


def compare(pair, *args, **settings):
    pair.stock.load_state_dict(pair.model.state_dict())
    calls = feature("shared_prefix")["calls"]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # it has a second derivative
        expected = as_stock(lambda: observed(pair.stock, *args, **settings))
        assert_same(observed(pair.model, *args, **settings), expected, 2e-4)
    assert feature("shared_prefix")["calls"] == calls + 1


@pytest.fixture
def always_due():
    """Otherwise a job that has read gradients would not be merged again for a while."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("is_padded", [False, True])
def test_every_observer_of_the_embedding_and_of_a_blocks_result(is_padded, always_due):
    pair = Pair(model_of("llama", num_hidden_layers=3), shared_prefix=True)
    for observer in OBSERVERS:
        for layer in range(3):
            compare(pair, observer, layer, is_padded=is_padded)


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_a_checkpoint(reentrant, always_due):
    model = model_of("llama", num_hidden_layers=3)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    pair = Pair(model, shared_prefix=True)
    for observer in (retained, clipped_for_each_example, read_after_the_weights_have_changed):
        for layer in (0, 1):
            compare(pair, observer, layer)
    assert feature("shared_prefix")["fills"] == 6


def test_the_gradient_of_a_frozen_embeddings_result():
    def as_a_leaf(loss, x, model):
        loss.backward()
        assert x.is_leaf and not feature("shared_prefix")["fills"]
        return x.grad + 0

    model = model_of("llama")
    model.enable_input_require_grads()
    compare(Pair(with_lora(model), shared_prefix=True), as_a_leaf, 0)
    assert feature("shared_prefix")["fills"] == 1


def test_a_second_use_that_nobody_watches_keeps_the_rows_merged():
    def with_a_second_loss(loss, x, model):
        (loss + (x[:, :7] * ROWS).square().mean()).backward()

    pair = Pair(model_of("llama", num_hidden_layers=3), shared_prefix=True)
    for layer in range(3):
        compare(pair, with_a_second_loss, layer, is_padded=False)
    assert not feature("shared_prefix")["fills"]


def test_a_job_that_keeps_reading_gradients_is_merged_ever_less_often_but_still_packed():
    pair = Pair(model_of("llama"), shared_prefix=True, padding=True)
    for _ in range(8):
        observed(pair.model, hooked, 1)
    found = feature("shared_prefix")
    assert found["calls"] == found["fills"] == 3 and "test_summed_gradients.py" in found["reason"]
    assert (feature("padding")["calls"] >= 8, feature("padding")["fills"]) == (True, 0)


def test_gradients_for_each_example_from_hooks_on_the_layers():
    def for_each_example(model):
        found = []

        def watch(layer, inputs, output):
            output.register_hook(lambda grad: found.append(grad.mT @ inputs[0].detach()))

        layers = [layer for layer in model.model.modules() if isinstance(layer, nn.Linear)]
        for layer in layers:
            layer.register_forward_hook(watch)
        (loss := model(**groups_of(1)).loss).backward()
        return loss.detach(), found, []

    pair = Pair(model_of("llama"), shared_prefix=True).follow(lambda model, _: model(**groups_of(0)).loss, 1)
    pair.stock.load_state_dict(pair.model.state_dict())
    before = skipped("shared_prefix")
    assert_same(for_each_example(pair.model), as_stock(for_each_example, pair.stock), 1e-4)
    assert skipped("shared_prefix") == before > 0 and "hooked" in feature("shared_prefix")["reason"]


def test_a_loss_that_is_kept_holds_nothing_of_its_step(monkeypatch):
    replays, init = [], Replay.__init__
    pair = Pair(model_of("llama"), shared_prefix=True).follow(lambda model, _: model(**groups_of(0)).loss, 1)
    monkeypatch.setattr(
        Replay, "__init__", lambda self, *args: replays.append(weakref.ref(self)) or init(self, *args)
    )
    gc.disable()
    try:
        loss = pair.model(**groups_of(1)).loss
        loss.backward()
        assert len(replays) > 4 and not any(reference() for reference in replays)
    finally:
        gc.enable()
