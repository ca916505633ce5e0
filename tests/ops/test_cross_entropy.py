import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hyperacc import ops
from hyperacc.ops.core.samples import Maker
from hyperacc.ops.layers.matmul import gemm
from hyperacc.ops.transformer.linear_cross_entropy.projection import chunks_of
from tests.helpers import agree, assert_matches, feature, needs, only, ran, tiny_llama, with_twin

SETTINGS = st.fixed_dictionaries(
    {
        "ignore_index": st.sampled_from([-100, 1]),
        "reduction": st.sampled_from(["mean", "sum", "none"]),
        "label_smoothing": st.sampled_from([0.0, 0.1, 1.0]),
    }
)
TOKENS = torch.arange(3, 27).view(2, 12)
LABELS = TOKENS.index_fill(1, torch.arange(5), -100)


@given(st.integers(1, 600), st.integers(3, 130), st.sampled_from([0.0, -300.0]), SETTINGS, st.integers(0, 99))
def test_any_size_and_setting_matches_torch_in_float64(rows, classes, shift, settings, seed):
    make = Maker(torch.float32, seed=seed)
    target = make.integers(classes, rows)
    target[0], target[1::3] = 0, settings["ignore_index"]
    logits = (make(rows, classes, grad=False) * 3 + shift).requires_grad_()
    assert ops.backend_for(logits, target) == "cpu"
    stock = functools.partial(F.cross_entropy, target=target, **settings)
    agree(functools.partial(ops.cross_entropy, target=target, **settings), stock, logits, tolerance=3e-5)
    fused = lambda x, w, b: ops.linear_cross_entropy(x, w, target, bias=b, **settings)  # noqa: E731
    agree(
        fused, lambda *t: stock(F.linear(*t)), make(rows, 4), make(classes, 4), make(classes), tolerance=3e-5
    )


def test_masked_logits_and_all_labels_ignored():
    logits = torch.randn(3, 40).index_fill(1, torch.arange(20), -torch.inf).requires_grad_()
    agree(ops.cross_entropy, F.cross_entropy, logits, torch.tensor([20, 39, -100]))
    loss = ops.cross_entropy(logits, torch.full((3,), -100))
    assert loss.isnan()
    assert not torch.autograd.grad(loss, logits)[0].any()


@pytest.mark.parametrize("label", [5, -1, 2**40])
def test_a_label_out_of_range_raises(label):
    logits, target = torch.randn(40, 5), torch.zeros(40, dtype=torch.int64)
    loss = only(nn.CrossEntropyLoss(), cross_entropy=True)
    loss(logits, target)
    target[-1] = label
    with pytest.raises(IndexError, match="out of bounds"):
        ops.linear_cross_entropy(logits, torch.eye(5), target)
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        loss(logits, target)


def test_torchs_function_is_fused_where_it_can_be():
    model = only(nn.Linear(1, 1), cross_entropy=True)
    logits, target = torch.randn(6, 5, requires_grad=True), torch.arange(6) % 5
    agree(F.cross_entropy, lambda x, t: -x.log_softmax(1)[range(6), t].mean(), logits, target)
    assert ran("cross_entropy")
    assert F.cross_entropy(logits.bfloat16(), target).dtype == torch.bfloat16
    calls = feature("cross_entropy")["calls"]
    F.cross_entropy(logits, target, torch.ones(5)), F.cross_entropy(logits, logits.softmax(1))
    F.cross_entropy(logits[..., None], target[:, None])
    assert feature("cross_entropy")["calls"] == calls
    del model


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "extra", [{}, {"num_items_in_batch": torch.tensor(37)}, {"shift_labels": LABELS.flip(1)}]
)
def test_the_causal_loss_of_transformers(tied, extra):
    model, stock = with_twin(tiny_llama(tie_word_embeddings=tied), cross_entropy=True)
    assert_matches(model, stock, lambda m: m(TOKENS, labels=LABELS, **extra).loss)
    assert ran("cross_entropy")
    for output in (model(TOKENS), model.eval()(TOKENS, labels=LABELS)):
        assert (type(output.logits), output.logits.shape) == (torch.Tensor, (2, 12, 96))


def test_no_tensor_as_large_as_the_logits_is_made():
    x, weight = torch.randn(2048, 8, requires_grad=True), torch.randn(1000, 8, requires_grad=True)
    labels = torch.zeros(2048, dtype=torch.int64)
    with torch.profiler.profile(profile_memory=True) as profile:
        ops.linear_cross_entropy(x, weight, labels).backward()
    assert (
        0
        < max(event.self_cpu_memory_usage for event in profile.events() if "aten::" in event.name)
        <= 256 * 1000 * 4
    )


@needs("torch", "2.6")
def test_the_fused_head_under_autocast_and_beside_compile(fresh_compiler):
    model, stock = with_twin(tiny_llama(), linear_cross_entropy=True, compile=True, compile_backend="eager")
    assert_matches(model, stock, torch.autocast("cpu")(lambda m: m(TOKENS, labels=LABELS).loss), 3e-2)
    assert feature("linear_cross_entropy")["calls"] == 1
    assert feature("compile")["graphs"] == 1


@needs("torch", "2.6")
def test_a_loss_function_that_the_user_sets_is_used():
    model = only(tiny_llama(), cross_entropy=True, linear_cross_entropy=True)
    model.loss_function = lambda logits, **_: logits.sum() * 0 + 7
    assert model(TOKENS, labels=LABELS).loss == 7


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
def test_either_product_matches_float64_on_strided_input(own, recompute, monkeypatch):
    monkeypatch.setattr(gemm, "is_ahead_of_torch", lambda: own)
    tensors = torch.randn(600, 48)[:, ::2], torch.randn(24, 70).t(), torch.randn(140)[::2]
    target = torch.randint(70, (600,))
    agree(
        lambda x, w, b: ops.linear_cross_entropy(x, w, target, bias=b, recompute=recompute),
        lambda *t: F.cross_entropy(F.linear(*t), target),
        *(t.requires_grad_() for t in tensors),
    )


@needs("torch", "2.6")
@pytest.mark.parametrize("matmul", ["auto", "off"])
def test_the_fused_output_layer_uses_our_gemm_only_with_matmul(matmul, monkeypatch):
    products, multiply = [], gemm.multiply
    monkeypatch.setattr(gemm, "is_ahead_of_torch", lambda: True)
    monkeypatch.setattr(gemm, "multiply", lambda *a, **k: products.append(a) or multiply(*a, **k))
    model, stock = with_twin(tiny_llama(), linear_cross_entropy=True, matmul=matmul)
    tokens = torch.arange(24).view(2, 12)
    assert_matches(model, stock, lambda m: m(tokens, labels=tokens).loss)
    assert feature("linear_cross_entropy")["calls"] == 1 and bool(products) == (matmul == "auto")


@given(st.integers(0, 5000), st.integers(1, 600), st.integers(1, 200_000), st.booleans())
def test_chunks_hold_each_row_once(count, width, classes, halved):
    x, weight = (torch.empty(()).expand(size, width) for size in (count, classes))
    chunks = [range(count)[chunk] for chunk in chunks_of(x, weight, halved)]
    assert all(chunks)
    assert [row for chunk in chunks for row in chunk] == list(range(count))
