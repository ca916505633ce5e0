"""transformers' `eager_attention_forward`, called by a model's own code as openpi calls it."""

import functools

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.models.gemma import modeling_gemma
from transformers.models.gemma2 import modeling_gemma2

import hyperacc
from hyperacc.guard import callers, probe, timing
from hyperacc.ops.layers.attention import flash
from tests.helpers import as_stock, assert_matches, close, feature, needs, only, ran, tiny_llama, with_twin

#: openpi's number for a hidden key.
HIDDEN = -2.3819763e38


class Joint(nn.Module):
    num_key_value_groups = 4

    def forward(self, q, k, v, mask, **options):
        out, _ = modeling_gemma.eager_attention_forward(self, q, k, v, mask, q.shape[3] ** -0.5, **options)
        return out


def inputs(length=70, width=16, dtype=torch.float32):
    return [torch.randn(2, length, n, width).to(dtype).transpose(1, 2).requires_grad_() for n in (4, 1, 1)]


def mask_of(is_real, actions=5, hidden=HIDDEN):
    """Padding sees nothing and is not seen, and only the last positions see one another."""
    block = torch.arange(is_real.shape[1]) >= is_real.shape[1] - actions
    sees = is_real[:, None] & is_real[:, :, None] & (block <= block[:, None])
    return torch.where(sees, 0.0, hidden)[:, None]


def with_holes(length=70):
    return (torch.arange(length) // 9 + torch.arange(2)[:, None]) % 3 != 1


def same_as_stock(function, tensors, tolerance=2e-5, **options):
    actual = probe.evaluate(function, tensors, **options)
    for got, want in zip(actual, as_stock(probe.evaluate, function, tensors, **options), strict=True):
        close(got, want, tolerance)
    return actual


def test_any_holes_with_and_without_a_gradient_in_them(monkeypatch):
    monkeypatch.setattr(flash, "MIN_SCORES", 1)
    model, hidden = only(Joint(), attention=True), st.sampled_from([HIDDEN, torch.finfo().min, -1e30, -1e4])

    @given(st.integers(2, 150), st.integers(1, 80), st.integers(1, 40), hidden, st.booleans())
    @example(978, 256, 16, HIDDEN, False)  # whole tiles of queries and of keys
    @example(600, 300, 33, HIDDEN, True)
    def check(length, run, width, hidden, padding_has_gradient):
        torch.manual_seed(length)
        is_real = (torch.rand(2, length) < 0.6).repeat_interleave(run, 1)[:, :length]
        mask, wanted = mask_of(is_real, hidden=hidden), (is_real | padding_has_gradient)[..., None, None]
        before = feature("attention")["calls"]
        result, *_ = same_as_stock(
            lambda *t: model(*t, mask),
            inputs(length, width),
            2e-3 if hidden == -1e4 else 2e-5,  # which leaves a score three digits
            grads=lambda outputs: [probe.random_grads(outputs)[0] * wanted],
        )
        assert result.is_contiguous() and feature("attention")["calls"] == before + 1

    check()


def test_padding_that_is_hidden_by_several_numbers():
    model, mask = only(Joint(), attention=True), mask_of(with_holes())
    mask[..., 20:30] = -torch.inf
    mask[..., 40:50] = torch.where(mask[..., 40:50] < 0, -1e31, 0)
    same_as_stock(lambda *t: model(*t, mask), inputs())
    assert ran("attention")


def test_bfloat16_is_closer_to_float64_than_stock_is():
    model, mask, tensors = only(Joint(), attention=True), mask_of(with_holes()), inputs(dtype=torch.bfloat16)
    ours, stock = model(*tensors, mask), as_stock(model, *tensors, mask)
    exact = as_stock(model, *(t.double() for t in tensors), mask)
    assert ours.dtype == stock.dtype and (ours - exact).norm() < (stock - exact).norm() and ran("attention")


def test_nested_checkpoints_writes_and_a_gradient_penalty():
    model, recomputed = only(Joint(), attention=True), functools.partial(checkpoint, use_reentrant=False)

    def nested(*tensors):
        return recomputed(lambda *t: recomputed(model, *t, mask_of(with_holes())).sin(), *tensors)

    def writing(*tensors):
        result = model(*tensors, mask := mask_of(with_holes()))
        mask.zero_()
        return result.mul_(2)

    def penalty(*tensors):
        return torch.autograd.grad(model(*tensors, None).square().sum(), tensors[0], create_graph=True)

    for function in (nested, writing, penalty):
        same_as_stock(function, inputs())
    assert feature("attention")["calls"] == 4  # the inner checkpoint ends its recomputation within the call


def spoilt(position, value):
    def change(tensors):
        tensors[position] = tensors[position].detach().index_fill(2, torch.tensor(10), value)

    return change


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (spoilt(1, torch.nan), {}),
        (spoilt(2, torch.inf), {}),
        (spoilt(3, -torch.inf), {}),
        (lambda tensors: tensors.append(tensors.pop() == 0), {}),
        (lambda tensors: tensors[3].requires_grad_(), {}),
        (lambda tensors: None, {"dropout": 0.5}),
        (lambda tensors: None, {"sliding_window": 3}),
    ],
    ids=["nan", "inf", "no key", "boolean", "trained mask", "dropout", "unknown keyword"],
)
def test_other_calls_get_the_original(change, options):
    model, tensors = only(Joint(), attention=True, strict=False), [*inputs(), mask_of(with_holes())]
    change(tensors)

    def seeded():
        torch.manual_seed(0)
        return model(*tensors, **options)

    torch.testing.assert_close(seeded(), as_stock(seeded), rtol=0, atol=0, equal_nan=True)
    assert feature("attention")["calls"] == 0


