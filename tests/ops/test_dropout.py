import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from hyperacc import ops
from hyperacc.ops.transformer import dropout
from hyperacc.ops.transformer.dropout import targets
from tests.helpers import assert_same, feature, observe, only, ran


@given(st.floats(0.01, 0.99), st.integers(0, 999))
def test_keep_rate_scale_and_independence(p, seed):
    torch.manual_seed(seed)
    first, second = (ops.dropout(torch.ones(200, 256), p) for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - p)])
    a, b = (((y != 0).double() - (1 - p)) / (p * (1 - p)) ** 0.5 for y in (first, second))
    for statistic in (a, a * b, a * a.roll(1, 1), a * a.roll(1, 0)):
        assert abs(statistic.mean()) < 5.5 / statistic.numel() ** 0.5


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_the_mask_is_replayed_in_backward_under_checkpointing_and_by_the_seed(reentrant):
    model = only(nn.Dropout(0.5), dropout=True)

    def run():
        x = torch.ones(30, 40).t().requires_grad_()
        y = (
            model(x)
            if reentrant is None
            else checkpoint(lambda x: model(x) * x.detach(), x, use_reentrant=reentrant)
        )
        y.sum().backward()
        assert torch.equal(x.grad, y)
        return y

    torch.manual_seed(5)
    first, second = run(), run()
    torch.manual_seed(5)
    assert torch.equal(run(), first)
    assert not torch.equal(first, second)
    assert ran("dropout")


def test_no_mask_is_stored():
    sizes, x = [], torch.ones(1000, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        ops.dropout_add(x, x)
    assert sizes == [1]


def test_edges():
    x = torch.randn(5, 3)
    assert ops.dropout(x, 0.0) is x
    assert ops.dropout(x, training=False) is x
    assert torch.equal(ops.dropout_add(x, x[0], 1.0), x[0].expand(5, 3))
    assert ops.dropout_add(x.bfloat16(), x).dtype == torch.float32
    with pytest.raises(ValueError, match="between 0 and 1"):
        ops.dropout(x, 1.5)


def test_a_kernel_that_keeps_too_much_is_not_used(monkeypatch):
    kernel = dropout._kernel
    monkeypatch.setattr(dropout, "_kernel", lambda *given: kernel(*given[:5], 1, *given[6:]))  # the threshold
    assert (only(nn.Dropout(0.5), dropout=True, strict=False)(torch.ones(4000)) == 0).float().mean() > 0.4
    assert feature("dropout")["status"] == "reverted"


def bert_output():
    from transformers.models.bert.modeling_bert import BertConfig, BertOutput

    return BertOutput(BertConfig(hidden_size=16, intermediate_size=16)), ("x", "other")


def mmcv_ffn(*arguments):
    return pytest.importorskip("mmcv.cnn.bricks.transformer").FFN(16, 24, ffn_drop=0.2), arguments


@pytest.mark.parametrize("build", [bert_output, lambda: mmcv_ffn("x"), lambda: mmcv_ffn("x", "other")])
def test_the_residual_patterns_match_the_stock_module_with_our_masks(build, monkeypatch):
    model, names = build()
    inputs = {"x": torch.randn(2, 5, 16), "other": torch.randn(2, 5, 16)}
    call = lambda m: m(*(inputs[name] for name in names))  # noqa: E731
    with monkeypatch.context() as patch:
        patch.setattr(F, "dropout", lambda x, p, training, inplace: ops.dropout(x, p, training))
        expected = observe(model, call)
    residuals, seeded = [], targets.seeded
    monkeypatch.setattr(targets, "seeded", lambda x, r, *rest: residuals.append(r) or seeded(x, r, *rest))
    assert_same(observe(only(model, dropout=True), call), expected)
    assert residuals[-1] is inputs[names[-1]]
