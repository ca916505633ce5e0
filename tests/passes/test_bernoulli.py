import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.utils import checkpoint

from hyperacc.ops.layers.bernoulli import masks
from tests.helpers import assert_matches, feature, needs, only, ran, routed, with_twin

# Only an old torch excuses it: a broken kernel declines in the same way, and must fail here.
pytestmark = [] if masks.obstacle() is None else needs("torch", "2.11")
X = torch.linspace(-1, 1, 64 * 160).view(64, 160)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.drop = nn.Linear(160, 160), nn.Dropout(0.1)

    def forward(self, x):
        return F.dropout(self.drop(self.linear(x)).t(), 0.3, self.training)


def drawn(mask, p):
    assert masks.draw(mask, p, mask.new_ones(()), torch.default_generator)
    return mask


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
    for fill in (drawn, torch.Tensor.bernoulli_):
        torch.manual_seed(count)
        torch.rand(earlier), torch.randn(earlier % 2)  # the second leaves a spare normal value in the state
        results.append((fill(torch.ones(count, dtype=dtype), p), torch.get_rng_state(), torch.randn(3)))
    assert all(map(torch.equal, *results))


def test_the_lower_word_decides_a_tie():
    torch.manual_seed(1)
    draw = float(torch.rand((), dtype=torch.float64))
    for keep, kept in ((draw, False), (draw + 2**-53, True)):
        torch.manual_seed(1)
        assert bool(drawn(torch.empty(1), keep)) is kept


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
        how["context_fn"] = lambda: checkpoint.create_selective_checkpoint_contexts(
            [torch.ops.aten.addmm.default]
        )
    x = X.clone().requires_grad_()
    assert_matches(model, stock, lambda m: checkpoint.checkpoint(m, x, **how) if m is model else m(x), 0)
    assert ran("bernoulli")


def test_a_generator_of_the_users_own_advances_as_in_stock():
    def run():
        generator = torch.Generator().manual_seed(3)
        return torch.empty_like(X.t()).bernoulli_(0.3, generator=generator), generator.get_state()

    expected, state = run(), torch.get_rng_state()
    _kept = routed(bernoulli=True)
    assert all(map(torch.equal, run(), expected)) and torch.equal(torch.get_rng_state(), state)
    assert ran("bernoulli")


def test_the_users_error_passes():
    _kept = routed(bernoulli=True)
    with pytest.raises(RuntimeError, match="in \\[0, 1\\]"):
        torch.empty_like(X).bernoulli_(1.5)


def test_draws_made_meanwhile_are_not_repeated(monkeypatch):
    theirs, kernel = [], masks._kernel
    _kept = routed(bernoulli=True)
    monkeypatch.setattr(masks, "_kernel", lambda *a: (kernel(*a), theirs.extend(torch.rand(20_500).tolist())))
    F.dropout(X)
    assert theirs and len(set(theirs) & set(torch.rand(20).tolist())) < 2


def test_a_wrong_mask_is_caught(monkeypatch):
    kernel = masks._kernel
    monkeypatch.setattr(masks, "_kernel", lambda *a: kernel(*a[:-1], a[-1] // 2))
    assert masks.obstacle.__wrapped__() == "this torch draws its masks in another way"


def test_it_yields_to_the_fused_dropout():
    only(Block(), bernoulli="auto", dropout=True)(X)
    assert ran("dropout") and feature("bernoulli")["status"] == "skipped"