def test_a_caller_that_keeps_the_weights_gets_their_gradient():
    class Saliency(Joint):
        def forward(self, *tensors):
            out, weights = modeling_gemma.eager_attention_forward(self, *tensors, None, 0.25)
            return out + torch.autograd.grad(out.square().sum(), weights, create_graph=True)[0].mean()

    same_as_stock(only(Saliency(), attention=True, strict=False), inputs(), 0)
    assert "caller keeps the attention weights" in feature("attention")["reason"]


def test_only_the_plain_function_is_patched_and_only_for_code_outside_transformers():
    class Capped(nn.Module):
        def forward(self, *tensors):
            return modeling_gemma2.eager_attention_forward(self, *tensors)[0]

    def functions():
        return [module.eager_attention_forward for module in (modeling_gemma, modeling_gemma2)]

    before = functions()
    kept = [only(model, attention=True) for model in (Capped(), tiny_llama(attn_implementation="eager"))]
    assert functions() == before and "eager" not in feature("attention")["reason"]
    kept.append(only(Joint(), attention=True))
    assert functions() != before
    hyperacc.undo()
    assert functions() == before


@pytest.mark.parametrize(
    ("body", "drops"),
    [
        ("a, _ = f()", True),
        ("a, b = f(*(), **{}); return a", True),
        ("return f()[0]", True),
        ("a, _ = f()\n for _ in (): pass", True),
        ("return f()", False),
        ("return f()[1]", False),
        ("a = f()", False),
        ("_, a = f(); return a", False),
        ("a, _ = f(); return _", False),
        ("a, _ = f(); return lambda: _", False),
        ("a, _ = f(); return locals()", False),
        ("a, f.weights = f()", False),
        ("global _; a, _ = f()", False),
        ("a, *_ = f()", False),
        ("_ = 0\n for i in range(2):\n  b = _\n  a, _ = f()", False),
    ],
)
def test_what_counts_as_dropping_the_weights(body, drops):
    answers, ours, theirs = [], {"__name__": "hyperacc.patch", "callers": callers}, {}
    exec(
        "def f(): answers.append(callers.drops_second_of_pair()); return 1, 2",
        ours | {"answers": answers},
        ours,
    )
    exec(f"def caller(f):\n {body}", theirs)
    for _ in range(40):  # Python specialises instructions that run often
        theirs["caller"](ours["f"])
    assert set(answers) == {drops}


class Block(nn.Module):
    num_key_value_groups = 4

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(32, 48)

    def forward(self, x, mask):
        tensors = self.project(x).unflatten(2, (6, 8)).transpose(1, 2).split([4, 1, 1], 1)
        return x + modeling_gemma.eager_attention_forward(self, *tensors, mask, 0.3)[0].flatten(2)


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x, mask):
        for block in self.blocks:
            x = checkpoint(block, x, mask, use_reentrant=False)
        return x


@needs("torch", "2.8")
def test_in_captured_blocks_under_the_default_set(monkeypatch):
    monkeypatch.setattr(timing, "time_share", lambda *_: 0.5)
    model, stock = with_twin(Blocks(), all=True, keep_activations=True, strict=False)
    x, mask = torch.randn(2, 70, 32, requires_grad=True), mask_of(with_holes())
    for _ in range(3):
        assert_matches(model, stock, lambda m: m(x, mask))
        torch.optim.SGD(model.parameters(), lr=0).step()
    assert feature("attention")["calls"] > 0 and feature("keep_activations")["calls"] > 0
