import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.utils import checkpoint

import hyperacc
from hyperacc.ops.routes import bernoulli
from tests.helpers import assert_matches, feature, needs, only, ran, with_twin

# Only an old torch excuses it: a broken kernel declines in the same way, and must fail here.
pytestmark = [] if bernoulli.obstacle() is None else needs("torch", "2.11")
STOCK = F.dropout
X = torch.linspace(-1, 1, 64 * 160).view(64, 160)


class Block(nn.Module):
    def __init__(self, inside=lambda: None):
        super().__init__()
        self.linear, self.drop, self.inside = nn.Linear(160, 160), nn.Dropout(0.1), inside

    def forward(self, x):
        self.inside()
        return F.dropout(self.drop(self.linear(x)).t(), 0.3, self.training)


@given(
    st.integers(0, 700),
    st.integers(1, 6000),
    st.floats(0, 1, exclude_min=True, exclude_max=True),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
@example(0, 312, 0.5, torch.float32)  # ends with the generator's block
@example(624, 2496, 0.5, torch.float32)  # and starts with one
@example(623, 1, 0.5, torch.float32)  # a value's two words lie in different blocks
def test_masks_and_later_draws_are_torchs_bit_for_bit(earlier, count, p, dtype):
    results = []
    for fill in (bernoulli.fill, lambda noise, p: torch.dropout(noise, p, True)):
        torch.manual_seed(count)
        torch.rand(earlier), torch.randn(earlier % 2)  # the second leaves a spare normal value in the state
        with mock.patch.object(bernoulli, "_as_torch_does", None):
            results.append((fill(torch.ones(count, dtype=dtype), p), torch.get_rng_state(), torch.randn(3)))
    assert all(map(torch.equal, *results))


def test_the_lower_word_decides_a_tie():
    torch.manual_seed(1)
    draw = float(torch.rand((), dtype=torch.float64))
    for keep, kept in ((draw, False), (draw + 2**-53, True)):
        torch.manual_seed(1)
        assert bool(bernoulli.fill(torch.empty(1), 1 - keep)) is kept


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_model_computes_exactly_what_stock_does(dtype):
    model, stock = with_twin(Block().to(dtype), bernoulli=True)
    x = X.to(dtype).requires_grad_()
    assert_matches(model, stock, lambda m: m(x) + torch.rand(1), 0)
    assert ran("bernoulli") and feature("bernoulli")["calls"] == 2
    assert_matches(
        model, stock, lambda m: torch.autograd.grad(m(x).square().sum(), x, create_graph=True)[0], 0
    )
    assert_matches(model.eval(), stock.eval(), lambda m: m(x), 0)
    assert feature("bernoulli")["calls"] == 4


@pytest.mark.parametrize(
    "style", ["reentrant", "plain", pytest.param("selective", marks=needs("torch", "2.5"))]
)
def test_activation_checkpointing_replays_the_masks(style):
    model, stock = with_twin(Block(), bernoulli=True)
    how = {"use_reentrant": style == "reentrant"}
    if style == "selective":
        save_all = lambda *_, **__: checkpoint.CheckpointPolicy.PREFER_SAVE  # noqa: E731
        how["context_fn"] = lambda: checkpoint.create_selective_checkpoint_contexts(save_all)
    x = X.clone().requires_grad_()
    assert_matches(model, stock, lambda m: checkpoint.checkpoint(m, x, **how) if m is model else m(x), 0)
    assert ran("bernoulli")


def test_torchs_function_is_back_after_a_call_and_after_an_error():
    model = only(Block(), bernoulli=True)
    model(X)
    assert F.dropout is STOCK
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(X.t())
    assert F.dropout is STOCK
    with pytest.raises(ValueError, match="between 0 and 1"):
        model.drop.p = 1.5
        model(X)


def test_another_thread_gets_torchs_function():
    def elsewhere():
        thread = threading.Thread(target=F.dropout, args=(X,))
        thread.start(), thread.join()

    only(Block(elsewhere), bernoulli=True)(X)
    assert feature("bernoulli")["calls"] == 2


def test_draws_made_meanwhile_are_not_repeated(monkeypatch):
    drawn, kernel = [], bernoulli._kernel
    monkeypatch.setattr(bernoulli, "_kernel", lambda *a: (kernel(*a), drawn.extend(torch.rand(900).tolist())))
    bernoulli.fill(torch.empty(5), 0.5)
    assert set(drawn).isdisjoint(torch.rand(50).tolist())


def test_someone_elses_wrapper_sees_every_call():
    model = only(Block(), bernoulli=True)
    with mock.patch.object(F, "dropout", wraps=STOCK) as theirs:
        model(X)
    assert (theirs.call_count, feature("bernoulli")["calls"]) == (2, 0)


def test_a_symbolic_trace_records_torchs_function():
    model = only(nn.Sequential(Block()), bernoulli=True)
    assert STOCK in [node.target for node in torch.fx.symbolic_trace(model).graph.nodes]


def test_a_wrong_mask_is_caught(monkeypatch):
    monkeypatch.setattr(bernoulli, "fill", lambda noise, p: (bernoulli._draw(noise, p), torch.rand(1))[0])
    with pytest.raises(hyperacc.StrictError, match="differs"):
        only(Block(), bernoulli=True)(X)


def test_it_yields_to_the_fused_dropout():
    only(Block(), bernoulli="auto", dropout=True)(X)
    assert ran("dropout") and feature("bernoulli")["status"] == "skipped"
