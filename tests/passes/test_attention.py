import functools
import math
from collections import namedtuple
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import hyperacc
from hyperacc import outcomes
from hyperacc.guard import probe, timing
from hyperacc.ops.layers.attention import flash
from tests.helpers import (
    agree,
    as_stock,
    assert_matches,
    close,
    feature,
    needs,
    on_threads,
    only,
    ran,
    routed,
    tiny_llama,
    with_twin,
)

Settings = namedtuple("Settings", "p causal scale")


class Attend(nn.Module):
    def forward(self, *args, **kwargs):
        return F.scaled_dot_product_attention(*args, **kwargs)


def heads(batch=2, count=3, rows=70, width=24):
    return torch.randn(batch, rows, count, width).transpose(1, 2).requires_grad_()


def by_the_formula(q, k, v, mask, settings):
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = q @ k.mT * settings.scale
    if settings.causal:
        mask = torch.ones(scores.shape[2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    weights = (scores - scores.detach().amax(-1, keepdim=True).clamp(min=-1e38)).exp()
    weights = weights / weights.sum(-1, keepdim=True).clamp(min=1e-30)
    return torch.dropout(weights.contiguous(), settings.p, True) @ v


def seeded(function):
    return lambda *tensors: (torch.manual_seed(5), function(*tensors))[1]


def by_the_kernel(settings, q, k, v, mask=None):
    grouped = {"enable_gqa": True} if q.shape[1] != k.shape[1] else {}
    if grouped and torch.__version__ < "2.9":  # its CPU kernel, which we replace, takes no groups
        grouped, k, v = {}, *(t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    if mask is not None and torch._fused_sdp_choice(q, k, v, mask, **grouped) == SDPBackend.MATH.value:
        mask = mask.contiguous()  # torch 2.7's takes no transposed mask
    return F.scaled_dot_product_attention(q, k, v, mask, *settings[:2], scale=settings.scale, **grouped)


#: With "pairs" one row sees nothing, for which torch 2.4 gives NaN.
MASKINGS = ["none", "causal", "padding", "lengths", *["pairs"] * (torch.__version__ >= "2.5"), "added"]


@given(
    st.tuples(st.integers(1, 2), st.integers(1, 2), st.integers(1, 3)),
    st.tuples(st.integers(3, 140), st.integers(8, 140), st.integers(2, 80)),
    st.sampled_from(MASKINGS),
    st.sampled_from([0.0, 0.25]),
)
@example((1, 1, 2), (530, 530, 80), "causal", 0.25)  # several blocks of keys
@example((1, 1, 1), (70, 530, 256), "causal", 0.0)  # keys that no query sees
@example((1, 1, 1), (330, 70, 130), "causal", 0.0)
@example((2, 1, 1), (65, 600, 16), "padding", 0.0)  # a whole block is hidden
@example((2, 1, 1), (600, 600, 16), "lengths", 0.25)  # tiles and a block end in hidden keys
@example((1, 2, 1), (9, 515, 64), "added", 0.25)
def test_the_kernel_matches_float64(counts, sizes, masking, p):
    (batch, key_heads, group), (queries, keys, width) = counts, sizes
    q = heads(batch, key_heads * group, queries, width)
    k, v = (heads(batch, key_heads, keys, width) for _ in "kv")
    mask = {
        "padding": (torch.arange(keys) >= keys // 2 - 1).expand(batch, 1, 1, keys),
        "lengths": (torch.arange(keys) < torch.tensor([keys // 3, keys - 1])[:batch, None, None, None])
        & torch.ones(queries, keys, dtype=torch.bool).tril(),
        "pairs": (torch.rand(keys, queries) < 0.7).t() & (torch.arange(queries) != 1)[:, None],
        "added": 3 * torch.randn(1, q.shape[1], queries, keys),
    }.get(masking)
    settings = Settings(p, masking == "causal", width**-0.5)
    hyperacc.undo(), outcomes.begin()
    _kept, ours = routed(attention=True), seeded(lambda *t: by_the_kernel(settings, *t, mask))
    with mock.patch.object(flash, "MIN_SCORES", 1):
        agree(ours, seeded(lambda *t: by_the_formula(*t, mask, settings)), q, k, v, tolerance=2e-5)
    assert feature("attention")["calls"] == (1 if p else 2)


def test_the_result_does_not_depend_on_the_threads():
    _kept, tensors = routed(attention=True), (heads(), heads(), heads())

    def run():
        return probe.evaluate(lambda *t: by_the_kernel(Settings(0, True, 0.2), *t), tensors)

    results = [on_threads(count, run) for count in (3, 1)]
    assert all(map(torch.equal, *results)) and ran("attention")


def test_rows_of_the_lowest_number_and_huge_scores():
    mask = torch.zeros(70, 70)
    mask[:, 50:] = torch.finfo(torch.float32).min
    mask[3] = -(2.0**100)
    model, settings = only(Attend(), attention=True), Settings(0.0, False, 24**-0.5)
    tensors = heads(), heads(), heads()
    close(model(*tensors, mask).double(), by_the_formula(*(t.double() for t in tensors), mask, settings))
    results = (
        probe.evaluate(lambda *t: model(*t, mask), tensors),
        as_stock(probe.evaluate, lambda *t: model(*t, mask), tensors),
    )
    for got, want in zip(*results, strict=True):
        close(got, want)
    huge = heads() * 1e6, heads() * 1e6, heads()
    results = probe.evaluate(lambda *t: by_the_kernel(settings, *t), huge)
    assert all(t.isfinite().all() for t in results) and ran("attention")


@pytest.mark.parametrize("p", [0.0, 0.2])
def test_a_row_that_sees_nothing_gets_what_this_torch_gives(p):
    model, tensors = only(Attend(), attention=True), (heads(), heads(), heads())
    for hidden_row in (None, 1):
        mask = torch.tensor([row != hidden_row for row in range(70)])[:, None].repeat(1, 70)
        call = seeded(lambda *t, mask=mask: model(*t, mask, p))
        results = probe.evaluate(call, tensors), as_stock(probe.evaluate, call, tensors)
        torch.testing.assert_close(*results, rtol=0, atol=1e-4, equal_nan=True)
    assert ran("attention")


def test_equal_values_as_in_detrs_first_layer_pass_the_guard():
    only(Attend(), attention=True)(heads(), heads(), torch.randn(24).expand(2, 3, 70, 24))
    assert ran("attention")


def test_one_query_and_one_key():
    q, k, v = (heads(rows=1) for _ in "qkv")
    close(flash.forward(flash.Settings(True, 1.0), q, k, v)[0], v)


def test_nan_reaches_the_rows_that_torchs_does():
    q, k, v = (heads().detach() for _ in "qkv")
    q[0, 1, 5, 2] = k[1, 0, 9, 0] = math.nan
    model = only(Attend(), attention=True)
    for p in (0.0, 0.2):
        assert torch.equal(model(q, k, v, None, p).isnan(), as_stock(model, q, k, v, None, p).isnan())
    assert ran("attention")


@pytest.mark.parametrize("contiguous", [False, True])
@pytest.mark.parametrize("settings", [{}, {"is_causal": True, "scale": 0.1}, {"dropout_p": 0.2}], ids=str)
def test_values_layout_and_random_draws_are_torchs(settings, contiguous):
    tensors = [t.contiguous() if contiguous else t for t in (heads(), heads(), heads())]
    model = only(Attend(), attention=True)

    def run():
        return [*probe.evaluate(seeded(lambda *t: model(*t, **settings)), tensors), torch.rand(2)]

    results = run(), as_stock(run)
    for got, want in zip(*results, strict=True):
        close(got, want)
    assert results[0][0].stride() == results[1][0].stride() and ran("attention")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("p", [0.0, 0.2])
def test_under_autocast(dtype, p, monkeypatch):
    monkeypatch.setattr(timing, "time_share", lambda *_: 0.5)
    model, mask = only(Attend(), attention=True), torch.randn(70, 70)
    ours = torch.autocast("cpu", dtype)(seeded(lambda q, k, v: model(q, k, v.to(dtype), mask, p)))
    exact = seeded(lambda *t: by_the_formula(*t, mask, Settings(p, False, 24**-0.5)))
    agree(ours, exact, heads(), heads(), heads(), tolerance=probe.TOLERANCE[dtype])
    assert ours(heads(), heads(), heads()).dtype == dtype and ran("attention")


def test_the_timed_sample_has_the_calls_mask_and_enough_work_to_outweigh_python(monkeypatch):
    timed = []
    monkeypatch.setattr(timing, "time_share", lambda original, *_: timed.append(original) or 0.5)
    model, q = only(Attend(), attention="auto"), heads(8, 6, 200, 8)
    model(q, q, q), torch.optim.SGD([q], 0.0).step()
    model(q, q, q, torch.randn(200, 200)).sum().backward()
    assert ["attn_mask" in call.keywords for call in timed] == [False, True, True]
    assert all(call.args[0].shape == (4, 8, 192, 8) for call in timed) and ran("attention")


def test_a_gradient_penalty_batched_gradients_and_a_result_changed_in_place():
    model, stock = with_twin(Attend(), attention=True)

    def penalty(m):
        def of(x):
            y = m(x, x, x.detach(), dropout_p=0.2).mul_(2)
            return torch.autograd.grad(y.square().sum(), x, create_graph=True)[0]

        return seeded(of)

    x, grads = heads(), torch.randn(2, 2, 3, 70, 24)
    agree(penalty(model), penalty(stock), x, tolerance=1e-4)
    attend = seeded(lambda: model(x, x, x, dropout_p=0.2))
    outputs = attend(), as_stock(attend)
    close(*(torch.autograd.grad(y, x, grads, is_grads_batched=True)[0] for y in outputs))
    assert feature("attention")["calls"] == 2


@needs("torch", "2.5")  # for grouped heads, and zeros in a row that sees nothing
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_llama_with_dropout_padding_and_checkpointing(reentrant, padded):
    model = tiny_llama(attention_dropout=0.1 * padded)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    tokens = torch.randint(96, (2, 64))
    mask = (torch.arange(64) >= torch.tensor([[0], [9]])) if padded else None
    assert_matches(*with_twin(model, attention=True), lambda m: m(tokens, mask, labels=tokens).loss)
    assert ran("attention")


def test_a_module_that_checkpoints_its_own_attention():
    class Saving(nn.Module):
        def forward(self, x):
            return checkpoint(self.attend, x, use_reentrant=False)

        def attend(self, x):
            return F.scaled_dot_product_attention(x, x, x)

    agree(only(Saving(), attention=True), Saving(), heads())
    assert feature("attention")["calls"] == 3


@pytest.mark.parametrize(
    "call",
    [
        lambda m: m(heads(), heads(), heads(), torch.randn(70, 70, requires_grad=True)),
        lambda m: m(heads(), heads(), heads(width=8)),
        lambda m: m(heads(1), heads(), heads()),
        lambda m: m(*(heads().double() for _ in "qkv")),
        lambda m: m(*(heads(width=257) for _ in "qkv")),
        lambda m: m(*(heads(rows=8) for _ in "qkv")),
        lambda m: sdpa_kernel(SDPBackend.MATH)(m)(heads(), heads(), heads()),
    ],
    ids=[
        "learned mask",
        "other width",
        "broadcast",
        "float64",
        "wide",
        "small",
        "chosen backend",
    ],
)
def test_other_forms_stay_with_torch(call):
    expected = seeded(call)(Attend())
    assert torch.equal(seeded(call)(only(Attend(), attention=True)), expected)
    assert feature("attention")["calls"] == 0


@pytest.mark.parametrize(
    "mistake",
    [
        lambda m: m(heads(), heads(width=25), heads(width=25)),
        lambda m: m(heads(count=4), heads(count=2), heads(count=2)),
        lambda m: m(heads(), heads(), heads(), torch.ones(70, 69)),
        lambda m: m(heads(), heads(), heads(), torch.ones(70, 70, dtype=torch.long)),
        lambda m: m(heads(), heads().half(), heads()),
        lambda m: m(heads(), heads(), heads(), causal=True),
    ],
)
def test_the_users_error_passes_even_after_good_calls(mistake):
    with pytest.raises((RuntimeError, TypeError)) as theirs:
        mistake(Attend())
    model = only(Attend(), attention=True)
    model(heads(), heads(), heads())
    with pytest.raises(theirs.type) as ours:
        mistake(model)
    assert str(ours.value) == str(theirs.value)


@given(
    st.integers(0, 1000),
    st.integers(1, 3),
    st.integers(1, 150),
    st.sampled_from([3, 16, 40]),
    st.booleans(),
    st.booleans(),
)
def test_attention_over_spans(seed, batch, length, head_dim, causal, sparse):
    torch.manual_seed(seed)
    starts, lasts = torch.randint(length, (batch, 2)).sort(1).values.unbind(1)
    sizes, positions = lasts + 1 - starts, torch.arange(length)
    spans = torch.stack([starts, lasts + 1, sizes.cumsum(0) - sizes], 1).repeat(1, 2)
    examples, at = ((starts[:, None] <= positions) & (positions <= lasts[:, None])).nonzero().unbind(1)
    q, k, v = (torch.randn(1, heads, len(at), head_dim, requires_grad=True) for heads in (4, 2, 2))
    visible = (examples[:, None] == examples).tril(0 if causal else len(at))
    bias, noise = torch.randn(batch, 4, length, length), torch.rand(batch, 4, length, length)
    # The kernel leaves out the queries at either end whose gradient is zero.
    is_read = (torch.rand(len(at), 1) < 0.05) | (not sparse)

    def scaled(attend):
        """Gives gradients that are exactly zero a scale."""
        return lambda q, k, v: attend(q, k, v) * is_read + q + k.repeat(1, 2, 1, 1)

    def plain(q, k, v):
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        added, factors = (t[examples[:, None], :, at[:, None], at].permute(2, 0, 1) for t in (bias, noise))
        return (q @ k.mT * 0.3 + added).masked_fill(~visible, -torch.inf).softmax(-1) * factors @ v

    settings = flash.Settings(causal, 0.3, bias, noise, spans)
    for attend in (flash.attend, flash.reference):
        agree(scaled(functools.partial(attend, settings)), scaled(plain), q, k, v, tolerance=3e-5)


def test_backward_may_be_called_without_a_gradient():
    class GivesNone(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return None

    model, q = only(Attend(), attention=True), heads()
    (GivesNone.apply(model(q, q, q)).sum() + q.sum()).backward()
    assert feature("attention")["calls"] and torch.equal(q.grad, torch.ones_like(q))
