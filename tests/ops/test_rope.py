import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import hyperacc
from hyperacc import ops
from hyperacc.guard import probe
from hyperacc.ops.core.samples import Maker
from tests.helpers import agree, close, feature, only, ran, tiny_llama, upstream

apply_rotary = None


class Caller(nn.Module):
    def forward(self, *args, **kwargs):
        return apply_rotary(*args, **kwargs)


def compare(monkeypatch, function, *tensors, tolerance=1e-5, **settings):
    monkeypatch.setattr(sys.modules[__name__], "apply_rotary", function)
    expected = probe.evaluate(lambda *t: function(*t, **settings), tensors)
    model = only(Caller(), rope=True)
    actual = probe.evaluate(lambda *t: model(*t, **settings), tensors)
    for got, want in zip(actual, expected, strict=True):
        close(got, want, tolerance)
    assert actual[0].is_contiguous() == expected[0].is_contiguous()


@given(
    st.integers(1, 3),
    st.integers(1, 9),
    st.integers(1, 40),
    st.integers(0, 9),
    st.booleans(),
    st.integers(0, 99),
)
def test_any_size_is_a_complex_product(heads, tokens, pairs, rest, interleaved, seed):
    make = Maker(torch.float32, seed=seed)
    q, k = make(2, tokens, heads, 2 * pairs + rest).transpose(1, 2), make(2, 1, tokens, 2 * pairs + rest)
    angles = make(1, tokens, pairs, grad=False)
    table = angles.repeat_interleave(2, -1) if interleaved else angles.repeat(1, 1, 2)

    def turned(x):
        head = x[..., : 2 * pairs]
        z = torch.complex(*(head.unflatten(-1, (pairs, 2)).unbind(-1) if interleaved else head.chunk(2, -1)))
        z = z * torch.exp(1j * angles.double())
        head = torch.view_as_real(z).flatten(-2) if interleaved else torch.cat((z.real, z.imag), -1)
        return torch.cat((head, x[..., 2 * pairs :]), -1)

    assert ops.backend_for(q, table) == "cpu"
    ours = lambda q, k: ops.rope(q, k, table.cos(), table.sin(), interleaved=interleaved)  # noqa: E731
    agree(ours, lambda q, k: (turned(q), turned(k)), q, k)


@pytest.mark.parametrize(
    ("model", "name", "width", "table"),
    [
        ("llama", "apply_rotary_pos_emb", 80, 80),
        ("gpt_neox", "apply_rotary_pos_emb", 80, 20),
        ("gpt_neox", "apply_rotary_pos_emb", 81, 20),
        ("blt", "apply_rotary_pos_emb", 16, 16),
        ("nanochat", "apply_rotary_pos_emb", 16, 16),
        ("glm", "apply_rotary_pos_emb", 16, 8),
        ("cohere", "apply_rotary_pos_emb", 16, 16),
        ("olmo", "apply_rotary_pos_emb", 16, 16),
        ("gpt_oss", "apply_rotary_pos_emb", 16, 8),
        ("deepseek_v3", "apply_rotary_pos_emb_interleave", 16, 16),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_variants_with_one_key_head(model, name, width, table, dtype, monkeypatch):
    make = Maker(dtype)
    q, k = (make(2, 5, heads, width).transpose(1, 2) for heads in (3, 1))
    # Real tables repeat their angles, and some variants read only the first half.
    tables = [make(1, 5, table, dtype=torch.float32, grad=False) for _ in range(2)]
    compare(
        monkeypatch, upstream(model, name), q, k, *tables, tolerance=1e-5 if dtype == torch.float32 else 2e-2
    )
    assert ran("rope")


def test_the_vision_form(monkeypatch):
    make = Maker(torch.float32)
    tensors = make(7, 3, 16), make(7, 3, 16), make(7, 16, grad=False), make(7, 16, grad=False)
    function = upstream("qwen2_vl", "apply_rotary_pos_emb_vision")
    close(ops.rope(*tensors, unsqueeze_dim=-2)[1], function(*tensors)[1])
    compare(monkeypatch, function, *tensors)
    assert ran("rope")


def test_equal_sizes_do_not_confuse_the_axes(monkeypatch):
    make = Maker(torch.float32)
    tensors = make(4, 4, 4, 8), make(4, 4, 4, 8), make(4, 4, 8, grad=False), make(4, 4, 8, grad=False)
    compare(monkeypatch, upstream("llama"), *tensors, unsqueeze_dim=2)
    assert feature("rope")["calls"] == 1


def test_learned_tables_keep_their_gradients(monkeypatch):
    make = Maker(torch.float32)
    tensors = make(2, 3, 5, 8), make(2, 3, 5, 8), make(1, 5, 8), make(1, 5, 8)
    agree(ops.rope, upstream("llama"), *tensors)
    compare(monkeypatch, upstream("llama"), *tensors)
    assert "learned tables" in feature("rope")["reason"]


def test_an_unknown_variant_is_left_alone_and_reported(monkeypatch):
    make = Maker(torch.float32)
    compare(
        monkeypatch, lambda x, cos, sin: x * cos + x.flip(-1) * sin, make(5, 8), *make(2, 5, 8, grad=False)
    )
    assert feature("rope")["status"] == "skipped"
    assert "apply_rotary (unknown variant)" in feature("rope")["reason"]


def test_an_odd_head_size_raises_the_originals_error_or_ours(monkeypatch):
    make = Maker(torch.float32)
    tensors = make(2, 3, 5, 81), make(2, 3, 5, 81), *make(2, 1, 5, 82, grad=False)
    with pytest.raises(ValueError, match=r"q \[2, 3, 5, 81\]"):
        ops.rope(*tensors)
    monkeypatch.setattr(sys.modules[__name__], "apply_rotary", upstream("llama"))
    with pytest.raises(RuntimeError, match="must match the size"):
        only(Caller(), rope=True)(*tensors)


def test_two_models_share_one_patch_which_undo_removes():
    before = upstream("llama"), dict(getattr(upstream("llama"), "__dict__", {}))
    models = [only(tiny_llama(), rope=True) for _ in range(2)]
    models[1](torch.arange(8)[None])
    assert feature("rope")["calls"] == 2
    hyperacc.undo()
    assert (upstream("llama"), getattr(upstream("llama"), "__dict__", {})) == before
