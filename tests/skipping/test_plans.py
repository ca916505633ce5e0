"""Plans and the kernels that follow them, against plain loops and float64."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hyperacc.hardware import native
from hyperacc.ops.layers.attention import flash
from hyperacc.ops.layers.bernoulli import masks
from hyperacc.ops.transformer.linear_cross_entropy.projection import chunks_of
from hyperacc.passes.model.skipping import rows, rowwise
from hyperacc.passes.model.skipping.plan import Plan
from hyperacc.passes.model.skipping.prefixes import first_rows
from hyperacc.tools.bench import memory
from tests.helpers import agree, close

seeds, sizes = st.integers(0, 2**31), st.integers(1, 9)
CPU = torch.device("cpu")


def random_batch(seed, batch, length):
    """Few distinct tokens, so that sequences agree, and a mask that is one of their keys."""
    torch.manual_seed(seed)
    keep = torch.rand(batch, length) < 0.8
    keep[0, 0] = True
    return torch.stack([(torch.rand(batch, length) < 0.2).long(), keep.long()], 2), keep


@given(seeds, sizes, sizes)
def test_each_distinct_prefix_has_one_first_row(seed, batch, length):
    keys, _ = random_batch(seed, batch, length)
    first = first_rows(keys)
    for end in range(1, length + 1):
        for a in range(batch):
            agreeing = [b for b in range(batch) if keys[a, :end].equal(keys[b, :end])]
            assert first[a, end - 1] in agreeing
            assert len(set(first[agreeing, end - 1].tolist())) == 1


@given(
    seeds, sizes, sizes, st.integers(1, 40), st.booleans(), st.sampled_from([torch.float32, torch.bfloat16])
)
def test_a_layer_on_compact_rows_gives_every_kept_slot_its_value(seed, batch, length, width, major, dtype):
    keys, keep = random_batch(seed, batch, length)
    one_more = seed % 2 == 1 and not keep.all()
    plan = Plan(keep, first_rows(keys), major, CPU, computes_one_masked=one_more)
    distinct = {str(keys[b, : t + 1].tolist()) for b, t in keep.nonzero().tolist()}
    assert plan.count == len(distinct) + one_more
    if major:
        keys, keep = keys.transpose(0, 1), keep.t()

    def through(layer):
        def function(table):
            x = table[keys.cumsum(0 if major else 1)[..., 0]]  # causal, so that equal prefixes agree
            return layer(x) * keep[..., None]

        return function

    def compactly(x):
        assert plan.has_true_copies(x, 2)
        return plan.spread(plan.gather(x, 2) * 2, x.shape[:2], lambda grad: close(grad, 0 * grad))

    table = torch.randn(length + 1, width, dtype=dtype, requires_grad=True)
    agree(
        through(compactly), through(lambda x: x * 2), table, tolerance=1e-5 if dtype.itemsize == 4 else 1e-1
    )


@given(seeds, sizes, sizes, st.sampled_from([1, 7, 16, 1100]), st.sampled_from(list(native.DTYPES)))
def test_the_row_kernels(seed, outer, inner, width, dtype):
    torch.manual_seed(seed)
    x, count = torch.randn(outer, 3, inner, width).to(dtype).transpose(1, 2), outer * inner
    sources, targets = torch.randint(count, (12,)), torch.randint(5, (12,)).sort().values
    expected = torch.zeros(5, 3, width).double().index_add(0, targets, x.flatten(0, 1)[sources].double())
    assert rows.has_kernel(x)
    result = rows.sum_into(x.new_full((1, 5, 3, width), torch.nan), x, sources, targets)
    close(result[0].double(), expected, 2 * torch.finfo(dtype).eps)

    x.mul_(0)  # zeros of both signs
    every = torch.arange(count)
    assert rows.are_known_zero(x, every) and rows.are_equal(x, every, every)
    x.abs_()[-1, -1, -1, -1] = torch.finfo(dtype).tiny
    assert not rows.are_known_zero(x, every) and rows.are_known_zero(x, every[:-1])
    assert rows.are_equal(x, every, every.flip(0)) == (count == 1)
    with pytest.raises(IndexError):
        rows.are_known_zero(x, every + 1)


@given(seeds, st.integers(1, 40), st.sampled_from([1, 33, 700, 6000]), st.booleans(), st.booleans())
def test_some_rows_of_torchs_dropout_mask(seed, count, width, are_packed, by_torch):
    torch.manual_seed(seed)
    numbers = (torch.rand(count) < 0.5).nonzero().flatten()
    ours, theirs = (torch.Generator().manual_seed(seed) for _ in range(2))
    expected = torch.empty(count, width).bernoulli_(0.7, generator=theirs).div_(0.7)[numbers]
    noise = torch.empty(len(numbers) if are_packed else count, width)
    with mock.patch.object(masks, "obstacle", return_value=by_torch or masks.obstacle()):
        masks.dropout_factors(noise, 0.3, ours, masks.Rows(numbers, count, width, are_packed))
    assert (noise if are_packed else noise[numbers]).equal(expected)
    assert ours.get_state().equal(theirs.get_state())


@given(st.integers(0, 5000), st.integers(1, 600), st.integers(1, 200_000), st.booleans())
def test_chunks_hold_each_row_once(count, width, classes, halved):
    x, weight = (torch.empty(()).expand(size, width) for size in (count, classes))
    chunks = [range(count)[chunk] for chunk in chunks_of(x, weight, halved)]
    assert all(chunks)
    assert [row for chunk in chunks for row in chunk] == list(range(count))


@pytest.mark.parametrize(("small", "large"), [((64, 32), (1024, 32)), ((2, 2000), (2, 32000))])
def test_planning_takes_memory_linear_in_the_slots(small, large):
    def peak(shape):
        keys, keep = random_batch(0, *shape)
        return memory.peak("cpu", lambda: Plan(keep, first_rows(keys), False, CPU).source)

    assert peak(large) <= 17 * peak(small)


@given(
    seeds, st.integers(1, 3), st.integers(1, 150), st.sampled_from([3, 16, 40]), st.booleans(), st.booleans()
)
def test_attention_over_spans(seed, batch, length, head_dim, causal, sparse):
    torch.manual_seed(seed)
    spans = torch.randint(length + 1, (batch, 2, 2)).sort(2).values.flatten(1)
    q, k, v = (torch.randn(batch, heads, length, head_dim, requires_grad=True) for heads in (4, 2, 2))
    positions = torch.arange(length)
    inside = (spans[:, ::2, None] <= positions) & (positions < spans[:, 1::2, None])
    visible = (inside[:, 0, :, None] & inside[:, 1, None]).tril(0 if causal else length)[:, None]
    # The kernel leaves out the queries at either end whose gradient is zero.
    is_read = (torch.rand(batch, 1, length, 1) < 0.05) | (not sparse)

    def scaled(attend):
        """Gives gradients that are exactly zero a scale."""
        return lambda q, k, v: attend(q, k, v) * is_read + q + k.repeat(1, 2, 1, 1)

    def plain(q, k, v):
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        weights = (q @ k.mT * 0.3).masked_fill(~visible, -1e9).softmax(-1) * visible
        return weights @ v

    settings = flash.Settings(causal, 0.3, spans=spans)
    agree(scaled(lambda *inputs: flash.attend(settings, *inputs)), scaled(plain), q, k, v, tolerance=3e-5)


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(8, 8), function
        self.table = nn.Parameter(torch.zeros(64, 8))

    def forward(self, x):
        return self.function(self, self.linear(x))


@pytest.mark.parametrize(
    ("function", "is_row_wise"),
    [
        (lambda m, x: nn.functional.layer_norm(x.relu(), (8,)) * m.table[0], True),
        (lambda m, x: x / x.norm(dim=-1, keepdim=True), True),
        (lambda m, x: torch.cat(x.chunk(2, -1)[::-1], -1).softmax(-1), True),
        (lambda m, x: x + m.table[: x.shape[1]], False),
        (lambda m, x: x + m.table[0] * x.mean(1, keepdim=True), False),
        (lambda m, x: x / x.shape[1], False),
        (lambda m, x: x / x.abs().max(), False),
        (lambda m, x: x + 0 * torch.randn_like(x), False),
        (lambda m, x: setattr(m, "latest", x) or x + 1, False),
        (lambda m, x: x + 1 if x.sum() > 0 else x - 1, False),
    ],
)
def test_which_layers_count_as_row_wise(function, is_row_wise):
    verdict = rowwise.Verdicts().of(
        0, 0, lambda m, given: m(*given), Layer(function), [torch.randn(4, 9, 8)], 2
    )
    assert (verdict is not None) == is_row_wise
